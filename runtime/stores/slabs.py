"""Hands out pinned host memory from a few large slabs.

Linux allows a process about 65,000 mappings, and gives huge pages only to large ones. torch's own pinned
allocator would round each request up to a power of two.
"""

import bisect
import functools
import itertools
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy
import torch

from fxpasses.runtime.deferred import DeferredWork
from fxpasses.runtime.driver import Driver

from . import linux
from .pages import address_of, new_pages
from .store import Streams, whole_pages

# A slab is only unpinned whole, so larger ones would keep more of what has been freed.
_MOST_SLAB_BYTES = 2**28
# A slab that nobody has planned for adds one part in this many to what is pinned.
_PINNED_FOR_EACH_GROWTH = 8
# A smaller slab is pinned in about the time that a thread takes to start.
_LEAST_PINNED_AHEAD = 2**25


class Slab:
    """One mapping, registered with CUDA as a whole."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device
        self.mapping = new_pages(nbytes)
        self.address = address_of(self.mapping)
        self.device_address: int | None = None
        # The free ranges in order, each a start and a stop.
        self._holes = [(0, nbytes)]
        self.free_bytes, self.extent_count = nbytes, 0
        self.is_in_graphs = False

    def take(self, nbytes: int) -> int | None:
        """Returns the offset of the first free range that is large enough."""
        for at, (start, stop) in enumerate(self._holes if nbytes <= self.free_bytes else ()):
            if nbytes <= stop - start:
                self._holes[at : at + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
                self.free_bytes, self.extent_count = self.free_bytes - nbytes, self.extent_count + 1
                return start
        return None

    def give_back(self, extent: "Extent") -> None:
        """A range that a CUDA graph has seen is never used again: a replay might take it for the old one."""
        self.extent_count -= 1
        if extent.is_in_graphs:
            self.is_in_graphs = True
            return
        start, stop = extent.offset, extent.offset + extent.nbytes
        first = last = bisect.bisect(self._holes, (start, stop))
        if first and self._holes[first - 1][1] == start:
            start = self._holes[first := first - 1][0]
        if last < len(self._holes) and self._holes[last][0] == stop:
            stop, last = self._holes[last][1], last + 1
        self._holes[first:last] = [(start, stop)]
        self.free_bytes += extent.nbytes


class Extent:
    """Whole pages of a slab."""

    def __init__(self, slab: Slab, offset: int, nbytes: int) -> None:
        self.slab, self.offset, self.nbytes = slab, offset, nbytes
        self.device_address = slab.device_address and slab.device_address + offset
        # Those that may still use it once it is freed.
        self.streams: Streams = None
        self.is_in_graphs = False


class Slabs:
    """All that is pinned for offloaded models, on every device."""

    def __init__(
        self, driver: Driver, may_call_cuda: Callable[[], bool], keeps_spare: Callable[[], bool]
    ) -> None:
        self._driver, self._keeps_spare = driver, keeps_spare
        self.deferred = DeferredWork(may_call_cuda)
        self.nbytes = 0
        # Their kernels have proved wrong on host memory.
        self.unmapped_devices: set[torch.device] = set()
        self._slabs: list[Slab] = []
        self._expected: deque[int] = deque()
        # While models are being loaded, a thread pins the next slab beside the filling of this one.
        self._load_count = 0
        self._next: Future[Slab | None] | None = None
        # For each device, the streams that may still use its free ranges.
        self._earlier_streams: dict[torch.device, Streams] = defaultdict(dict)
        # The mappings that CUDA graphs have seen. They hold no memory, but keep their addresses taken.
        self._retired: list[mmap.mmap] = []

    @property
    def used_bytes(self) -> int:
        self.deferred.run()
        return sum(slab.nbytes - slab.free_bytes for slab in self._slabs)

    @contextmanager
    def expecting(self, sizes: Iterable[int]) -> Iterator[None]:
        """Sizes new slabs to fit these requests exactly, if the block makes them in this order."""
        before, self._expected = self._expected, deque(map(whole_pages, sizes))
        try:
            with self.pinning_ahead() if self._expected else nullcontext():
                yield
        finally:
            self._expected = before

    @contextmanager
    def pinning_ahead(self) -> Iterator[None]:
        """For a block that is likely to fill one slab after another."""
        self._load_count += 1
        try:
            yield
        finally:
            with self.deferred.lock:
                self._load_count -= 1
                if self._add_the_next():
                    self.release_empty()

    def take(self, nbytes: int, device: torch.device, limit: int) -> tuple[Extent, torch.Tensor] | None:
        """Returns an extent and its bytes, which free it when dropped. None if the limit or CUDA refuses.

        Whoever fills it first waits for `earlier_streams`.
        """
        self.deferred.run()
        with self.deferred.lock:
            extent = self._in_a_hole(size := whole_pages(nbytes), device) or self._in_a_new_slab(
                size, device, limit
            )
            if self._expected:
                self._expected.popleft()
        if extent is None:
            return None
        pages = numpy.frombuffer(extent.slab.mapping, numpy.uint8, nbytes, extent.offset)
        weakref.finalize(pages, self.deferred.add, functools.partial(self._free, extent)).atexit = False
        with torch.inference_mode(False):
            self._driver.note_pinned(tensor := torch.from_numpy(pages))
        return extent, tensor

    def earlier_streams(self, device: torch.device, *, holds_the_host: bool) -> list[torch.Stream]:
        """Returns the streams that may still use what was just taken, unless the host has waited for them."""
        with self.deferred.lock:
            if (streams := self._earlier_streams[device]) is not None and not (streams and holds_the_host):
                return list(streams.values())
            torch.accelerator.synchronize(device.index)
            self._earlier_streams[device] = {}
            return []

    def release_empty(self, *, even_spare: bool = False) -> None:
        self.deferred.add(functools.partial(self._release_empty, even_spare))

    def _in_a_hole(self, nbytes: int, device: torch.device) -> Extent | None:
        for slab in self._slabs:
            if slab.device == device and (offset := slab.take(nbytes)) is not None:
                return Extent(slab, offset, nbytes)
        return None

    def _in_a_new_slab(self, nbytes: int, device: torch.device, limit: int) -> Extent | None:
        extent = self._in_a_hole(nbytes, device) if self._add_the_next() else None
        if extent is None and self.nbytes + nbytes > limit:
            self._release_empty(even_spare=True)
        size = self._slab_bytes(nbytes, limit - self.nbytes, self._expected)
        while extent is None and size >= nbytes:
            if self._add(self._pinned(size, device)):
                extent = self._in_a_hole(nbytes, device)
            # Some machines stop far below our limit, and may still have room for less.
            size = max(whole_pages(size // 2), nbytes) if size > nbytes else 0
        if extent and self._load_count:
            self._start_the_next(extent, limit - self.nbytes)
        return extent

    def _pinned(self, nbytes: int, device: torch.device) -> Slab | None:
        if not self._driver.pin((slab := Slab(nbytes, device)).address, nbytes, device):
            return None
        if device not in self.unmapped_devices:
            slab.device_address = self._driver.device_address(slab.address, device)
        return slab

    def _add(self, slab: Slab | None) -> bool:
        if slab:
            self._slabs.append(slab)
            self.nbytes += slab.nbytes
        return slab is not None

    def _add_the_next(self) -> bool:
        future, self._next = self._next, None
        return self._add(future.result() if future else None)

    def _start_the_next(self, latest: Extent, room: int) -> None:
        totals = itertools.accumulate(self._expected)
        later = [
            size for size, total in zip(self._expected, totals, strict=True) if total > latest.slab.nbytes
        ]
        first = later[0] if later else latest.nbytes
        size = self._slab_bytes(first, room, later) if later or not self._expected else 0

        def pin() -> Slab | None:
            with self._driver.exempt_from_captures():
                return self._pinned(size, latest.slab.device)

        if size >= max(first, _LEAST_PINNED_AHEAD) and self._driver.is_real:
            self._next = (thread := ThreadPoolExecutor(1, "fxpasses pinning")).submit(pin)
            thread.shutdown(wait=False)

    def _slab_bytes(self, nbytes: int, room: int, expected: Sequence[int]) -> int:
        total = 0
        for size in expected:
            if total + size > min(_MOST_SLAB_BYTES, room):
                break
            total += size
        if not expected:
            # More of the same size usually follow, and would leave any remainder unused.
            growth = min(self.nbytes // _PINNED_FOR_EACH_GROWTH, _MOST_SLAB_BYTES)
            total = growth - growth % max(nbytes, mmap.PAGESIZE)
        return min(max(total, nbytes), room - room % mmap.PAGESIZE)

    def _free(self, extent: Extent) -> None:
        (slab := extent.slab).give_back(extent)
        if not slab.extent_count:
            self._release_empty(even_spare=False)
        if slab in self._slabs:
            earlier = self._earlier_streams[slab.device]
            is_known = earlier is not None and extent.streams is not None
            self._earlier_streams[slab.device] = earlier | extent.streams if is_known else None  # type: ignore[operator]

    def _release_empty(self, even_spare: bool) -> None:
        """Training frees its gradients in each step, and should not have to pin them again."""
        keeps_spare = not even_spare and self._keeps_spare()
        for slab in [each for each in self._slabs if not each.extent_count]:
            if slab.is_in_graphs or not keeps_spare:
                self._slabs.remove(slab)
                self.nbytes -= slab.nbytes
                self._driver.unpin(slab.address, slab.device)
                if slab.is_in_graphs:
                    linux.advise(slab.mapping, "DONTNEED")
                    self._retired.append(slab.mapping)
