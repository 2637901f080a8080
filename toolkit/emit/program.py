"""`emit`: a function or a module in, its CUDA program out."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import fx

from fxpasses.backend import settings_for
from fxpasses.emulator.cards import card_for
from fxpasses.emulator.gpu import open_gpu, opened
from fxpasses.passes.infra.remarks import collected_remarks
from fxpasses.pipeline import Passes
from fxpasses.torch_compile import compile_with_inductor
from fxpasses.tracing.torch_frames import GRAPH_BREAK, break_after, identity_of, run_in_parts
from fxpasses.tracing.torch_settings import check_settings
from fxpasses.tracing.torch_target import compiling_for_a_gpu, has_real_gpu, require_cuda_compiler
from fxpasses.tracing.torch_tracing import Backend, OtherInputsError, Traced

from .graphs import Graph, Program
from .torch_codegen import collected_wrappers


def emit(
    model: Callable[..., Any],
    /,
    *args: Any,
    arch: str = "sm_90",
    pipeline: Passes | None = None,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Program:
    """Compiles `model(*args, **kwargs)` to CUDA code, with no GPU, and returns a `Program`.

    Only a model with a graph break is run. There is a backward if grad is on and a result needs it.

    Args:
        model: A module or a function.
        args: The example arguments.
        arch: An architecture such as "sm_80", a card's name, or a file from `fxpasses calibrate`.
        pipeline: The passes to run in place of the default ones. `Pipeline([])` gives stock Inductor.
        dynamic: As for `torch.compile`.
        options: As for the backend.
        kwargs: The example keyword arguments.
    """
    emitter = Emitter(model, arch, pipeline, dynamic, options)
    try:
        return emitter.whole(args, dict(kwargs or {}))
    except GRAPH_BREAK:
        return emitter.in_parts(args, dict(kwargs or {}))


class Emitter:
    def __init__(
        self,
        model: Callable[..., Any],
        arch: str,
        pipeline: Passes | None,
        dynamic: bool | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        self._model, self._card, self._dynamic = model, card_for(arch), dynamic
        require_cuda_compiler()
        self._settings = settings_for(pipeline, None, options)
        check_settings(self._settings)

    def whole(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
        graphs: list[Graph] = []

        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            # Dynamo can start over, and then only its last try counts.
            graphs[:] = [self._compile(graph, inputs)]
            return graphs[0]._run

        with compiling_for_a_gpu(self._card):
            traced = Traced(self._model, backend, self._dynamic)
            traced.compile(args, kwargs)
        return Program(traced, graphs)

    def in_parts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
        """The code after a break needs values, so the model is run once, in eager."""
        graphs: dict[str, Graph] = {}

        def compile_and_run_eager(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            identity, untouched = identity_of(graph, inputs), copy.deepcopy(graph)
            if identity not in graphs:
                graphs[identity] = self._compile(graph, inputs)
            return untouched

        def look_up(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return found._run if (found := graphs.get(identity_of(graph, inputs))) else _refuse

        def run_with(backend: Backend, /, *args: Any, **kwargs: Any) -> Any:
            model, compiling = self._model, functools.partial(compiling_for_a_gpu, self._card)
            return run_in_parts(lambda: model(*args, **kwargs), backend, self._dynamic, compiling)

        with nullcontext() if open_gpu() or has_real_gpu() else opened():
            run_with(compile_and_run_eager, *args, **kwargs)
        return Program(functools.partial(run_with, look_up), list(graphs.values()))

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Graph:
        graph_break = break_after(graph)
        with collected_wrappers(self._card) as wrappers, collected_remarks() as remarks:
            return Graph(compile_with_inductor(graph, inputs, self._settings), wrappers, remarks, graph_break)


def _refuse(*inputs: Any) -> None:
    raise OtherInputsError("the program was emitted for other inputs or settings, which gave other graphs")
