"""Owns the runtime's state: a pool for each device, and the one limit on pinned memory that they share."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .disk import Disk
from .downloads import Downloads
from .driver import Driver
from .host_memory import HostMemory, Pins, whole_pages
from .lanes import LANE_COUNT, Lanes
from .memory_limits import default_pin_limit
from .read_ahead import DiskMemory, Ring, ring_bytes
from .uploads import UploadWindow
from .weights import Budget, Weight


class Pool:
    """The budgets, the copy streams and the copies in flight of one device."""

    def __init__(self, runtime: "Runtime", device: torch.device) -> None:
        self.runtime, self.device = runtime, device
        self.budgets: weakref.WeakSet[Budget] = weakref.WeakSet()
        # Gives the one that the models with no budget of their own share.
        self.default_budget: Callable[[], Budget | None] = lambda: None
        self.lock = threading.RLock()
        self._streams: dict[str, torch.Stream] = {}
        # By the id of the caller's stream.
        self._windows: dict[int, UploadWindow] = {}
        self._downloads: dict[int, Downloads] = {}
        self._lanes: dict[int, Lanes] = {}
        # The only one that holds any memory.
        self.last_window: UploadWindow | None = None
        # The replay of a CUDA graph uses weights with no word to us.
        self.has_captured = False

    def own_stream(self, purpose: str) -> torch.Stream:
        if purpose not in self._streams:
            self._streams.setdefault(purpose, self.runtime.driver.new_stream(self.device))
        return self._streams[purpose]

    def copy_stream(self, caller: torch.Stream, direction: str) -> torch.Stream:
        """Each of the caller's streams has its own, so threads and captures do not wait for each other."""
        return self.own_stream(f"{direction} for {caller.stream_id}")

    def window(self, caller: torch.Stream) -> UploadWindow:
        """The uploads for this stream. Another stream's give their memory back, so one window is held."""
        if (window := self._windows.get(caller.stream_id)) is None:
            window = self._windows[caller.stream_id] = UploadWindow(
                caller, self.copy_stream(caller, "weights")
            )
        if window is not self.last_window:
            self.reset_uploads()
            self.last_window = window
        return window

    def reset_uploads(self) -> None:
        with self.lock:
            if self.last_window:
                self.last_window.reset()

    def downloads(self, caller: torch.Stream) -> Downloads:
        if caller.stream_id not in self._downloads:
            self._downloads[caller.stream_id] = Downloads(caller, self.copy_stream(caller, "download"))
        return self._downloads[caller.stream_id]

    def finish_downloads(self) -> None:
        with self.lock:
            for downloads in self._downloads.values():
                downloads.finish(torch.accelerator.current_stream(self.device.index))

    def lanes(self, caller: torch.Stream) -> Lanes:
        if caller.stream_id not in self._lanes:
            own = [self.copy_stream(caller, f"lane {index}") for index in range(LANE_COUNT)]
            self._lanes[caller.stream_id] = Lanes(caller, own)
        return self._lanes[caller.stream_id]

    def finish_updates(self) -> None:
        """Holds the host until the lanes are done, before a tensor loses the fence that follows them."""
        with self.lock:
            self.finish_downloads()
            for lanes in self._lanes.values():
                if lanes.end is not None:
                    lanes.end.synchronize()
                    lanes.end = None

    def add(self, budget: Budget) -> None:
        if budget not in self.budgets:
            self.budgets.add(budget)
            weakref.finalize(budget, self.reset_uploads).atexit = False

    def on_the_host(
        self, nbytes: int, budget: Budget, *, may_reuse: bool = False, may_pin: bool = True
    ) -> tuple[torch.UntypedStorage, Weight]:
        """Makes an empty CUDA storage whose memory is the host's.

        With `may_reuse`, whoever fills it must first wait for its `earlier_streams`.
        """
        self.add(budget)
        if may_reuse and budget.spare[nbytes]:
            return self.storage_over(budget.spare[nbytes].pop(), budget)
        return self.storage_over(self.runtime.new_memory(nbytes, self.device, may_pin=may_pin), budget)

    def storage_over(self, memory: HostMemory, budget: Budget) -> tuple[torch.UntypedStorage, Weight]:
        storage = self.runtime.driver.storage_at(memory.address, memory.nbytes, self.device)
        return storage, Weight(storage, budget, memory)


