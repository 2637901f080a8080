"""Runs a pipeline inside a compile that stops short of code, and keeps the graph after each pass."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxpasses.analysis.graph.nodes import Stage as Phase
from fxpasses.analysis.graph.nodes import is_backward
from fxpasses.hooks import HOOKS, partitioner_setting, passes_at
from fxpasses.passes import Pass, Remark
from fxpasses.passes.infra.torch_internals import CustomGraphPass
from fxpasses.pipeline import Pipeline
from fxpasses.torch_compile import compile_without_code, outermost_graphs
from fxpasses.views.listing import Row, format_changes, rows_of


@dataclass(frozen=True)
class Stage:
    """A graph as one pass left it. `pass_name` is None for the graph that torch hands to a hook."""

    graph: str
    stage: str
    pass_name: str | None
    nodes: list[Row] = field(repr=False)
    before: list[Row] = field(repr=False)

    @property
    def diff(self) -> str:
        """Empty if the pass changed nothing."""
        return format_changes(self.before, self.nodes) if self.before != self.nodes else ""


class Recording:
    """`finished` sees each post-grad graph after the last pass."""

    def __init__(self, pipeline: Pipeline, finished: Callable[[fx.Graph], None] = lambda graph: None) -> None:
        self.stages: list[Stage] = []
        self.remarks: list[Remark] = []
        self.finished, self._graphs = finished, 0
        self._pipeline = pipeline
        self._passes = {phase: passes_at(pipeline, phase) for phase in HOOKS}

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
        """What it gives runs the post-grad graphs op by op."""
        self._graphs += 1
        with outermost_graphs() as outermost:

            def run(inner: fx.Graph, phase: Phase) -> None:
                if phase == "pre_grad" or inner.owning_module in outermost:
                    self._record(inner, phase)

            hooks = {name: _Hook(self._passes[phase], phase, run) for phase, name in HOOKS.items()}
            partitioner = partitioner_setting(self._pipeline, settings, self.remarks.extend)
            return compile_without_code(graph, inputs, settings | hooks | partitioner)

    def _record(self, graph: fx.Graph, phase: Phase) -> None:
        part = "" if phase != "post_grad" else " backward" if is_backward(graph) else " forward"
        title, rows = f"graph {self._graphs}{part}", rows_of(graph) if self._passes[phase] else []
        if rows:
            self.stages.append(Stage(title, phase, None, rows, rows))
        for each in self._passes[phase]:
            self.remarks += each.apply(graph, phase)
            before, rows = rows, rows_of(graph)
            self.stages.append(Stage(title, phase, each.name, rows, before))
        if phase == "post_grad":
            self.finished(graph)


@dataclass(eq=False)
class _Hook(CustomGraphPass):
    passes: list[Pass]
    phase: Phase
    run: Callable[[fx.Graph, Phase], None]

    def __call__(self, graph: fx.Graph) -> None:
        self.run(graph, self.phase)

    def uuid(self) -> str:
        """Matches no cache entry. With None, torch would log a warning."""
        return uuid.uuid4().hex

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)
