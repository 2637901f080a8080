"""Takes a graph from `torch.compile` at the point where a custom pass would see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.nodes import STAGES, Stage, graph_of, op_name
from fxpasses.hooks import HOOKS
from fxpasses.passes.infra.switches import kebab_case
from fxpasses.torch_compile import compile_with_inductor, outermost_graphs
from fxpasses.tracing.torch_exported import callable_and_inputs
from fxpasses.tracing.torch_target import compiling_for_a_gpu
from fxpasses.tracing.torch_tracing import Stop, Traced


def stage_named(text: str) -> Stage:
    for stage in STAGES:
        if kebab_case(text) == kebab_case(stage):
            return stage
    raise ValueError(f"unknown stage {text!r}; the valid ones are {', '.join(STAGES)}")


def capture(
    function: Callable[..., Any] | torch.export.ExportedProgram,
    /,
    *args: Any,
    stage: str = "pre_grad",
    dynamic: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> fx.GraphModule:
    """Returns the graph that a custom pass would get for `function(*args)`. Nothing is run.

    Args:
        function: A function or a module with no graph break, which may use CUDA with no GPU present. An
            `ExportedProgram` brings its own example inputs and dynamic sizes.
        args: The example arguments.
        stage: "pre_grad", "joint" or "post_grad". For training, the last gives the forward graph.
        dynamic: As for `torch.compile`.
        kwargs: The example keyword arguments.
    """
    hook = HOOKS[stage_named(stage)]
    function, args, kwargs = callable_and_inputs(function, args, kwargs)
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

    with compiling_for_a_gpu():
        Traced(function, backend, dynamic).compile(args, kwargs)
    if not captured:
        raise ValueError(f"the function never reaches the stage {stage}: it computes nothing")
    return captured[0]


def op_names(graph: fx.Graph | fx.GraphModule) -> list[str]:
    """Returns the name of each call of `graph` in order, such as "aten::mm" or "relu"."""
    return [name for node in graph_of(graph).nodes if (name := op_name(node))]
