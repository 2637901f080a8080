"""Finds the graph, and its stage, in what a pass or a pipeline is called on."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import fx
from torch.export import ExportedProgram

from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import STAGES, Stage, stage_of

from .torch_exported import rewriting
from .torch_internals import stages_hooked

Program = fx.Graph | fx.GraphModule | ExportedProgram


def check_stages(stages: object, name: str) -> None:
    valid = ", ".join(map(repr, STAGES))
    if not (isinstance(stages, (tuple, list, set, frozenset)) and stages):
        raise TypeError(f"{name} must be a tuple of one or more of {valid}, not {stages!r}")
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise ValueError(f"{name} has the unknown stage {unknown[0]!r}; the valid ones are {valid}")


@contextmanager
def graph_and_stage(program: Program, stage: Stage | None, taker: object) -> Iterator[tuple[fx.Graph, Stage]]:
    """Afterwards the program runs the graph as the block has left it."""
    if stage is not None:
        check_stages([stage], "this call")
    if isinstance(program, ExportedProgram):
        with rewriting(program) as graph:
            yield graph, stage or _stage_of_exported(getattr(taker, "stages", STAGES), graph)
    elif isinstance(program, fx.GraphModule):
        yield program.graph, stage or _stage_for(taker, program.graph)
        program.recompile()
    elif isinstance(program, fx.Graph):
        yield program, stage or _stage_for(taker, program)
    else:
        name, kind = getattr(taker, "name", "a pipeline"), type(program).__name__
        raise TypeError(f"{name} takes an fx.Graph or GraphModule, or an ExportedProgram, not a {kind}")


def _stage_of_exported(stages: Collection[Stage], graph: fx.Graph) -> Stage:
    """Autograd has yet to trace it. But its ATen ops suit a later pass, if none writes in place."""
    if "pre_grad" in stages or any(map(written_by, graph.nodes)):
        return "pre_grad"
    return "post_grad" if "post_grad" in stages else "joint"


def _stage_for(taker: object, graph: fx.Graph) -> Stage:
    """Without gradients, only the hook tells a joint graph from a post-grad one."""
    stage = stage_of(graph)
    return "joint" if stage == "post_grad" and stages_hooked(taker) - {"pre_grad"} == {"joint"} else stage
