"""Streams as vector clocks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fxpasses.analysis.graph.source_lines import SourceLine


class Step(NamedTuple):
    """One piece of work queued on a stream."""

    tick: int
    line: SourceLine


# For each stream, its latest step that is known to have finished.
Clock = dict["Lane", Step]


@dataclass(eq=False)
class Lane:
    """The state of one stream. Stream 0 of each device is its default stream."""

    device: int
    stream_id: int
    priority: int = 0
    clock: Clock = field(default_factory=dict)

    def __str__(self) -> str:
        name = f"stream {self.stream_id}" if self.stream_id else "the default stream"
        return f"{name} of cuda:{self.device}"

    def queue(self, line: SourceLine) -> Step:
        last = self.clock.get(self)
        step = self.clock[self] = Step(last.tick + 1 if last else 1, line)
        return step


def has_seen(clock: Clock, lane: Lane, step: Step) -> bool:
    latest = clock.get(lane)
    return latest is not None and latest.tick >= step.tick


def join(clock: Clock, other: Clock) -> None:
    for lane, step in other.items():
        if not has_seen(clock, lane, step):
            clock[lane] = step
