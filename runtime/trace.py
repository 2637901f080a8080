"""What a budget has learnt from the program: the order of its reads, and its calls.

The planner, the retaining of uploads and the disk's read-ahead all take the order of use from here.
"""

import itertools
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from .planning.compression import CallSizes

# A part that has not run within so many passes counts as new.
_PASSES_REMEMBERED = 512
# Until one part has run this often, the guess stands as to which parts are hot.
_PASSES_TO_JUDGE = 4
# Fewer may be no part of the model's step, as a checksum is not.
_WHOLE_READS = 3
_MOST_LOOKED_AHEAD = 256


class Part:
    """A module that is called by itself, as a pipeline's text encoder, denoiser and decoder are."""

    def __init__(self) -> None:
        # The sizes of the uploads that it may retain, by their blocks' numbers, in the order of its modules.
        self.matrices: dict[int, int] = {}
        self.passes = 0
        # The most that it has made in a row.
        self.longest_run = 0
        # The replays of CUDA graphs are passes that nobody counts.
        self.is_in_graphs = False
        # It runs about as often as any part, so it has the first claim on resident and on pinned memory.
        self.is_hot = True


def _nothing() -> None:
    """Stands for a weak reference to nothing."""


class Usage:
    """How the program uses one weight. A cast hands it on to the weight's next block."""

    def __init__(self) -> None:
        # Its name in the model, and the last plan's reason for its home. Empty for what is no weight.
        self.name = self.reason = ""
        self.part: Part | None = None
        self.block: Callable[[], Any] = _nothing
        # Gives the weight that was read after it: outside backward, and in it.
        self.successors: list[Callable[[], Usage | None]] = [_nothing, _nothing]
        # How often in a row it was read the last time, as a head is that takes its tokens in chunks.
        self.repeats = 1
        self.is_read_by_a_matmul = False
        # It has required a gradient at some plan, or has got one. A GAN freezes its halves in turn.
        self.is_trained = False
        # How many experts it holds, if a read has chosen among them. And the reads of all of it before that.
        self.expert_count = self.whole_reads = 0
        # The reason for which it must not be compressed, if one has turned up.
        self.why_plain = ""

    @property
    def is_read_whole(self) -> bool:
        """Whether a weight with the shape of a stack of experts has turned out to be none."""
        return not self.expert_count and self.whole_reads >= _WHOLE_READS

    def upcoming(self, is_in_backward: bool) -> Iterator["Usage"]:
        """Yields the weights that followed this one the last time."""
        seen, follower = {self}, self.successors[is_in_backward]()
        while follower and follower not in seen and len(seen) < _MOST_LOOKED_AHEAD:
            seen.add(follower)
            yield follower
            follower = follower.successors[is_in_backward]()


