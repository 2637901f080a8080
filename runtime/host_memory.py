"""The memory in which the host keeps an offloaded weight, and the count of all that is pinned."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .driver import Driver

# Bytes on the GPU, and the offset in a weight's memory of those that they are to get.
Piece = tuple[torch.Tensor, int]


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


class HostMemory:
    """Whole pages of our own, sized exactly: torch's pinned allocator would round up to a power of two.

    The mapping is a shared one, since `fork` copies private pages that are pinned.
    """

    def __init__(self, nbytes: int, pages: Any = None) -> None:
        self.nbytes, self.page_bytes = nbytes, whole_pages(nbytes)
        pages = mmap.mmap(-1, self.page_bytes) if pages is None else pages
        self.pages = memoryview(pages)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(pages, dtype=torch.uint8, count=nbytes)
        self.is_pinned = False
        # That of the weight's CUDA storage. If kernels cannot reach it, this is only a name.
        self.address = self.bytes.data_ptr()
        # If the weight is compressed, the CUDA tensor that holds its bytes so.
        self.payload: torch.Tensor | None = None
        self.is_in_graphs = False
        # What must live as long as it does.
        self.needs: Any = None
        # None if kernels cannot reach it.
        self.device_address: int | None = None
        # Those that may still have work queued on it, from the tensor that had it before.
        self.earlier_streams: list[torch.Stream] = []
        # It rises with each write, so that no earlier copy is taken for the values.
        self.version = 0
        # Gives the last upload of it that was retained, while that lives.
        self.last_retained: Callable[[], Any] = lambda: None

    @property
    def is_retained(self) -> bool:
        return (upload := self.last_retained()) is not None and upload.is_retained

    def note_write(self) -> None:
        self.version += 1

    def fill(self, source: torch.Tensor) -> None:
        """Gives new memory the bytes of a CPU tensor."""
        self.bytes.copy_(source)

    def copy_to(self, other: "HostMemory") -> None:
        other.fill(self.bytes)

    def on_the_cpu(self, start: int, stop: int) -> torch.Tensor:
        """These bytes, which may be the memory itself."""
        return self.bytes[start:stop]

    def upload(self, pieces: Sequence[Piece]) -> None:
        """Queues the copies on the current stream."""
        for target, start in pieces:
            is_whole = target.nbytes == self.nbytes
            source = self.bytes if is_whole else self.bytes[start : start + target.nbytes]
            target.copy_(source, non_blocking=True)

    def uploaded(self, device: torch.device, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """A copy of these bytes, made on the current stream."""
        nbytes = (self.nbytes if stop is None else stop) - start
        self.upload([(target := torch.empty(nbytes, dtype=torch.uint8, device=device), start)])
        return target


class Pins:
    """All that is pinned for offloaded models, on every device."""

    def __init__(self, driver: Driver) -> None:
        self.nbytes = 0
        self._driver = driver
        self._dropped: list[tuple[torch.Tensor, int, torch.device]] = []
        self._is_paused = False
        self._lock = threading.RLock()

    def new_memory(
        self, nbytes: int, device: torch.device, limit: int, pages: Any = None
    ) -> HostMemory | None:
        """Pinned memory, mapped if CUDA allows, until it is dropped. None if the limit or CUDA refuses."""
        with self._lock:
            self._unpin_dropped()
            if self.nbytes + whole_pages(nbytes) > limit:
                return None
            memory = HostMemory(nbytes, pages)
            if not self._driver.pin(memory.bytes, memory.page_bytes, device):
                return None
            self.nbytes += memory.page_bytes
        memory.is_pinned, memory.device_address = True, self._driver.device_address(memory.bytes, device)
        memory.address = memory.device_address or memory.address
        drop = weakref.finalize(memory, self._drop, memory.bytes, memory.page_bytes, device, os.getpid())
        drop.atexit = False
        return memory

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
