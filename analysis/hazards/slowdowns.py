"""Finds the lines of a run that are correct, but cost speed."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from fxpasses.analysis.graph.source_lines import SourceLine

SlowdownKind = Literal["blocking-copy", "host-wait", "pageable-copy", "small-copies"]

# A line counts as in a loop once it has run this often, with kernels in between.
_LOOP_ROUNDS = 3
_SMALL_BYTES = 64 << 10
# Small copies are many once this many follow each other, each at most so many kernels after the last.
_MANY_COPIES, _NEARBY_KERNELS = 16, 2

_TEXTS = {
    "blocking-copy": (
        "a copy in a loop holds the host until the GPU has caught up",
        "pass non_blocking=True, with pinned memory on the host's side; for batches, use fxpasses.prefetch",
    ),
    "host-wait": (
        "the host waits for the GPU in a loop, which then idles until more work is queued",
        "keep the values on the GPU and read them after the loop, or every so many steps",
    ),
    "pageable-copy": (
        "non_blocking=True on pageable memory, which can still hold the host",
        "pin the tensor once, with pin_memory() or DataLoader(pin_memory=True), or use fxpasses.prefetch",
    ),
    "small-copies": (
        "many small copies, each of which pays a copy's overhead",
        'join them into one, as fxpasses.prefetch and torch.compile(backend="fxpasses") do',
    ),
}


@dataclass(frozen=True)
class Slowdown:
    """A line that costs speed, and how often it ran."""

    kind: SlowdownKind
    line: SourceLine
    count: int

    @property
    def fix(self) -> str:
        return _TEXTS[self.kind][1]

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count:,} times"
        meaning = _TEXTS[self.kind][0]
        return f"slow, {self.kind}: {meaning}\n  line:   {self.line} ({times})\n  fix:    {self.fix}"


@dataclass
class _Tally:
    count: int = 0
    rounds: int = 0
    burst: int = 0
    longest_burst: int = 0
    kernels_at_last: int = -1

    def add(self, kernels: int) -> None:
        self.count += 1
        if kernels > self.kernels_at_last:
            self.rounds += 1
        self.burst = self.burst + 1 if kernels - self.kernels_at_last <= _NEARBY_KERNELS else 1
        self.longest_burst = max(self.longest_burst, self.burst)
        self.kernels_at_last = kernels


class SlowdownFinder:
    def __init__(self) -> None:
        self._kernels = 0
        self._tallies: dict[tuple[SlowdownKind, SourceLine], _Tally] = defaultdict(_Tally)

    def note_kernel(self) -> None:
        self._kernels += 1

    def note_wait(self, line: SourceLine) -> None:
        self._tallies["host-wait", line].add(self._kernels)

    def note_copy(
        self, line: SourceLine, nbytes: int, non_blocking: bool, is_pinned: bool, is_loading: bool
    ) -> None:
        """`is_loading` is for the copies that move or load a whole module, which cannot be joined."""
        if not non_blocking:
            self._tallies["blocking-copy", line].add(self._kernels)
        elif not is_pinned:
            self._tallies["pageable-copy", line].add(self._kernels)
        if nbytes <= _SMALL_BYTES and not is_loading:
            self._tallies["small-copies", line].add(self._kernels)

    def found(self) -> list[Slowdown]:
        return [
            Slowdown(kind, line, tally.count)
            for (kind, line), tally in self._tallies.items()
            if self._is_slow(kind, line, tally)
        ]

    def _is_slow(self, kind: SlowdownKind, line: SourceLine, tally: _Tally) -> bool:
        if kind == "small-copies":
            return tally.longest_burst >= _MANY_COPIES
        if kind == "host-wait" and ("blocking-copy", line) in self._tallies:
            return False  # it is that copy's wait
        return kind == "pageable-copy" or tally.rounds >= _LOOP_ROUNDS


def summed(slowdowns: list[Slowdown]) -> list[Slowdown]:
    """One for each line and kind, over all processes, the most frequent first."""
    counts: Counter[tuple[SlowdownKind, SourceLine]] = Counter()
    for each in slowdowns:
        counts[each.kind, each.line] += each.count
    return [Slowdown(kind, line, count) for (kind, line), count in counts.most_common()]
