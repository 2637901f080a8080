"""The private parts of torch that the passes use."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._inductor import codecache, pattern_matcher
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._logging import getArtifactLogger, trace_structured
from torch.fx.passes import graph_transform_observer

from fxpasses.analysis.nodes import Stage, is_backward
from fxpasses.analysis.torch_internals import FakeTensor, tree_leaves, without_guards

__all__ = ["CustomGraphPass", "inductor_config"]

_SUBSYSTEMS = {"pre_grad": "pre_grad_passes", "joint": "joint_graph_passes", "post_grad": "post_grad_passes"}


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


def fake_result(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    values = tree_leaves((args, kwargs))
    mode = next(value.fake_mode for value in values if isinstance(value, FakeTensor))
    with mode, without_guards(values), enable_python_dispatcher():
        return target(*args, **kwargs)


def key_caches_on(fingerprint: str) -> None:
    """Where cache keys leave out a pre-grad pass's uuid (torch 2.11), makes them cover our ops' source."""
    if not hasattr(codecache, "resolve_pre_grad_pass_timing"):
        known = inductor_config.unsafe_marked_cacheable_functions
        inductor_config.unsafe_marked_cacheable_functions = {**known, "torch.ops.fxpasses": fingerprint}


def outputs_that_view_inputs(graph: fx.Graph) -> set[int]:
    """The positions of the results that AOTAutograd throws away, and makes again from an input."""
    context = TracingContext.try_get()
    metadata = context.fw_metadata if context and not is_backward(graph) else None
    if metadata is None:
        return set()
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = (info.output_type.name for info in metadata.output_info)
    return {index for index, kind in enumerate(kinds, first) if kind in ("alias_of_input", "is_input")}


def run_before_reinplacing(op: Any, rewrite: Callable[[fx.Graph], None]) -> None:
    """Has Inductor's last patterns run `rewrite` once on each graph that calls `op` or a mutating op."""
    from torch._inductor.fx_passes import post_grad

    seen: WeakSet[fx.Graph] = WeakSet()

    def rewrite_once(match: Any) -> bool:
        if match.graph not in seen:
            seen.add(match.graph)
            rewrite(match.graph)
        return False  # so the node stays open to other patterns, and no match is counted

    pattern_matcher.register_graph_pattern(
        pattern_matcher.CallFunctionVarArgs([op, torch.ops.higher_order.auto_functionalized_v2]),
        rewrite_once,
        pass_dict=post_grad.pass_patterns[-1],  # type: ignore[arg-type]
    )(lambda match: None)