class Trace:
    def __init__(self) -> None:
        # By their modules.
        self.parts: weakref.WeakKeyDictionary[Any, Part] = weakref.WeakKeyDictionary()
        # How often each part is expected to run, until the running one does again.
        self.loop: Counter[Part] = Counter()
        self.call_sizes = CallSizes()
        # The link bounds the running call by far, as it does the decoding of a token.
        self.is_short = False
        # The matrices that the running pass has read, and the bytes that it and its backward have uploaded.
        self.reads_in_pass = self.uploaded_bytes = 0
        self.is_training = self.is_in_graphs = False
        # The most that has been needed at once: of uploads, and for an update that cannot be sliced.
        self.least_window = self.least_workspace = 0
        # Computes the norm that the program last took of a gradient in host memory.
        self.wanted_norm: Any = None
        # For each op that read a weight over the link, how often it did so to each weight.
        self.reads_in_place: dict[str, Counter[str]] = defaultdict(Counter)
        # The modules that are being called, each as its thread's id and its own.
        self._calls: set[tuple[int, int]] = set()
        # For each of those, the ids of the modules in it, which would take long to walk in each call.
        self._inside: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._history: deque[Part] = deque(maxlen=_PASSES_REMEMBERED)
        # The running pass's first weight, and the latest read of all.
        self._first: Usage | None = None
        self._latest: Usage | None = None
        self._repeats = 0
        self._is_in_backward = False

    def enter_call(self, module: Any) -> None:
        self._calls.add((threading.get_ident(), id(module)))

    def leave_call(self, module: Any) -> None:
        self._calls.discard((threading.get_ident(), id(module)))

    def is_in_another_call(self, module: Any) -> bool:
        """Whether this thread is in the call of a module that is not inside this one."""
        thread = threading.get_ident()
        if not (others := {key for each, key in self._calls.copy() if each == thread and key != id(module)}):
            return False
        # An interrupt leaves calls on the list.
        if (inside := self._inside.get(module)) is None:
            inside = self._inside[module] = set(map(id, module.modules()))
        return not others <= inside

    def calling_threads(self) -> set[int]:
        return {thread for thread, _ in self._calls.copy()}

    def guess_order(self, usages: list[Usage]) -> None:
        """Until reads show otherwise, forward reads the weights in this order, and backward in reverse."""
        for pair in itertools.pairwise(usages):
            for is_in_backward, (one, other) in enumerate([pair, pair[::-1]]):
                if one.successors[is_in_backward]() is None:
                    one.successors[is_in_backward] = weakref.ref(other)

    def note_read(self, usage: Usage, is_in_backward: bool) -> bool:
        """Notes the read of a matrix, and tells whether it starts a part's pass.

        A pass ends where another part is read, or its own first weight again.
        """
        latest, self._latest, part = self._latest, usage, usage.part
        if latest and latest is not usage:
            latest.successors[is_in_backward] = weakref.ref(usage)
            latest.repeats, self._repeats = self._repeats, 0
        self._repeats += 1
        self.reads_in_pass += 1
        was_in_backward, self._is_in_backward = self._is_in_backward, is_in_backward
        if part is None or is_in_backward:
            return False
        is_again = usage is self._first and (
            usage is not latest or was_in_backward or len(part.matrices) == 1
        )
        if self._first and self._first.part is part and not is_again:
            return False
        self.loop = expected_loop(list(self._history), part) if len(self.parts) > 1 else Counter([part])
        self._first, self.reads_in_pass, self.uploaded_bytes = usage, 1, 0
        self._history.append(part)
        part.passes += 1
        run = itertools.takewhile(lambda each: each is part, reversed(self._history))
        part.longest_run = max(part.longest_run, sum(1 for _ in itertools.islice(run, _PASSES_TO_JUDGE)))
        return True

    @property
    def running_part(self) -> Part | None:
        return self._first.part if self._first else None

    @property
    def levels(self) -> dict[Part, int]:
        """The parts of the expected loop, each with its rank by how often it will run."""
        counts = sorted(set(self.loop.values()))
        # A program may keep only a piece of a part's module, as a model's decoder.
        in_order = [*self.parts.values(), *self.loop]
        return {part: counts.index(self.loop[part]) for part in in_order if part in self.loop}

    def next_pass(self, is_sent: Callable[[Usage], bool]) -> Iterator[Usage]:
        """Yields the weights that the next pass will send, if this one has sent its last and is to repeat."""
        part, latest = self.running_part, self._latest
        if part is None or latest is None or part.passes < _PASSES_TO_JUDGE or self.is_training:
            return
        if self._repeats != latest.repeats:
            return
        has_wrapped = False
        for usage in latest.upcoming(is_in_backward=False):
            has_wrapped |= usage is self._first
            if is_sent(usage):
                if not has_wrapped:
                    return
                yield usage

    def note_plan(self) -> None:
        """Ends the pass, and forgets what the modules held, since a plan follows any change of them."""
        self._first = None
        self._inside.clear()

    @property
    def has_judged(self) -> bool:
        return any(part.passes >= _PASSES_TO_JUDGE or part.is_in_graphs for part in self.parts.values())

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
