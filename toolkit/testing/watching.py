"""A pass under test: run at the stages asked for, twice, with its diff kept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxpasses.analysis.graph.nodes import Stage
from fxpasses.passes import Pass, Remark
from fxpasses.passes.infra.base import PartitionPass
from fxpasses.pipeline import Foreign, Pipeline
from fxpasses.views.listing import format_changes, rows_of


class PassFailure(AssertionError):
    """`check` is the property that failed, such as "values" or "guards"."""

    def __init__(self, culprit: "Watched", check: str, detail: object) -> None:
        diffs = "\n\n".join(culprit.diffs) or "It left the graph's text as it was."
        super().__init__(f"{culprit.name} fails the check of {check}: {detail}\n\n{diffs}")
        self.check = check


@dataclass(frozen=True)
class Watched(PartitionPass):
    inner: Pass
    at: Stage | None
    diffs: list[str] = field(default_factory=list)
    # The stage of each graph that it has been given.
    runs: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def stages(self) -> tuple[Stage, ...]:  # type: ignore[override]
        return (self.at,) if self.at else self.inner.stages

    @property
    def is_wanted(self) -> bool:
        return isinstance(self.inner, PartitionPass) and self.inner.is_wanted

    def rewrite_both(
        self, forward: fx.Graph, backward: fx.Graph, saved: dict[fx.Node, fx.Node]
    ) -> Iterable[Remark]:
        assert isinstance(self.inner, PartitionPass)
        self.runs.append("partitioned")
        before = rows_of(forward)
        remarks = list(self.inner.rewrite_both(forward, backward, saved))
        if (after := rows_of(forward)) != before:
            self.diffs.append(f"What it did to a forward graph:\n{format_changes(before, after)}")
        return remarks

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterable[Remark]:
        self.runs.append(stage)
        before = rows_of(graph)
        remarks = list(self.inner.rewrite(graph, stage) or ())
        if (once := rows_of(graph)) != before:
            self.diffs.append(f"What it did to a {stage} graph:\n{format_changes(before, once)}")
        # A broken graph would make the second run fail with some other error.
        graph.lint()
        list(self.inner.rewrite(graph, stage) or ())
        if (twice := rows_of(graph)) != once:
            raise PassFailure(
                self, "idempotence", f"a second run changes more\n{format_changes(once, twice)}"
            )
        return remarks

    def apply(self, graph: fx.Graph, stage: Stage) -> list[Remark]:
        try:
            return super().apply(graph, stage)
        except PassFailure:
            raise
        except Exception as error:
            check = getattr(error, "check", "running without an error")
            raise PassFailure(self, check, f"{type(error).__name__}: {error}") from error


def watched(a_pass: Callable[..., Any], stage: Stage | None) -> list[Watched]:
    """A plain function of a graph can be tried at any stage, and a `Pass` at those that it declares."""
    passes = list(Pipeline([a_pass]))
    able = [each for each in passes if stage in (None, *each.stages) or isinstance(each, Foreign)]
    if not able:
        names = ", ".join(each.name for each in passes) or "an empty pipeline"
        raise ValueError(f"nothing to test: {names} does not run at {stage or 'any stage'}")
    return [Watched(each, stage) for each in able]
