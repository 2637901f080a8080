"""What is known of one allocation: where it lives, and which streams have touched which bytes."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fxpasses.analysis.graph.source_lines import SourceLine
from fxpasses.analysis.shapes.regions import Region, RegionIndex

from .clocks import Clock, Lane, Step, has_seen

# With more unordered steps than this, going through them costs more than an index.
_MOST_SCANNED = 8


class History:
    """One stream's reads, or its writes, of one block: the latest step for each region, oldest first."""

    def __init__(self, region: Region) -> None:
        self.steps: OrderedDict[Region, Step] = OrderedDict()
        self.start, self.stop = region.start, region.stop
        self._index = RegionIndex()
        self._unindexed: list[Region] = []

    def add(self, region: Region, step: Step) -> None:
        if region not in self.steps:
            self._unindexed.append(region)
        self.steps[region] = step
        self.steps.move_to_end(region)
        self.start, self.stop = min(self.start, region.start), max(self.stop, region.stop)

    def latest(self) -> Step:
        return next(reversed(self.steps.values()))

    def unordered(self, region: Region, lane: Lane, clock: Clock) -> Step | None:
        """The latest step that touches `region` and that `clock` has not seen."""
        if region.start >= self.stop or self.start >= region.stop:
            return None

        def is_unseen(other: Region) -> bool:
            return not has_seen(clock, lane, self.steps[other])

        unseen = [*itertools.takewhile(is_unseen, itertools.islice(reversed(self.steps), _MOST_SCANNED))]
        if len(unseen) == _MOST_SCANNED and not region.overlaps(unseen[0]):
            while self._unindexed:
                self._index.add(self._unindexed.pop(), self.stop - self.start)
            near = filter(is_unseen, self._index.near(region))
            unseen = sorted(near, key=lambda other: -self.steps[other].tick)
        return next((self.steps[other] for other in unseen if region.overlaps(other)), None)


class EarlyFree(NamedTuple):
    """A block went back to its stream's pool while `user` had work queued on it."""

    user: Lane
    used_at: SourceLine
    # None where the front end cannot tell.
    freed_at: SourceLine | None


@dataclass(eq=False)
class Block:
    # The stream that was current at the allocation. None for memory with no such stream, such as pinned.
    owner: Lane | None
    # The owner's work at the allocation, which may have used the same bytes.
    inherited: Clock = field(default_factory=dict)
    # The owner's early frees at the allocation, any of which may have given it these bytes.
    early_frees: dict[EarlyFree, Step] = field(default_factory=dict)
    histories: dict[tuple[Lane, bool], History] = field(default_factory=dict)
    recorded_on: set[Lane] = field(default_factory=set)
    raced: bool = False
    # numpy can write to it unseen.
    exposed: bool = False

    @property
    def device(self) -> int | None:
        return self.owner.device if self.owner else None

    def remember(self, lane: Lane, region: Region, is_write: bool, step: Step) -> None:
        history = self.histories.get((lane, is_write))
        if history is None:
            history = self.histories[lane, is_write] = History(region)
        history.add(region, step)

    def conflicts(self, region: Region, is_write: bool, clock: Clock) -> Iterator[tuple[Lane, Step]]:
        for (lane, wrote), history in self.histories.items():
            if (is_write or wrote) and (step := history.unordered(region, lane, clock)):
                yield lane, step


class Access(NamedTuple):
    block: Block
    region: Region
    is_write: bool
