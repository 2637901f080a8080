"""Uploads offloaded weights on a copy stream, which runs ahead of the kernels as far as the window allows.

The host asks for each upload only when it comes to the op that reads the weight, so no order is guessed.
But the host is ahead of the GPU, and the copy does not wait for the kernels before that op. It waits only
for the reader of the upload whose room it takes, and for the weight's last write.

Native code can write to a weight with no word to us, as an extension's optimizer or the replay of a CUDA
graph does. So between two passes over a model, the copy stream waits for all the caller's work. And where
that may happen, no upload serves a second reader.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import streams
from .residency import Part
from .torch_storages import StorageWeakRef, backward_id, bytes_of, tensor_count
from .weights import Budget, Weight, WeightBudgetWarning, ticks

_NOT_IN_BACKWARD = -1
# A view with gaps that spans this much of its weight travels whole, which serves the next view too.
_NEARLY_ALL = 0.99


class Run(NamedTuple):
    """Bytes that one copy takes from a weight's memory to an upload."""

    target: int
    source: int
    nbytes: int


class Upload:
    """Some bytes of one weight on the GPU, as they were at one version of it."""

    def __init__(self, target: torch.Tensor, weight: Weight) -> None:
        assert weight.host
        self.storage, self.nbytes = target.untyped_storage(), target.nbytes
        self.number, self.version, self.part = weight.number, weight.host.version, weight.part
        # The event after its last reader. None while it is in use.
        self.last_reader: torch.Event | None = None
        self.is_retained = False

    def is_current_for(self, weight: Weight) -> bool:
        return weight.host is not None and (self.number, self.version) == (weight.number, weight.host.version)


class Retained(dict[int, Upload]):
    """A budget's uploads that outlast the window, by weight number, the least recently read first."""

    nbytes = 0

    def add(self, upload: Upload) -> None:
        self[upload.number], upload.is_retained = upload, True
        self.nbytes += upload.nbytes

    def remove(self, upload: Upload) -> None:
        self.pop(upload.number).is_retained = False
        self.nbytes -= upload.nbytes