class Runtime:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.pins, self.disk = driver, Pins(driver), Disk()
        # The memory on disk holds it, so that it is unpinned with the last of that.
        self._ring: Callable[[], Ring | None] = lambda: None
        self.pools: dict[torch.device, Pool] = {}
        self._default_pin_limit: int | None = None
        # Of weights whose cache or payload a CUDA graph uses. Inductor replays it for any at that address.
        self.addresses_in_graphs: set[int] = set()

    def measure_host(self, about_to_be_freed: int = 0) -> int:
        """Sets the default limit on pinned memory from what the machine has available now, and gives it."""
        self._default_pin_limit = default_pin_limit(self.pins.nbytes, about_to_be_freed)
        return self._default_pin_limit

    @property
    def pin_limit(self) -> int:
        """The least that a living model was given, or else the default."""
        given = [each.pin_limit for each in self._budgets() if each.pin_limit is not None and each.keepers]
        return min(given) if given else self._default_pin_limit or self.measure_host()

    def new_memory(self, nbytes: int, device: torch.device, *, may_pin: bool = True) -> HostMemory:
        """It is pinned if the limit and CUDA allow, and else on disk."""
        passed_over: list[HostMemory] = []
        while may_pin and (memory := self._pinned(nbytes, device)):
            if memory.address not in self.addresses_in_graphs:
                return memory
            passed_over.append(memory)
        return DiskMemory(nbytes, self.disk, self.ring(device))

    def new_memory_in(self, pages: memoryview, nbytes: int, device: torch.device) -> HostMemory:
        """Pins these unused pages, or else takes others on disk."""
        return self._pinned(nbytes, device, pages) or self.new_memory(nbytes, device, may_pin=False)

    def ring(self, device: torch.device) -> Ring | None:
        """That through which memory on disk is uploaded. None if it cannot be pinned."""
        ring, nbytes = self._ring(), ring_bytes(self.pin_limit)
        if ring is None and nbytes and (memory := self._pinned(nbytes, device)):
            self._ring = weakref.ref(ring := Ring(memory, self.disk))
        return ring

    @property
    def pinned_ring_bytes(self) -> int:
        return ring.nbytes if (ring := self._ring()) else 0

    def _pinned(
        self, nbytes: int, device: torch.device, pages: memoryview | None = None
    ) -> HostMemory | None:
        limit = self.pin_limit
        if self.pins.nbytes + whole_pages(nbytes) > limit:
            for budget in self._budgets():
                for memories in budget.spare.values():
                    memories[:] = [memory for memory in memories if not memory.is_pinned]
        return self.pins.new_memory(nbytes, device, limit, pages)

    def _budgets(self) -> list[Budget]:
        return [budget for pool in list(self.pools.values()) for budget in pool.budgets]


_runtime = Runtime(Driver())


def pool_of(device: torch.device) -> Pool:
    """The device must have an index."""
    return _runtime.pools.get(device) or _runtime.pools.setdefault(device, Pool(_runtime, device))


def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    return pool_of(device).own_stream(purpose)


def copy_stream(caller: torch.Stream, direction: str) -> torch.Stream:
    return pool_of(caller.device).copy_stream(caller, direction)


@contextmanager
def running_on(driver: Driver) -> Iterator[None]:
    """Gives the block a runtime of its own, since one driver's streams and memory mean nothing to another."""
    global _runtime
    outer, _runtime = _runtime, Runtime(driver)
    try:
        with outer.pins.paused():
            yield
    finally:
        _runtime = outer
