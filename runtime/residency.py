"""Decides whose uploads stay on the GPU, when the parts of a pipeline take turns under one budget.

Each weight of such a part keeps its place in host memory, so no tensor, alias or compiled graph changes. What
follows the work is the uploads that are retained after their first reader.
"""

import itertools
import weakref
from collections import Counter, deque
from typing import Any

from .activations import ActivationRoom
from .placement import Item, Kind, plan_by_use

# A part that has not run within so many passes counts as new.
_PASSES_REMEMBERED = 512
# Until one part has run this often, the guess stands as to which parts are hot.
_PASSES_TO_JUDGE = 4
# A plan is made for a whole number of so many steps of the room, so that it can be used again.
_ROOM_STEPS = 32
# The uploads of the parts that run seldom get at most one part in this many of the room.
_ROOM_FOR_EACH_WINDOW = 16
_PLANS_KEPT = 64


class Part:
    """A module that is called by itself, as a pipeline's text encoder, denoiser and decoder are."""

    def __init__(self) -> None:
        # The sizes of its matrices in host memory, by their numbers, in the order of its modules.
        self.matrices: dict[int, int] = {}
        self.passes = 0
        # The most that it has made in a row.
        self.longest_run = 0
        # The replays of CUDA graphs are passes that nobody counts.
        self.is_in_graphs = False
        # It runs about as often as any part, so it has the first claim on resident and on pinned memory.
        self.is_hot = True


class Residency:
    def __init__(self) -> None:
        # By their modules. Empty if there are not several.
        self.parts: weakref.WeakKeyDictionary[Any, Part] = weakref.WeakKeyDictionary()
        # For retained uploads and the window together. 0 if placement has fixed which weights are resident.
        self.room = 0
        # None until the room first follows the work.
        self.activations: ActivationRoom | None = None
        # The plan for the running part: the numbers of the weights to retain, and the window for the rest.
        self.wanted: frozenset[int] = frozenset()
        self.window = 0
        # The parts that were hot at the last placement.
        self.placed_as_hot: list[Part] = []
        self._plans: dict[Any, tuple[frozenset[int], int]] = {}
        self._history: deque[Part] = deque(maxlen=_PASSES_REMEMBERED)
        self._loop: Counter[Part] = Counter()
        # The numbers of the running pass's first and latest weights.
        self._first = self._latest = -1

    @property
    def running(self) -> Part | None:
        return self._history[-1] if self._history else None

    @property
    def has_judged(self) -> bool:
        return any(part.passes >= _PASSES_TO_JUDGE or part.is_in_graphs for part in self.parts.values())

    def start_over(self, room: int) -> None:
        """For a new placement, after which the parts have other matrices."""
        self.room, self.wanted, self._plans = room, frozenset(), {}
        self._first = self._latest = -1

    def starts_a_pass(self, part: Part, number: int) -> bool:
        """Notes the read of a weight. A pass ends where another part is read, or its first weight again."""
        is_again = number == self._first and (number != self._latest or len(part.matrices) == 1)
        self._latest = number
        if part is self.running and not is_again and self._first >= 0:
            return False
        self._loop, self._first = expected_loop(list(self._history), part), number
        self._history.append(part)
        part.passes += 1
        run = itertools.takewhile(lambda each: each is part, reversed(self._history))
        part.longest_run = max(part.longest_run, sum(1 for _ in itertools.islice(run, _PASSES_TO_JUDGE)))
        return True

    def judge_parts(self) -> bool:
        """Tells whether a part has turned hot or cold. The two thresholds differ, so that this is rare."""
        if not self.has_judged:
            return False
        parts = list(self.parts.values())
        before, most = [part.is_hot for part in parts], max(part.passes for part in parts)
        has_graphs = any(part.is_in_graphs for part in parts)
        for part in parts:
            if has_graphs:
                part.is_hot = part.is_in_graphs or part.longest_run >= _PASSES_TO_JUDGE
            else:
                part.is_hot = part.passes * (4 if part.is_hot else 2) >= most
        return before != [part.is_hot for part in parts]

    def plan(self, most_bytes: int) -> None:
        """Shares the room among the parts that will run before the running one does again."""
        room = self.room * min(max(most_bytes * _ROOM_STEPS // self.room, 0), _ROOM_STEPS) // _ROOM_STEPS
        levels = sorted(set(self._loop.values()))
        ranks = {part: levels.index(self._loop[part]) for part in self.parts.values() if part in self._loop}
        if (key := (room, *ranks.items())) not in self._plans:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = _planned(ranks, room)
        self.wanted, self.window = self._plans[key]


def expected_loop(history: list[Any], part: Any) -> Counter[Any]:
    """How often each part will run until this one runs again, judging by the passes so far.

    It is the shorter of the part's last round, and of the round that last followed the same predecessor.
    A new part is expected to repeat, which costs little if it does not.

    >>> image = ["encoder", "denoiser", "denoiser", "denoiser", "decoder"]
    >>> expected_loop([*image, "encoder"], "denoiser")
    Counter({'denoiser': 1})
    >>> expected_loop(image, "encoder")
    Counter({'denoiser': 3, 'encoder': 1, 'decoder': 1})
    """
    starts = [at for at, each in enumerate(history) if each == part]
    if not starts:
        return Counter([part])
    rounds = list(zip(starts, [*starts[1:], len(history)], strict=True))
    alike = [(start, stop) for start, stop in rounds if start and history[start - 1] == history[-1]]
    start, stop = min([rounds[-1], *alike[-1:]], key=lambda each: each[1] - each[0])
    return Counter(history[start:stop])


def _planned(ranks: dict[Part, int], room: int) -> tuple[frozenset[int], int]:
    matrices = [
        (number, nbytes, rank) for part, rank in ranks.items() for number, nbytes in part.matrices.items()
    ]
    if not matrices:
        return frozenset(), 0
    numbers, sizes, uses = zip(*matrices, strict=True)
    seldom = max((nbytes for _, nbytes, rank in matrices if rank < max(uses)), default=0)
    items = [Item(nbytes, Kind.MATRIX) for nbytes in sizes]
    chosen = plan_by_use(items, uses, room, min(2 * seldom, room // _ROOM_FOR_EACH_WINDOW))
    # Where all fit, the part before may still have its last uploads in the window.
    window = chosen.window or min(room - sum(sizes), 2 * max(sizes))
    return frozenset(numbers[at] for at in chosen.resident), window
