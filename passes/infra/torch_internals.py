"""The private parts of torch that the passes use."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import SkipFrame
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch._logging import getArtifactLogger, trace_structured
from torch.fx.passes import graph_transform_observer
from torch.utils.checkpoint import CheckpointPolicy

from fxpasses.analysis.graph.nodes import Stage, is_backward, op_name, tensors_of, value_of
from fxpasses.analysis.shapes.overlap import view_key
from fxpasses.analysis.torch_internals import FakeTensor, tree_leaves, without_guards

__all__ = ["CustomGraphPass", "SkipFrame", "inductor_config"]

_SUBSYSTEMS = {"pre_grad": "pre_grad_passes", "joint": "joint_graph_passes", "post_grad": "post_grad_passes"}
HOOKS_BY_STAGE: dict[Stage, tuple[str, ...]] = {
    "pre_grad": ("pre_grad_custom_pass",),
    "joint": ("joint_custom_pre_pass", "joint_custom_post_pass"),
    "post_grad": ("post_grad_custom_pre_pass", "post_grad_custom_post_pass"),
}
_HOOKS = tuple(itertools.chain(*HOOKS_BY_STAGE.values()))


def run_observed(name: str, stage: Stage, graph: fx.Graph, rewrite: Callable[[], None]) -> None:
    """Runs a rewrite under its own name for torch's logs, traces, timers and compiler bisector."""
    module = graph.owning_module
    if not isinstance(module, fx.GraphModule):
        return rewrite()

    def rewrite_and_log(_: fx.Graph) -> None:
        rewrite()
        trace_structured(
            "artifact",
            metadata_fn=lambda: {"name": f"after_{name}", "encoding": "string"},
            payload_fn=lambda: _readable(graph),
        )
        artifact = "pre_grad_graphs" if stage == "pre_grad" else "post_grad_graphs"
        getArtifactLogger("torch._inductor.compile_fx", artifact).debug("AFTER %s\n%s", name, _Lazy(graph))

    observer = graph_transform_observer.GraphTransformObserver(module, name, _SUBSYSTEMS[stage])
    observer.apply_graph_pass(rewrite_and_log)


def _readable(graph: fx.Graph) -> str:
    return graph.python_code("self", verbose=True, include_stride=True, include_device=True).src


class _Lazy:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def __str__(self) -> str:
        return _readable(self.graph)


def fake_result(target: Callable[..., Any], args: Any, kwargs: Any, graph: fx.Graph | None = None) -> Any:
    """`graph` is for a call with no tensor among its arguments."""
    values = tree_leaves((args, kwargs))
    others = (tensor for node in graph.nodes for tensor in tensors_of(node)) if graph else ()
    mode = next((v.fake_mode for v in itertools.chain(values, others) if isinstance(v, FakeTensor)), None)
    if mode is None:
        raise ValueError(
            "the graph has no fake values: take it from a hook, or from fxpasses.testing.capture"
        )
    with mode, without_guards(values), enable_python_dispatcher():
        return target(*args, **kwargs)


def let_inductor_clone_operands(graph: fx.Graph) -> None:
    """Inductor clones what a custom op writes to if the old value is used later, as by one of our holds.

    It traces that clone with eager's fake operands and with its own, and fails unless both spell their
    symbolic sizes alike. Where the layouts are the same, eager's add nothing.
    """

    def layouts(arguments: Any) -> list[Any]:
        return [view_key(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, FakeTensor)]

    for node in graph.nodes:
        if op_name(node).startswith("auto_functionalized") and (eagers := node.meta.get("eager_input_vals")):
            own = fx.node.map_arg((node.args, node.kwargs), value_of)
            if layouts(eagers) == layouts(own):
                del node.meta["eager_input_vals"]


def is_backend_compiling() -> bool:
    """Whether Dynamo is tracing a frame for `backend="fxpasses"`."""
    from torch._dynamo import symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    # Each wrapper around a backend takes over its attributes.
    backend = getattr(tracer.output.compiler_fn, "compiler_fn", None) if tracer else None
    return getattr(backend, "__module__", None) == "fxpasses.backend"


def is_compiling_a_package() -> bool:
    """Whether this compile is AOTInductor's."""
    return V.aot_compilation is True


def is_dynamo_compiling() -> bool:
    from torch._dynamo import symbolic_convert

    return getattr(symbolic_convert.tls, "current_tx", None) is not None


def is_in_a_hook(pass_name: str, hooks: Iterable[str] = _HOOKS) -> bool:
    """Whether one of Inductor's hooks holds the pass, alone or among others."""

    def holds(hook: object) -> bool:
        if isinstance(hook, Iterable):
            return any(map(holds, hook))
        return getattr(hook, "name", None) == pass_name

    return any(holds(getattr(inductor_config, hook)) for hook in hooks)


def stages_hooked(taker: object) -> set[Stage]:
    """During a compile, the stages of the hooks in which a user has put this very pass or pipeline."""

    def holds(hook: object) -> bool:
        return hook is taker or (isinstance(hook, (list, tuple)) and any(each is taker for each in hook))

    hooks = HOOKS_BY_STAGE.items() if TracingContext.try_get() else ()
    return {stage for stage, names in hooks if any(holds(getattr(inductor_config, name)) for name in names)}


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes some Python numbers as host tensors of its own making."""
    return getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)


def _forward_metadata(graph: fx.Graph) -> Any:
    context = TracingContext.try_get()
    return context.fw_metadata if context and not is_backward(graph) else None


def static_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The parameters and buffers, which are the same tensors at each call."""
    metadata, inputs = _forward_metadata(graph), graph.find_nodes(op="placeholder")
    positions = set(metadata.static_input_indices) if metadata else set()
    return {node for position, node in enumerate(inputs) if position in positions}


def callers_results(graph: fx.Graph) -> list[fx.Node]:
    """The results of a post-grad graph, without those that are only saved for backward."""
    metadata, results = _forward_metadata(graph), tree_leaves(graph.output_node().args)
    count = len(metadata.tokens) + metadata.num_forward_returns if metadata else len(results)
    return [result for result in results[:count] if isinstance(result, fx.Node)]


def writes_inputs_after_it_returns(graph: fx.Graph) -> bool:
    """AOTAutograd does that, on the caller's stream, for a write that needs a gradient."""
    metadata = _forward_metadata(graph)
    return bool(metadata and metadata.num_mutated_inp_runtime_indices)


def outputs_that_view_inputs(graph: fx.Graph) -> set[int]:
    """The positions of the results that AOTAutograd throws away, and makes again from an input."""
    if (metadata := _forward_metadata(graph)) is None:
        return set()
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = (info.output_type.name for info in metadata.output_info)
    return {index for index, kind in enumerate(kinds, first) if kind in ("alias_of_input", "is_input")}


def is_in_backward(node: fx.Node) -> bool:
    """For a node of a joint graph."""
    return node.op == "call_function" and node.meta.get("partitioner_tag") in (
        "is_backward",
        "must_be_in_backward",
    )


def keep_in_backward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"
    node.meta.pop("recompute", None)


def save_from_forward(node: fx.Node) -> None:
    """The partitioner might otherwise compute it in backward."""
    node.meta.update(partitioner_tag="must_be_in_forward", recompute=CheckpointPolicy.MUST_SAVE)


def is_checkpointed(node: fx.Node) -> bool:
    from torch._functorch.partitioners import must_recompute

    return must_recompute(node)
