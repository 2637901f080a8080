"""What `torch.compile` does under the virtual GPU: it emits the function, and runs that program."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends import debugging
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import Unsupported

from fxpasses.emit.program import Emitter, Program
from fxpasses.emulator.gpu import open_gpu
from fxpasses.emulator.machine import NotModelledError
from fxpasses.passes.infra.switches import config
from fxpasses.pipeline import Pipeline
from fxpasses.torch_compile import inductor_settings
from fxpasses.tracing.torch_settings import check_settings
from fxpasses.tracing.torch_tracing import OtherInputsError

_PIPELINES = {"inductor": Pipeline([]), "fxpasses": None}


def compile_by_emitting(model: Any = None, **settings: Any) -> Any:
    if model is None:
        return functools.partial(compile_by_emitting, **settings)
    backend = settings.get("backend") or "inductor"
    # `torch.cond` and its kin compile themselves, with a function from that module.
    is_eager = backend in ("eager", "aot_eager") or getattr(backend, "__module__", "") == debugging.__name__
    if settings.get("disable") or torch._dynamo.config.disable or is_eager:
        return model
    if backend not in _PIPELINES:
        raise NotModelledError(f"the torch.compile backend {backend!r}")
    options = inductor_settings(settings.get("mode"), {}) | (settings.get("options") or {})
    try:
        check_settings(options)
    except ValueError as error:
        raise NotModelledError(f"these settings of torch.compile ({error})") from error
    wrap = functools.partial(_emitting, _PIPELINES[backend], settings.get("dynamic"), options)
    return OptimizedModule(model, wrap) if isinstance(model, torch.nn.Module) else wrap(model)  # type: ignore[arg-type]


def _emitting(
    pipeline: Pipeline | None, dynamic: bool | None, options: dict[str, Any], function: Callable[..., Any]
) -> Callable[..., Any]:
    programs: dict[object, list[Program]] = {}

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or open_gpu() is None:
            return function(*args, **kwargs)
        known = programs.setdefault(config.disable, [])
        for program in known:
            try:
                return program(*args, **kwargs)
            except OtherInputsError:
                continue
        if len(known) >= torch._dynamo.config.recompile_limit:
            raise NotModelledError(f"a compiled function that needs more than {len(known)} recompiles")
        # As in torch.compile, sizes turn symbolic once the first program has not been enough.
        is_dynamic = True if known and dynamic is None else dynamic
        try:
            program = Emitter(function, "sm_90", pipeline, is_dynamic, options).whole(args, kwargs)
        except Unsupported as error:
            raise NotModelledError("a compiled function with a graph break") from error
        known.append(program)
        return program(*args, **kwargs)

    return run
