"""Takes a graph from `torch.compile` at the point where a custom pass would see it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.nodes import STAGES, op_name
from fxpasses.emit.torch_codegen import compiling_afresh
from fxpasses.emit.torch_target import declared
from fxpasses.emit.torch_tracing import Stop, Traced
from fxpasses.hooks import HOOKS
from fxpasses.passes.switches import kebab_case
from fxpasses.torch_compile import compile_with_inductor, outermost_graphs
from fxpasses.virtual.cards import CARDS


def capture(
    function: Callable[..., Any], /, *args: Any, stage: str = "pre_grad", dynamic: bool | None = None
) -> fx.GraphModule:
    """The graph of `function(*args)` at "pre_grad", "joint" or "post_grad". Nothing is run.

    The function may use CUDA with no GPU present. For training, "post_grad" is the forward graph.
    """
    hook = HOOKS.get(kebab_case(stage).replace("-", "_"))  # type: ignore[call-overload]
    if hook is None:
        raise ValueError(f"unknown stage {stage!r}; the valid ones are {', '.join(STAGES)}")
    captured: list[fx.GraphModule] = []

    def keep(graph: fx.Graph) -> None:
        copy = fx.Graph()
        copy.output(copy.graph_copy(graph, {}))
        copy.set_codegen(graph._codegen)
        captured.append(fx.GraphModule(graph.owning_module, copy))  # type: ignore[arg-type]
        raise Stop

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if hook == HOOKS["pre_grad"]:
            keep(graph.graph)
        with outermost_graphs() as outermost:

            def keep_outermost(inner: fx.Graph) -> None:
                if inner.owning_module in outermost:
                    keep(inner)

            return compile_with_inductor(
                graph, inputs, dict.fromkeys(HOOKS.values()) | {hook: keep_outermost}
            )

    with declared(CARDS["sm_90"]) if torch.version.cuda else nullcontext(), compiling_afresh():
        Traced(function, backend, dynamic).compile(args, {})
    if not captured:
        raise ValueError(f"the function never reaches the stage {stage}: it computes nothing")
    return captured[0]


def op_names(graph: fx.Graph | fx.GraphModule) -> list[str]:
    """The name of each call in order, such as "aten::mm" or "relu"."""
    nodes = graph.graph.nodes if isinstance(graph, fx.GraphModule) else graph.nodes
    return [name for node in nodes if (name := op_name(node))]
