"""The ordering rules of CUDA and of torch's allocator, applied to each step of a run as it is issued.

It has two front ends: the simulated card's trace, and the virtual GPU.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fxpasses.analysis.graph.source_lines import SourceLine

from .blocks import Access, Block, EarlyFree
from .clocks import Clock, Lane, Step, has_seen, join
from .hazard import Hazard, HazardKind, host_wait_fix, record_fix, wait_fix
from .slowdowns import SlowdownFinder


class Checker:
    def __init__(self, current_line: Callable[[], SourceLine]) -> None:
        self.current_line = current_line
        self.host_clock: Clock = {}
        self.slowdowns = SlowdownFinder()
        self.steps = 0
        self._hazards: dict[tuple[str, SourceLine, SourceLine], Hazard] = {}
        self._frees: deque[tuple[Block, SourceLine | None]] = deque()
        # By the stream that may reuse the blocks.
        self._early_frees: dict[Lane, dict[EarlyFree, Step]] = defaultdict(dict)
        self._lock = threading.RLock()

    @property
    def hazards(self) -> list[Hazard]:
        with self._settled():
            return list(self._hazards.values())

    def hazards_of_allocating(self, lanes: list[Lane]) -> list[Hazard]:
        """Those that would follow if these streams allocated now."""
        with self._settled():
            return [
                _use_after_free(free, owner, self.current_line())
                for owner in lanes
                for free in self._unfinished_frees(owner)
            ]

    @contextmanager
    def hazards_apart(self) -> Iterator[list[Hazard]]:
        """Those of the block go to the list, and not among the others. Any stream may allocate after it."""
        found: list[Hazard] = []
        with self._settled():
            others = self._hazards, self._early_frees
            self._hazards, self._early_frees = {}, defaultdict(dict)
        try:
            yield found
        finally:
            found += [*self.hazards, *self.hazards_of_allocating([*self._early_frees])]
            self._hazards, self._early_frees = others

    def new_block(self, owner: Lane | None) -> Block:
        if owner is None:
            return Block(None)
        with self._settled():
            return Block(owner, dict(owner.clock), dict(self._unfinished_frees(owner)))

    def free(self, block: Block, line: SourceLine | None) -> None:
        # The collector can call this in the middle of any step, so the work waits for the next one.
        self._frees.append((block, line))

    def snapshot(self, lane: Lane) -> Clock:
        with self._settled():
            return dict(lane.clock)

    def wait(self, lane: Lane, clock: Clock) -> None:
        with self._settled():
            join(lane.clock, clock)

    def wait_on_host(self, *clocks: Clock) -> None:
        with self._settled():
            # Waiting for older work, with more queued behind it, leaves the GPU busy.
            if any(map(self._drains_a_stream, clocks)):
                self.slowdowns.note_wait(self.current_line())
            self.find_finished(*clocks)

    def find_finished(self, *clocks: Clock) -> None:
        """The host learns that this work is done, as from a query."""
        with self._settled():
            for clock in clocks:
                join(self.host_clock, clock)

    def has_host_seen(self, clock: Clock) -> bool:
        with self._settled():
            return all(has_seen(self.host_clock, lane, step) for lane, step in clock.items())

    def run(self, lane: Lane, accesses: list[Access], is_copy: bool = False) -> Step:
        """Queues one kernel or copy on `lane`."""
        with self._settled():
            join(lane.clock, self.host_clock)
            step = lane.queue(self.current_line())
            self.steps += 1
            if not is_copy:
                self.slowdowns.note_kernel()
            for block, region, is_write in accesses:
                for other, earlier in block.conflicts(region, is_write, lane.clock):
                    block.raced = True
                    self.report("race", earlier.line, step.line, wait_fix(lane, other))
                if is_write and block.owner and not block.raced:
                    self._check_reuse(block, block.owner, lane, step)
                block.remember(lane, region, is_write, step)
            return step

    def run_on_host(self, accesses: list[Access]) -> None:
        with self._settled():
            for block, region, is_write in accesses:
                for lane, earlier in block.conflicts(region, is_write, self.host_clock):
                    self.report("host-race", earlier.line, self.current_line(), host_wait_fix(lane))

    def report(self, kind: HazardKind, first: SourceLine, second: SourceLine, fix: str) -> None:
        self._hazards.setdefault((kind, first, second), Hazard(kind, first, second, fix))

    def _drains_a_stream(self, clock: Clock) -> bool:
        unseen = [(lane, step) for lane, step in clock.items() if not has_seen(self.host_clock, lane, step)]
        return bool(unseen) and all(lane.clock[lane] is step for lane, step in unseen)

    def _check_reuse(self, block: Block, owner: Lane, lane: Lane, step: Step) -> None:
        """A write must follow all that used the block's bytes before they were allocated again."""
        while block.early_frees:
            free, earlier = block.early_frees.popitem()
            if not has_seen(lane.clock, free.user, earlier):
                self._early_frees[owner].pop(free, None)
                hazard = _use_after_free(free, owner, step.line)
                self.report(hazard.kind, hazard.first, hazard.second, hazard.fix)
        for other, earlier in block.inherited.items() if lane is not owner else ():
            if not has_seen(lane.clock, other, earlier):
                fix = f"{wait_fix(lane, owner)}, which allocated the tensor and may still use its block"
                self.report("use-after-free", earlier.line, step.line, fix)

    def _unfinished_frees(self, owner: Lane) -> dict[EarlyFree, Step]:
        frees = self._early_frees[owner]
        for free, step in list(frees.items()):
            if has_seen(owner.clock, free.user, step) or has_seen(self.host_clock, free.user, step):
                del frees[free]
        return frees

    @contextmanager
    def _settled(self) -> Iterator[None]:
        with self._lock:
            while self._frees:
                self._note_free(*self._frees.popleft())
            yield

    def _note_free(self, block: Block, line: SourceLine | None) -> None:
        # The pinned allocator fences its own blocks, and a raced block's missing wait is known already.
        if block.owner is None or block.raced:
            return
        uses = sorted(
            ((h.latest(), lane) for (lane, _), h in block.histories.items()), key=lambda use: use[0].tick
        )
        # The allocator holds the block until each recorded stream gets past all that it has queued.
        clocks = [lane.clock for lane in (block.owner, *block.recorded_on)]
        frees = self._early_frees[block.owner]
        for lane, step in {lane: step for step, lane in uses}.items():
            if not any(has_seen(clock, lane, step) for clock in clocks):
                free = EarlyFree(lane, step.line, line)
                frees[free] = max(step, frees.get(free, step), key=lambda each: each.tick)


def _use_after_free(free: EarlyFree, owner: Lane, reused_at: SourceLine) -> Hazard:
    return Hazard("use-after-free", free.used_at, free.freed_at or reused_at, record_fix(free.user, owner))
