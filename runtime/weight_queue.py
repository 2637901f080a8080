"""Uploads a model's host weights ahead of their use, in the order in which they were used last time.

The order is learnt as the model runs, so the queue reaches across graphs, eager code and steps.
"""

import threading
import warnings
import weakref
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch

from . import copies

# More of them ahead would only lengthen the host's pause after a wrong guess.
_MOST_UPLOADS_AHEAD = 64


class WeightBudgetWarning(RuntimeWarning):
    """The model needs more of its weights at once than `max_weight_bytes` has room for."""


@dataclass(eq=False)
class Weight:
    # Flat, and all of the weight.
    host: torch.Tensor
    # It has a lasting copy on the GPU, and so is never queued.
    is_cached: bool = False
    _cache: tuple[torch.Tensor, int] | None = None

    @property
    def version(self) -> int:
        return 0 if self.host.is_inference() else self.host._version

    def cached_on(self, device: torch.device) -> torch.Tensor:
        if self._cache is None or self._cache[1] != self.version:
            self._cache = None  # so that two copies never exist at once
            self._cache = self.host.to(device), self.version
        return self._cache[0]

    def note_write(self) -> None:
        """Below autograd no write counts, and a compiled backward has saved the host's tensor."""
        self._cache = None
        torch.autograd.graph.increment_version(self.host)


class _Upload(NamedTuple):
    weight: Weight
    target: torch.Tensor
    version: int


class _Order:
    """Guesses the next weight from the last two, which tells backward from forward, and tied uses apart."""

    def __init__(self, first_guess: list[Weight]) -> None:
        self._after_one = dict(zip(first_guess, first_guess[1:] + first_guess[:1], strict=True))
        self._after_two: dict[tuple[Weight | None, Weight], Weight] = {}
        self.last_two: tuple[Weight | None, Weight | None] = (None, None)

    def note(self, weight: Weight) -> None:
        earlier, last = self.last_two
        if last is not None:
            self._after_two[earlier, last] = weight
            # A weight that is used twice in a row must not be guessed for ever.
            if weight is not last:
                self._after_one[last] = weight
        self.last_two = (last, weight)

    def after(self, earlier: Weight | None, last: Weight) -> Weight | None:
        guess = self._after_two.get((earlier, last))
        is_stuck = guess is last is earlier
        return self._after_one.get(last) if guess is None or is_stuck else guess


class WeightQueue:
    """At most `window` bytes are queued or in use at any time."""

    def __init__(self, device: torch.device, window: int) -> None:
        self.device, self.window = device, window
        self._order = _Order([])
        # When one is dropped, the caller's stream waits for its copy, and may then use the memory.
        self._queued: deque[_Upload] = deque()
        self._in_use: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._caller: torch.Stream | None = None
        self._lock = threading.RLock()

    def expect(self, first_guess: list[Weight]) -> None:
        """The order to go by until the model has run."""
        self._order = _Order(first_guess)

    def take(self, weight: Weight) -> torch.Tensor:
        """The weight's upload, ready on the current stream."""
        with self._lock:
            self._follow_the_caller()
            self._order.note(weight)
            wanted = weight, weight.version
            while self._queued and (self._queued[0].weight, self._queued[0].version) != wanted:
                self._queued.popleft()
            target = self._queued.popleft().target if self._queued else self._start(weight.host)
            result = self._hand_out(target, weight.host)
            self._fill()
            return result

    def take_part(self, part: torch.Tensor) -> torch.Tensor:
        """Such as one expert of many. Which one comes next depends on the data, so none is guessed."""
        with self._lock:
            self._follow_the_caller()
            return self._hand_out(self._start(part), part)

    def clear(self) -> None:
        with self._lock:
            self._queued.clear()

    def _follow_the_caller(self) -> None:
        """What is queued belongs to the stream that was current then."""
        caller = torch.accelerator.current_stream(self.device.index)
        if self._caller is None or caller.stream_id != self._caller.stream_id:
            self.clear()
            self._caller = caller

    def _room(self) -> int:
        self._in_use = [entry for entry in self._in_use if entry[0]() is not None]
        queued = sum(upload.target.nbytes for upload in self._queued)
        return self.window - queued - sum(nbytes for _, nbytes in self._in_use)

    def _start(self, source: torch.Tensor) -> torch.Tensor:
        while self._queued and self._room() < source.nbytes:
            self._queued.pop()
        if (lacking := source.nbytes - self._room()) > 0:
            message = f"the weights that the model uses at once pass max_weight_bytes by {lacking:,}"
            warnings.warn(message, WeightBudgetWarning, stacklevel=1)
        assert self._caller is not None
        return copies.start_unbudgeted_upload(source, self._caller)

    def _hand_out(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self._in_use.append((weakref.ref(target.untyped_storage()), target.nbytes))
        return copies.wait_transfer(target, source, False)

    def _fill(self) -> None:
        assert self._caller is not None
        room, queued = self._room(), self._queued
        earlier, last = [*self._order.last_two, *(upload.weight for upload in queued)][-2:]
        while last is not None and len(queued) < _MOST_UPLOADS_AHEAD:
            earlier, last = last, self._order.after(earlier, last)
            if last is None or last.host.nbytes > room:
                return
            queued.append(
                _Upload(last, copies.start_unbudgeted_upload(last.host, self._caller), last.version)
            )
            room -= last.host.nbytes
