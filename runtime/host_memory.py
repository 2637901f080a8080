"""Host memory that a GPU can address, and the count of all that is pinned."""

import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .driver import Driver


class HostMemory:
    """Whole pages of our own, sized exactly: torch's pinned allocator would round up to a power of two.

    The mapping is a shared one, since `fork` copies private pages that are pinned.
    """

    def __init__(self, nbytes: int) -> None:
        self.page_bytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(mmap.mmap(-1, self.page_bytes), dtype=torch.uint8, count=nbytes)
        self.is_pinned = False
        # None if kernels cannot reach it.
        self.device_address: int | None = None
        # Those that may still have work queued on it, from the tensor that had it before.
        self.earlier_streams: list[torch.Stream] = []


class Pins:
    """All that is pinned for offloaded models, on every device."""

    def __init__(self, driver: Driver) -> None:
        self.nbytes = 0
        self._driver = driver
        self._dropped: list[tuple[torch.Tensor, int, torch.device]] = []
        self._is_paused = False
        self._lock = threading.RLock()

    def pin(self, memory: HostMemory, device: torch.device, limit: int) -> None:
        """Pins and maps the memory, as far as the limit and CUDA allow. It is unpinned when it is dropped."""
        with self._lock:
            self._unpin_dropped()
            if self.nbytes + memory.page_bytes > limit:
                return
            if not self._driver.pin(memory.bytes, memory.page_bytes, device):
                return
            self.nbytes += memory.page_bytes
        memory.is_pinned, memory.device_address = True, self._driver.device_address(memory.bytes, device)
        drop = weakref.finalize(memory, self._drop, memory.bytes, memory.page_bytes, device, os.getpid())
        drop.atexit = False

    def _drop(self, pages: torch.Tensor, nbytes: int, device: torch.device, process: int) -> None:
        # A forked child, such as a DataLoader's worker, may not call CUDA.
        if os.getpid() == process:
            with self._lock:
                self._dropped.append((pages, nbytes, device))
                self._unpin_dropped()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Puts off unpinning, for a block in which torch's CUDA calls do not reach the driver."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            with self._lock:
                self._is_paused = was_paused
                self._unpin_dropped()

    def _unpin_dropped(self) -> None:
        """Unpinning would end the capture of a CUDA graph, so it is then left for the next time."""
        while self._dropped and not (self._is_paused or self._driver.is_capturing()):
            pages, nbytes, device = self._dropped.pop()
            self._driver.unpin(pages, device)
            self.nbytes -= nbytes
