"""Passes composed into one."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import fx
from torch.export import ExportedProgram

from fxpasses.analysis.graph.nodes import Stage
from fxpasses.passes import (
    CheckCounters,
    ChunkActivations,
    CoalesceTransfers,
    ElideLayoutCopies,
    GatherExperts,
    LowerTransfers,
    OffloadActivations,
    OverlapTransfers,
    Pass,
    PropagateStrides,
    RecordStreams,
    Remark,
    RepeatUploads,
    ScheduleWeights,
    StreamAttention,
)
from fxpasses.passes.infra.stages import Program, graph_and_stage
from fxpasses.passes.infra.switches import config, kebab_case, pass_names
from fxpasses.passes.infra.torch_internals import HOOKS_BY_STAGE, CustomGraphPass, is_in_a_hook, stages_hooked


@dataclass(frozen=True)
class Foreign(Pass):
    """A function of a graph, or a `CustomGraphPass`, run after autograd."""

    function: Callable[[fx.Graph], Any]

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        if isinstance(self.function, type) or not callable(self.function):
            raise TypeError(f"a pipeline takes pass instances or functions of a graph, not {self.function!r}")
        pass_names.add(self.name)

    @property
    def name(self) -> str:
        return kebab_case(getattr(self.function, "__name__", type(self.function).__name__))

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterable[Remark]:
        self.function(graph)
        return ()

    def uuid(self) -> str | None:
        own = self.function.uuid() if isinstance(self.function, CustomGraphPass) else None
        return None if own is None else f"{own!r} {config.is_off(self.name)}"


class Pipeline(CustomGraphPass):
    """Runs passes in order, each at the stages it declares. It is itself an Inductor custom pass.

    Args:
        passes: Passes, other pipelines, or functions of a graph, which run after autograd.

    >>> [each.name for each in default_pipeline()][:3]
    ['propagate-strides', 'elide-layout-copies', 'check-counters']
    """

    def __init__(self, passes: Iterable[Pass | Callable[[fx.Graph], Any]]) -> None:
        nested = (each if isinstance(each, Pipeline) else [each] for each in passes)
        self.passes = tuple(p if isinstance(p, Pass) else Foreign(p) for group in nested for p in group)

    def __call__(self, graph: Program, stage: Stage | None = None) -> list[Remark]:  # type: ignore[override]
        if isinstance(graph, ExportedProgram) and stage is None:
            return [remark for each in self if each.stages for remark in each(graph)]
        with graph_and_stage(graph, stage, self) as (bare, stage):
            for each in self._left_out(stage):
                each._warn_of_stage(stage)
            return [remark for each in self if stage in each.stages for remark in each.apply(bare, stage)]

    def _left_out(self, stage: Stage) -> list[Pass]:
        """The passes that no hook will run, or all of them if none has this stage."""
        wanted = [each for each in self if getattr(each, "is_wanted", True) and not config.is_off(each.name)]
        if not stages_hooked(self):
            return [] if any(stage in each.stages for each in self) else wanted
        hooks = {each.name: [hook for at in each.stages for hook in HOOKS_BY_STAGE[at]] for each in wanted}
        return [each for each in wanted if not is_in_a_hook(each.name, hooks[each.name])]

    def uuid(self) -> str | None:
        parts = [each.uuid() for each in self]
        return None if None in parts else hashlib.sha256(repr(parts).encode()).hexdigest()

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self.passes == other.passes

    def __hash__(self) -> int:
        return hash(self.passes)

    def __repr__(self) -> str:
        return f"Pipeline({list(self.passes)})"


# What may be given for a pipeline.
Passes = Pipeline | Pass | Sequence[Pass | Callable[[fx.Graph], Any]]


def as_pipeline(passes: Passes | None) -> Pipeline:
    """None is the default pipeline."""
    if passes is None:
        return default_pipeline()
    return Pipeline(passes if isinstance(passes, (list, tuple, Pipeline)) else [passes])  # type: ignore[list-item]


def default_pipeline() -> Pipeline:
    """Returns a pipeline of all the passes, in their order and with their default options."""
    return Pipeline(
        [
            PropagateStrides(),
            ElideLayoutCopies(),
            CheckCounters(),
            LowerTransfers(),
            RepeatUploads(),
            OffloadActivations(),
            CoalesceTransfers(),
            OverlapTransfers(),
            GatherExperts(),
            ChunkActivations(),
            StreamAttention(),
            ScheduleWeights(),
            RecordStreams(),
        ]
    )


def configured(pipeline: Passes | None, options: Mapping[str, Any] | None) -> tuple[Pipeline, dict[str, Any]]:
    """The passes that are on, with the "fxpasses." options applied, and the options left for Inductor."""
    ours, inductors = {}, {}
    for key, value in (options or {}).items():
        owner, _, name = key.strip().lower().partition(".")
        if owner == "fxpasses":
            ours[kebab_case(name).replace("-", "_")] = value
        else:
            inductors[key] = value
    passes = as_pipeline(ours.pop("pipeline", pipeline))
    valid = {"pipeline"}.union(*map(option_names, passes))
    if unknown := ours.keys() - valid:
        listed = ", ".join(f"fxpasses.{name}" for name in sorted(valid))
        raise ValueError(f"unknown option 'fxpasses.{min(unknown)}'; the valid ones are {listed}")
    changed = (dataclasses.replace(p, **{n: ours[n] for n in ours.keys() & option_names(p)}) for p in passes)
    return Pipeline(each for each in changed if not config.is_off(each.name)), inductors


def option_names(each: Pass) -> set[str]:
    return set() if isinstance(each, Foreign) else {field.name for field in dataclasses.fields(each)}
