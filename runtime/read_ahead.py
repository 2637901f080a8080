"""Uploads weights from disk: threads read them into a small pinned ring, from which the link takes them.

The threads go on to the weights that came next the last time. A wrong guess only wastes a read.
They make no CUDA call, since one would spoil another thread's capture of a CUDA graph.
"""

import concurrent.futures
import functools
import itertools
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .disk import Disk
from .host_memory import HostMemory, Piece, whole_pages
from .memory_limits import available_memory

_SLOTS = 16
# An NVMe disk needs several reads in flight, and one core cannot copy at the link's rate.
_THREADS = 8
_MOST_RING_BYTES, _LEAST_RING_BYTES = 2**28, 2**20
# The ring takes at most one part in this many of the limit on pinned memory.
_LIMIT_FOR_EACH_RING = 4
# Of the available memory. A cache too small for a loop over all the weights would never hit.
_SHARE_FOR_THE_PAGE_CACHE = 0.8
# Its multiples, without their whole parts, spread evenly between 0 and 1.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_numbers = itertools.count()


def ring_bytes(pin_limit: int) -> int:
    """0 if the limit has no room for a ring. Uploads are then pageable copies from the file's mapping."""
    nbytes = min(_MOST_RING_BYTES, pin_limit // _LIMIT_FOR_EACH_RING)
    return nbytes - nbytes % (_SLOTS * mmap.PAGESIZE) if nbytes >= _LEAST_RING_BYTES else 0


class DiskMemory(HostMemory):
    """Some pages of a file. The system may keep them in RAM, but can always take that back."""

    def __init__(self, nbytes: int, disk: Disk, ring: "Ring | None") -> None:
        self.file, self.offset, pages = disk.take(whole_pages(nbytes))
        super().__init__(nbytes, pages)
        self.ring: Ring | None = None
        self.number = next(_numbers)
        # Gives the one that was uploaded after it.
        self.successor: Callable[[], DiskMemory | None] = lambda: None
        self.join(ring)

    def join(self, ring: "Ring | None") -> None:
        """Until its uploads show otherwise, it comes after the one that joined before it."""
        if ring and not self.ring:
            self.ring = ring
            ring.note_newest(self)

    def fill(self, source: torch.Tensor) -> None:
        self.file.write(self.offset, memoryview(source.numpy()))  # type: ignore[arg-type]
        self.note_write()

    def upload(self, pieces: Sequence[Piece]) -> None:
        if self.ring:
            self.ring.upload(self, pieces)
        else:
            super().upload(pieces)


class _Chunk(NamedTuple):
    """Whole pages of a weight, as they are at one version of it."""

    number: int
    version: int
    start: int
    stop: int


class _Read(NamedTuple):
    chunk: _Chunk
    slot: int
    done: "concurrent.futures.Future[None]"


class Ring:
    """Pinned slots. Each in turn is read into, is uploaded from, and is free again."""

    def __init__(self, memory: HostMemory, disk: Disk) -> None:
        self._memory, self._disk, self._slot_bytes = memory, disk, memory.nbytes // _SLOTS
        self.nbytes = memory.nbytes
        self._free = list(range(0, memory.nbytes, self._slot_bytes))
        self._reading: deque[_Read] = deque()
        # Each with the event after its upload.
        self._sending: deque[tuple[int, torch.Event]] = deque()
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "fxpasses read-ahead")
        self._newest: Callable[[], DiskMemory | None] = lambda: None
        self._last: Callable[[], DiskMemory | None] = lambda: None
        self._lock = threading.Lock()

    def note_newest(self, memory: DiskMemory) -> None:
        if before := self._newest():
            before.successor = weakref.ref(memory)
        self._newest = weakref.ref(memory)
        vars(self).pop("_cached_share", None)

    @functools.cached_property
    def _cached_share(self) -> float:
        """Of the weights, those that are read through the page cache. The others bypass it."""
        return _SHARE_FOR_THE_PAGE_CACHE * available_memory() / max(self._disk.nbytes, 1)

    def upload(self, memory: DiskMemory, pieces: Sequence[Piece]) -> None:
        """Queues the copies on the current stream. It holds the host until their bytes have been read."""
        parts = [
            (chunk, target, start)
            for target, start in pieces
            for chunk in self._chunks(memory, start, start + target.nbytes)
        ]
        with self._lock:
            wanted = [(memory, chunk) for chunk, _, _ in parts]
            if sum(target.nbytes for target, _ in pieces) == memory.nbytes:
                self._note_upload(memory)
                wanted += itertools.islice(self._guesses(memory), _SLOTS)
            unread = self._keep_reads_for(wanted)
            for chunk, target, start in parts:
                self._start_reads(unread)
                self._reading[0].done.result()
                slot = self._reading[0].slot
                first, last = max(chunk.start, start), min(chunk.stop, start + target.nbytes)
                source = self._memory.bytes[slot + first - chunk.start : slot + last - chunk.start]
                target[first - start : last - start].copy_(source, non_blocking=True)
                sent = torch.accelerator.current_stream(target.device.index).record_event()
                self._sending.append((self._reading.popleft().slot, sent))
            self._start_reads(unread, may_wait=False)

    def _chunks(self, memory: DiskMemory, start: int, stop: int) -> Iterator[_Chunk]:
        end = whole_pages(stop)
        for first in range(start - start % mmap.PAGESIZE, end, self._slot_bytes):
            yield _Chunk(memory.number, memory.version, first, min(first + self._slot_bytes, end))

    def _note_upload(self, memory: DiskMemory) -> None:
        last, self._last = self._last(), weakref.ref(memory)
        if last and last is not memory and next(_followers(last), None) is not memory:
            last.successor = self._last

    def _guesses(self, memory: DiskMemory) -> Iterator[tuple[DiskMemory, _Chunk]]:
        for follower in _followers(memory):
            yield from ((follower, chunk) for chunk in self._chunks(follower, 0, follower.nbytes))

    def _keep_reads_for(self, wanted: list[tuple[DiskMemory, _Chunk]]) -> deque[tuple[DiskMemory, _Chunk]]:
        """Drops the reads that do not lead the wanted chunks. Gives the chunks that then have none."""
        unread, kept, dropped = deque(wanted), deque[_Read](), list[_Read]()
        for read in self._reading:
            has_failed = read.done.done() and read.done.exception() is not None
            if unread and unread[0][1] == read.chunk and not has_failed:
                kept.append(read)
                unread.popleft()
            else:
                dropped.append(read)
        concurrent.futures.wait([read.done for read in dropped if not read.done.cancel()])
        self._reading, self._free = kept, self._free + [read.slot for read in dropped]
        return unread

    def _start_reads(self, unread: deque[tuple[DiskMemory, _Chunk]], *, may_wait: bool = True) -> None:
        if may_wait and not (self._reading or self._free):
            self._sending[0][1].synchronize()
        while self._sending and self._sending[0][1].query():
            self._free.append(self._sending.popleft()[0])
        while unread and self._free:
            (memory, chunk), slot = unread.popleft(), self._free.pop()
            target = self._memory.pages[slot : slot + chunk.stop - chunk.start]
            is_cached = memory.number * _GOLDEN_RATIO % 1 < self._cached_share
            offset = memory.offset + chunk.start
            done = self._threads.submit(memory.file.read, offset, target, is_cached=is_cached)
            self._reading.append(_Read(chunk, slot, done))


def _followers(memory: DiskMemory) -> Iterator[DiskMemory]:
    """Those that are likely to be uploaded next. One that the GPU has a copy of will not be."""
    seen, follower = {memory.number}, memory.successor()
    while follower and follower.number not in seen:
        seen.add(follower.number)
        if not follower.is_retained:
            yield follower
        follower = follower.successor()
