"""The private parts of Dynamo and Inductor that the backend and the hooks use."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass

from fxpasses.passes.inductor.other_ways import ways_of
from fxpasses.passes.infra.switches import config
from fxpasses.runtime.transfers.graph_inputs import free_graph_inputs

__all__ = ["inductor_config"]


class _NeverUsed:
    """Stands in for a kind of pass that torch 2.11 lacks."""


InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", _NeverUsed)


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Checks and merges `mode` and `options` as the stock backend does."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def compile_with_inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any], name: str | None = None
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    naming: dict[str, Any] = {"compile_region_name": name} if name else {}
    return compile_fx(graph, inputs, config_patches=settings, **naming)  # type: ignore[return-value]


def compile_as_stock(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any]:
    """Through Inductor's documented entry points alone."""
    settings = torch._inductor.list_mode_options(mode) if mode else {}
    return torch._inductor.compile(graph, list(inputs), settings | options)


def refuses_tensor_subclasses(error: Exception) -> bool:
    """AOTAutograd has no error class for the aliases that it takes only among plain tensors."""
    phrases = ("being used with tensor subclass inputs", "is a tensor subclass. This is not supported")
    return any(phrase in str(error) for phrase in phrases)


def storage_addresses(positions: list[int]) -> Callable[[Sequence[Any]], list[int]]:
    """Makes a function that tells apart the storages of two or more of a call's inputs, in native code."""
    chosen, address_of = operator.itemgetter(*positions), torch._C._storage_address  # type: ignore[attr-defined]
    return lambda values: list(map(address_of, chosen(values)))


def run_frame_uncompiled(reason: str) -> NoReturn:
    """For a backend to call. Dynamo still compiles the functions that the frame calls."""
    raise torch._dynamo.exc.SkipFrame(reason)


class _NoCode(BaseException):
    """Not an Exception, which Inductor would wrap and report."""


def compile_without_code(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]
) -> Callable[..., Any]:
    """Each graph goes through all of Inductor's graph passes, and is then run op by op."""
    from torch._inductor import compile_fx

    run_passes = compile_fx._recursive_post_grad_passes

    def compile_part(part: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        def run_passes_and_stop(module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
            run_passes(module, *args, **kwargs)
            if module is part:
                raise _NoCode

        stopping = mock.patch.object(compile_fx, "_recursive_post_grad_passes", run_passes_and_stop)
        with suppress(_NoCode), stopping:
            return compile_fx.compile_fx_inner(part, *args, **kwargs)

        for node in part.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            if node.args[0] is node.args[1]:  # Inductor's lowering drops it too
                node.replace_all_uses_with(node.all_input_nodes[0])
                part.graph.erase_node(node)

        def run(values: list[Any]) -> Any:
            return fx.Interpreter(part).boxed_run(values)

        chosen = ways.around(run) if (ways := ways_of(part.graph)) else run
        chosen._boxed_call = True  # type: ignore[attr-defined]
        return chosen

    return compile_fx.compile_fx(graph, inputs, compile_part, config_patches=settings)  # type: ignore[return-value]


@contextmanager
def outermost_graphs() -> Iterator[list[fx.GraphModule]]:
    """Those on which Inductor starts its joint or post-grad passes, as against their subgraphs."""
    from torch._inductor import compile_fx

    outermost: list[fx.GraphModule] = []
    running: list[fx.GraphModule] = []

    def noting(run_passes: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        outermost.extend([] if running else [module])
        running.append(module)
        try:
            return run_passes(module, *args, **kwargs)
        finally:
            running.pop()

    names = ("_recursive_joint_graph_passes", "_recursive_post_grad_passes")
    replacements: dict[str, Any] = {n: functools.partial(noting, getattr(compile_fx, n)) for n in names}
    with mock.patch.multiple(compile_fx, **replacements):
        yield outermost


def guard_on_switches() -> None:
    """Makes the frame being compiled compile again when `fxpasses.config.disable` changes."""
    from torch._dynamo import symbolic_convert
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    if getattr(symbolic_convert.tls, "current_tx", None):
        install_guard(
            GlobalStateSource().make_guard(functools.partial(_match_switches, disable=config.disable))
        )


def _match_switches(builder: Any, guard: Any, disable: bool | frozenset[str]) -> None:
    """A manager of globals holds its dict itself, so a call looks up nothing on the way to it."""
    from torch._dynamo.guards import GuardManagerType

    manager = builder.guard_manager.root.globals_dict_manager(
        f_globals=config.disable_as_key,
        source="fxpasses.config",
        example_value=config.disable_as_key,
        guard_manager_enum=GuardManagerType.GUARD_MANAGER,
    )
    manager.add_dict_contains_guard(True, disable, [f"fxpasses.config.disable == {disable!r}"], None)


def limit_compiles_by_layer() -> None:
    """For a block that knows its place in an attention cache, and so is compiled once for each layer anyway.

    Dynamo would leave all but eight layers uncompiled. It counts apart the modules whose identity is guarded.
    """
    from torch._dynamo import symbolic_convert
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import LocalSource

    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        places = {guard.name for guard in tracer.output.guards if guard.name.endswith(".layer_idx")}
        if len(places) == 1 and isinstance(tracer.output.root_tx.f_locals.get("self"), torch.nn.Module):
            install_guard(LocalSource("self", is_input=True).make_guard(GuardBuilder.ID_MATCH))


def graph_that_ddp_split() -> fx.Graph | None:
    """Dynamo's whole graph, while one of the parts that DDP's optimizer made of it is being compiled."""
    from torch._dynamo import symbolic_convert

    context, tracer = (
        torch._guards.TracingContext.try_get(),
        getattr(symbolic_convert.tls, "current_tx", None),
    )
    return tracer.output.graph if tracer and context and context.fakify_first_call else None


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
    free_graph_inputs()
