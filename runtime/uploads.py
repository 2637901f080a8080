"""Uploads offloaded weights on a copy stream, which runs ahead of the kernels as far as the window allows.

The host asks for each upload only when it comes to the op that reads the weight, so no order is guessed.
But the host is ahead of the GPU, and the copy does not wait for the kernels before that op. It waits only
for the reader of the upload whose room it takes, and for the weight's last write.

Native code can write to a weight with no word to us, as an extension's optimizer or the replay of a CUDA
graph does. So between two passes over a model, the copy stream waits for all the caller's work.
"""

import warnings
from collections import deque

import torch

from . import streams
from .torch_storages import StorageWeakRef, backward_id, tensor_count
from .weights import Budget, Weight, WeightBudgetWarning, ticks

_NOT_IN_BACKWARD = -1


class UploadWindow:
    """The uploads for one of the caller's streams.

    Their memory belongs to the copy stream. It is given back only once that stream waits for its readers.
    """

    def __init__(self, caller: torch.Stream, stream: torch.Stream) -> None:
        self._caller, self._stream = caller, stream
        self._in_use: list[torch.UntypedStorage] = []
        # Each with the event after its last reader, oldest first.
        self._released: deque[tuple[torch.UntypedStorage, torch.Event]] = deque()
        self._released_bytes = 0
        # Those that were still in use at a reset, and that their last holder will free.
        self._given_away: list[StorageWeakRef] = []
        self._capture = 0
        self._last_read: tuple[int, int, int, int] = (0, 0, 0, 0)
        # The tick at which the copy stream last waited for the caller. None if it must do so again.
        self._caught_up_at: int | None = None

    def has_room(self, nbytes: int, budget: Budget, capture: int) -> bool:
        self.release(capture)
        return nbytes + self._bytes_in_use() <= budget.window

    def upload(self, weight: Weight, source: torch.Tensor, capture: int) -> torch.Tensor:
        """Copies `source`, some bytes of the weight's host side. The caller's stream waits for the copy."""
        target, arrival = self.start(
            weight, source.nbytes, [(0, source)], capture, int(source.storage_offset())
        )
        self._caller.wait_event(arrival)
        return target

    def start(
        self, weight: Weight, nbytes: int, pieces: list[tuple[int, torch.Tensor]], capture: int, position: int
    ) -> tuple[torch.Tensor, torch.Event]:
        """Copies each piece to its offset in `nbytes` of new memory. Gives that, and the copies' event.

        `position` orders the reads of one weight.
        """
        self.make_room(nbytes, weight.budget, capture)
        if self._starts_another_pass(weight, position) or self._is_written(weight):
            self._caught_up_at = None
        self._catch_up()
        if weight.landing is not None and not capture:
            self._stream.wait_event(weight.landing)
        streams.make_current(self._stream)
        try:
            target = torch.empty(nbytes, dtype=torch.uint8, device=self._caller.device)
            # The garbage collector may just have freed the block that this has got.
            self._catch_up()
            for offset, source in pieces:
                part = target if source.nbytes == nbytes else target[offset : offset + source.nbytes]
                part.copy_(source, non_blocking=True)
        finally:
            streams.make_current(self._caller)
        self._in_use.append(target.untyped_storage())
        weight.last_write = weight.last_write and (self._caller.stream_id, -1)
        return target, self._stream.record_event()

    def release(self, capture: int) -> None:
        """Notes that the uploads which nobody holds any longer have had their last reader queued."""
        if capture != self._capture:
            # An event from within a capture means nothing outside it, and the other way round.
            self.reset()
            self._capture = capture
        if unused := [storage for storage in self._in_use if not tensor_count(storage)]:
            self._in_use = [storage for storage in self._in_use if all(storage is not u for u in unused)]
            event = self._caller.record_event()
            self._released.extend((storage, event) for storage in unused)
            self._released_bytes += sum(storage.nbytes() for storage in unused)

    def reset(self) -> None:
        """Gives all the memory back. The next upload then waits for all the caller's work."""
        self._caught_up_at = None
        self._given_away += [StorageWeakRef(storage) for storage in self._in_use if tensor_count(storage)]
        self._in_use, self._released, self._released_bytes = [], deque(), 0

    def _starts_another_pass(self, weight: Weight, offset: int) -> bool:
        """A pass is one backward, or else ends where the reads go back to an earlier weight."""
        if weight.turn is None:
            weight.turn = next(ticks)
        last, read = self._last_read, (backward_id(), id(weight.budget), weight.turn, offset)
        self._last_read = read
        return read[:2] != last[:2] or (read[0] == _NOT_IN_BACKWARD and read <= last)

    def _is_written(self, weight: Weight) -> bool:
        """Whether the copy stream may still be in front of the weight's last write."""
        if weight.last_write is None or self._caught_up_at is None:
            return False
        stream_id, tick = weight.last_write
        return stream_id != self._caller.stream_id or tick > self._caught_up_at

    def _bytes_in_use(self) -> int:
        return sum(storage.nbytes() for storage in self._in_use)

    def make_room(self, nbytes: int, budget: Budget, capture: int) -> None:
        """Frees the oldest uploads that have been read, until the window has room for this much more."""
        self.release(capture)
        needed, last_reader = nbytes + self._bytes_in_use(), None
        while self._released and needed + self._released_bytes > budget.window:
            storage, last_reader = self._released.popleft()
            self._released_bytes -= storage.nbytes()
        if last_reader is not None and self._caught_up_at is not None:
            self._stream.wait_event(last_reader)
        if needed > budget.limit:
            message = (
                f"the weights that the model uses at once pass max_weight_bytes by {needed - budget.limit:,}"
            )
            warnings.warn(message, WeightBudgetWarning, stacklevel=1)
        elif needed > budget.window:
            budget.least_window = max(budget.least_window, needed)
            if not capture:
                budget.widen_window(needed)

    def _catch_up(self) -> None:
        if self._given_away:
            held = [storage for storage in self._given_away if not storage.expired()]
            if len(held) < len(self._given_away):
                self._given_away, self._caught_up_at = held, None
        if self._caught_up_at is None:
            self._stream.wait_event(self._caller.record_event())
            self._caught_up_at = next(ticks)