class UploadWindow:
    """The uploads for one of the caller's streams.

    Their memory belongs to the copy stream. It is given back only once that stream waits for its readers.
    """

    def __init__(self, caller: torch.Stream, stream: torch.Stream) -> None:
        self._caller, self._stream = caller, stream
        self._in_use: list[Upload] = []
        # Oldest first.
        self._released: deque[Upload] = deque()
        self._released_bytes = 0
        self._retained: weakref.WeakKeyDictionary[Budget, Retained] = weakref.WeakKeyDictionary()
        # Gives the latest upload, if that is of a whole weight and is still in the window.
        self._latest: weakref.ref[Upload] | None = None
        # Those that were still in use at a reset, and that their last holder will free.
        self._given_away: list[StorageWeakRef] = []
        self._capture = 0
        self._last_read: tuple[int, int, int, int] = (0, 0, 0, 0)
        # The tick at which the copy stream last waited for the caller. None if it must do so again.
        self._caught_up_at: int | None = None

    def retained(self, budget: Budget) -> Retained:
        if (retained := self._retained.get(budget)) is None:
            retained = self._retained[budget] = Retained()
        return retained

    def has_room(self, nbytes: int, budget: Budget, capture: int) -> bool:
        self.release(capture)
        return nbytes + self._bytes_in_use() <= budget.window

    def reused(self, weight: Weight, capture: int) -> torch.Tensor | None:
        """All the weight's bytes, if an earlier upload still has them."""
        budget, retained = weight.budget, self.retained(weight.budget)
        upload = retained.get(weight.number) or (self._latest and self._latest())
        if not upload or upload.number != weight.number or capture or self._capture:
            return None
        if not (budget.sees_all_writes and weight.is_trusted and upload.is_current_for(weight)):
            if upload.is_retained:
                self._let_go(upload, retained)
            return None
        if upload.is_retained:
            retained[weight.number] = retained.pop(weight.number)
        elif upload.last_reader is not None:
            self._released.remove(upload)
            self._released_bytes -= upload.nbytes
        if upload.last_reader is not None:
            upload.last_reader = None
            self._in_use.append(upload)
        return bytes_of(upload.storage, self._caller.device)

    def upload(self, weight: Weight, start: int, stop: int, capture: int, retains: bool) -> torch.Tensor:
        """Copies these bytes of the weight, or with `retains` all. The caller's stream waits for that."""
        is_whole = retains or stop - start >= _NEARLY_ALL * weight.nbytes
        run = Run(0, 0, weight.nbytes) if is_whole else Run(0, start, stop - start)
        target, arrival = self.start(weight, run.nbytes, [run], capture, start, retains=retains)
        self._latest = weakref.ref(self._in_use[-1]) if is_whole and weight.name else None
        self._caller.wait_event(arrival)
        return target[start:stop] if stop - start < run.nbytes else target

    def start(
        self,
        weight: Weight,
        nbytes: int,
        runs: Sequence[Run],
        capture: int,
        position: int,
        retains: bool = False,
    ) -> tuple[torch.Tensor, torch.Event]:
        """Copies the runs to `nbytes` of new memory. Gives that, and the copies' event.

        `position` orders the reads of one weight.
        """
        assert weight.host
        self.make_room(0 if retains else nbytes, weight.budget, capture)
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
            upload = Upload(target, weight)
            weight.host.upload([(_part_of(target, run), run.source) for run in runs])
        finally:
            streams.make_current(self._caller)
        self._in_use.append(upload)
        self._latest = None
        if retains:
            self.retained(weight.budget).add(upload)
            weight.host.last_retained = weakref.ref(upload)
        weight.last_write = weight.last_write and (self._caller.stream_id, -1)
        return target, self._stream.record_event()

    def release(self, capture: int) -> None:
        """Notes that the uploads which nobody holds any longer have had their last reader queued."""
        if capture != self._capture:
            # An event from within a capture means nothing outside it, and the other way round.
            self.reset()
            self._capture = capture
        if unused := [upload for upload in self._in_use if not tensor_count(upload.storage)]:
            self._in_use = [upload for upload in self._in_use if upload not in unused]
            event = self._caller.record_event()
            for upload in unused:
                upload.last_reader = event
                if not upload.is_retained:
                    self._released.append(upload)
                    self._released_bytes += upload.nbytes

    def reset(self) -> None:
        """Gives all the memory back. The next upload then waits for all the caller's work."""
        self._caught_up_at = self._latest = None
        self._given_away += [
            StorageWeakRef(each.storage) for each in self._in_use if tensor_count(each.storage)
        ]
        self._in_use, self._released, self._released_bytes = [], deque(), 0
        self._retained = weakref.WeakKeyDictionary()

    def retain_at_most(
        self, nbytes: int, budget: Budget, *, but_for: Part | None = None, even_wanted: bool = False
    ) -> bool:
        """Lets go of the least recently read uploads that the plan does not want. Tells if that is enough."""
        retained = self.retained(budget)
        if retained.nbytes > nbytes:
            wanted = budget.residency.wanted
            for upload in sorted(retained.values(), key=lambda each: each.number in wanted):
                if retained.nbytes <= nbytes or (upload.number in wanted and not even_wanted):
                    break
                if but_for is None or upload.part is not but_for:
                    self._let_go(upload, retained)
        return retained.nbytes <= nbytes

    def _let_go(self, upload: Upload, retained: Retained) -> None:
        """Its readers are usually long done, so the copy stream loses nothing in waiting for them."""
        retained.remove(upload)
        self._latest = None
        if upload.last_reader is not None:
            self._stream.wait_event(upload.last_reader)

    def _starts_another_pass(self, weight: Weight, offset: int) -> bool:
        """A pass is one backward, or else ends where the reads go to another part or an earlier weight."""
        if (
            weight.part
            and weight.budget.residency.room
            and weight.is_trusted
            and weight.budget.sees_all_writes
        ):
            return False
        if weight.turn is None:
            weight.turn = next(ticks)
        last, read = self._last_read, (backward_id(), id(weight.part or weight.budget), weight.turn, offset)
        self._last_read = read
        return read[:2] != last[:2] or (read[0] == _NOT_IN_BACKWARD and read <= last)

    def _is_written(self, weight: Weight) -> bool:
        """Whether the copy stream may still be in front of the weight's last write."""
        if weight.last_write is None or self._caught_up_at is None:
            return False
        stream_id, tick = weight.last_write
        return stream_id != self._caller.stream_id or tick > self._caught_up_at

    def _bytes_in_use(self) -> int:
        return sum(upload.nbytes for upload in self._in_use if not upload.is_retained)

    def make_room(self, nbytes: int, budget: Budget, capture: int) -> None:
        """Frees the oldest uploads that have been read, until the window has room for this much more."""
        self.release(capture)
        needed, last_reader = nbytes + self._bytes_in_use(), None
        while self._released and needed + self._released_bytes > budget.window:
            self._released_bytes -= self._released[0].nbytes
            last_reader = self._released.popleft().last_reader
        if last_reader is not None and self._caught_up_at is not None:
            self._stream.wait_event(last_reader)
        room = budget.residency.room
        self.retain_at_most(max(room - needed - self._released_bytes, 0), budget, even_wanted=True)
        if needed > budget.limit:
            message = (
                f"the weights that the model uses at once pass max_weight_bytes by {needed - budget.limit:,}"
            )
            warnings.warn(message, WeightBudgetWarning, stacklevel=1)
        elif needed > budget.window and not room:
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


def _part_of(target: torch.Tensor, run: Run) -> torch.Tensor:
    return target if run.nbytes == target.nbytes else target[run.target : run.target + run.nbytes]
