"""Uploads weights from disk: threads read them into a small pinned ring, from which the link takes them.

The threads go on to the weights that the trace expects next. A wrong guess only wastes a read.
They make no CUDA call, since one would spoil another thread's capture of a CUDA graph.
"""

import concurrent.futures
import itertools
import mmap
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .disk import Disk, DiskFile
from .memory_limits import available_memory
from .store import Piece, whole_pages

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


def ring_bytes(pin_limit: int) -> int:
    """0 if the limit has no room for a ring. Uploads are then pageable copies from the file's mapping."""
    nbytes = min(_MOST_RING_BYTES, pin_limit // _LIMIT_FOR_EACH_RING)
    return nbytes - nbytes % (_SLOTS * mmap.PAGESIZE) if nbytes >= _LEAST_RING_BYTES else 0


class Source(NamedTuple):
    """The pages of a file that hold one store, at one version of it."""

    file: DiskFile
    offset: int
    nbytes: int
    number: int
    version: int = 0


class _Chunk(NamedTuple):
    """Whole pages of a source."""

    source: Source
    start: int
    stop: int


class _Read(NamedTuple):
    chunk: _Chunk
    slot: int
    done: "concurrent.futures.Future[None]"


class Ring:
    """Pinned slots. Each in turn is read into, is uploaded from, and is free again."""

    def __init__(self, pinned: torch.Tensor, disk: Disk) -> None:
        self._bytes, self._pages = pinned, memoryview(pinned.numpy())  # type: ignore[arg-type]
        self.nbytes, self._slot_bytes, self._disk = pinned.nbytes, pinned.nbytes // _SLOTS, disk
        self._free = list(range(0, self.nbytes, self._slot_bytes))
        self._reading: deque[_Read] = deque()
        # Each with the event after its upload.
        self._sending: deque[tuple[int, torch.Event]] = deque()
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "fxpasses read-ahead")
        # The share of the files that is read through the page cache, and their count when that was set.
        self._cached_share, self._stores_seen = 0.0, -1
        self._lock = threading.Lock()

    def upload(self, source: Source, pieces: Sequence[Piece], upcoming: Iterable[Source]) -> None:
        """Queues the copies on the current stream. It holds the host until their bytes have been read."""
        parts = [
            (chunk, target, start)
            for target, start in pieces
            for chunk in self._chunks(source, start, start + target.nbytes)
        ]
        with self._lock:
            wanted = [chunk for chunk, _, _ in parts]
            if sum(target.nbytes for target, _ in pieces) > source.nbytes - mmap.PAGESIZE:
                guesses = (chunk for each in upcoming for chunk in self._chunks(each, 0, each.nbytes))
                wanted += itertools.islice(guesses, _SLOTS)
            unread = self._keep_reads_for(wanted)
            for chunk, target, start in parts:
                self._start_reads(unread)
                self._reading[0].done.result()
                slot = self._reading[0].slot
                first, last = max(chunk.start, start), min(chunk.stop, start + target.nbytes)
                read = self._bytes[slot + first - chunk.start : slot + last - chunk.start]
                target[first - start : last - start].copy_(read, non_blocking=True)
                sent = torch.accelerator.current_stream(target.device.index).record_event()
                self._sending.append((self._reading.popleft().slot, sent))
            self._start_reads(unread, may_wait=False)

    def _chunks(self, source: Source, start: int, stop: int) -> Iterator[_Chunk]:
        end = whole_pages(stop)
        for first in range(start - start % mmap.PAGESIZE, end, self._slot_bytes):
            yield _Chunk(source, first, min(first + self._slot_bytes, end))

    def _keep_reads_for(self, wanted: list[_Chunk]) -> deque[_Chunk]:
        """Drops the reads that do not lead the wanted chunks. Returns the chunks that then have none."""
        unread, kept, dropped = deque(wanted), deque[_Read](), list[_Read]()
        for read in self._reading:
            has_failed = read.done.done() and read.done.exception() is not None
            if unread and unread[0] == read.chunk and not has_failed:
                kept.append(read)
                unread.popleft()
            else:
                dropped.append(read)
        concurrent.futures.wait([read.done for read in dropped if not read.done.cancel()])
        self._reading, self._free = kept, self._free + [read.slot for read in dropped]
        return unread

    def _start_reads(self, unread: deque[_Chunk], *, may_wait: bool = True) -> None:
        if may_wait and not (self._reading or self._free):
            self._sending[0][1].synchronize()
        while self._sending and self._sending[0][1].query():
            self._free.append(self._sending.popleft()[0])
        while unread and self._free:
            (source, start, stop), slot = (chunk := unread.popleft()), self._free.pop()
            target, is_cached = self._pages[slot : slot + stop - start], self._is_cached(source)
            done = self._threads.submit(source.file.read, source.offset + start, target, is_cached=is_cached)
            self._reading.append(_Read(chunk, slot, done))

    def _is_cached(self, source: Source) -> bool:
        """Whether the source is among those that the page cache has room for. The others bypass it."""
        if self._stores_seen != (count := self._disk.piece_count):
            room = _SHARE_FOR_THE_PAGE_CACHE * available_memory()
            self._cached_share, self._stores_seen = room / max(self._disk.nbytes, 1), count
        return source.number * _GOLDEN_RATIO % 1 < self._cached_share
