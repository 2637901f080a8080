"""Makes the stores that are not the GPU's: pinned ones up to the limit, and past it those in files."""

import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fxpasses.runtime.budget import Budget, Role
from fxpasses.runtime.driver import Driver

from .disk import Disk
from .file import FileStore
from .memory_limits import default_pin_limit
from .pinned import PinnedStore
from .ring import Ring, ring_bytes
from .slabs import Slabs
from .store import HostStore, whole_pages

# A ring that may turn out not to be needed is sized for one part in this many of what is being pinned.
_PINNED_FOR_A_STANDBY = 4


class Host:
    def __init__(
        self, driver: Driver, budgets: Callable[[], list[Budget]], may_call_cuda: Callable[[], bool]
    ) -> None:
        self._driver, self._budgets = driver, budgets
        self.slabs, self.disk = Slabs(driver, may_call_cuda, self._is_any_training), Disk()
        # The stores in files hold it, so that it is unpinned with the last of them.
        self._ring: Callable[[], Ring | None] = lambda: None
        self._default_pin_limit: int | None = None

    def _is_any_training(self) -> bool:
        return any(budget.trace.is_training and budget.counts[Role.WEIGHT] for budget in self._budgets())

    def measure(self, about_to_be_freed: int = 0) -> int:
        """Sets the default limit on pinned memory from what the machine has available now, and returns it."""
        self._default_pin_limit = default_pin_limit(self.slabs.nbytes, about_to_be_freed)
        return self._default_pin_limit

    @property
    def pin_limit(self) -> int:
        """The least that a budget in force was given, or else the default."""
        given = [
            each.pin_limit for each in self._budgets() if each.pin_limit is not None and each.is_in_force
        ]
        return min(given) if given else self._default_pin_limit or self.measure()

    @property
    def ring_bytes(self) -> int:
        """What is pinned for the disk's ring."""
        return ring.nbytes if (ring := self._ring()) else 0

    def is_full_for(self, nbytes: int) -> bool:
        """Whether so much more would pass the limit on pinned memory."""
        return self.slabs.used_bytes + whole_pages(nbytes) > self.pin_limit

    def new_pinned(self, nbytes: int, device: torch.device, limit: int | None = None) -> PinnedStore | None:
        """None if the limit or CUDA refuses. Whoever fills it first waits for `slabs.earlier_streams`."""
        taken = self.slabs.take(nbytes, device, self.pin_limit if limit is None else limit)
        return taken and PinnedStore(*taken, self._driver)

    def new_file(self, nbytes: int, device: torch.device, *, has_ring: bool = True) -> FileStore:
        return FileStore(nbytes, device, self._driver, self.disk, self.ring(device) if has_ring else None)

    def new_reflink(self, values: torch.Tensor, device: torch.device) -> FileStore | None:
        """Returns a store with these bytes of a mapped file, which costs no write. None if that cannot be."""
        if (original := self.disk.original_of(values.numpy())) is None:
            return None
        skew = original[1] % mmap.PAGESIZE
        store = FileStore(values.nbytes, device, self._driver, self.disk, self.ring(device), skew)
        store.share(values, original)
        return store

    def new_store(self, nbytes: int, device: torch.device, *, may_pin: bool = True) -> HostStore:
        """Returns a store that is pinned if it may be, else in a file. Nothing is queued on its memory."""
        if may_pin and (store := self.new_pinned(nbytes, device)):
            self.slabs.earlier_streams(device, holds_the_host=True)
            return store
        return self.new_file(nbytes, device)

    def new_store_for(self, writer: torch.Stream, nbytes: int) -> HostStore:
        """As `new_store`, for one that the stream is to fill. The stream waits, and the host need not."""
        if (store := self.new_pinned(nbytes, writer.device)) is None:
            return self.new_file(nbytes, writer.device)
        for stream in self.slabs.earlier_streams(writer.device, holds_the_host=False):
            writer.wait_stream(stream)
        return store

    def ring(self, device: torch.device, nbytes: int | None = None) -> Ring | None:
        """Returns the ring through which files are uploaded. None if it cannot be pinned."""
        ring, nbytes = self._ring(), ring_bytes(self.pin_limit) if nbytes is None else nbytes
        if ring is None and nbytes:
            with self.slabs.expecting([nbytes]):
                store = self.new_pinned(nbytes, device)
            if store:
                self.slabs.earlier_streams(device, holds_the_host=True)
                self._ring = weakref.ref(ring := Ring(store.bytes, self.disk))
        return ring

    @contextmanager
    def prepared_for(
        self, pinned: Sequence[int], in_files: Sequence[int], device: torch.device
    ) -> Iterator[None]:
        """Takes the disk's room and the ring before the block makes stores of these sizes.

        The ring comes first even with nothing bound for a file, since CUDA may stop pinning part of the way.
        """
        total = sum(map(whole_pages, pinned))
        left = self.pin_limit - self.slabs.used_bytes - total
        standby = ring_bytes(min(total // _PINNED_FOR_A_STANDBY, left))
        ring = self.ring(device, None if in_files else standby)
        with self.disk.reserved(sum(map(whole_pages, in_files))), self.slabs.expecting(pinned):
            yield
        del ring
