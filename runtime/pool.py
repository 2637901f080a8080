"""Owns the runtime's state: a pool for each device, and the one limit on pinned memory that they share."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .downloads import Downloads
from .driver import Driver
from .host_memory import HostMemory, Pins
from .lanes import LANE_COUNT, Lanes
from .memory_limits import default_pin_limit
from .uploads import UploadWindow
from .weights import Budget, Weight


class Pool:
    """The budgets, the copy streams and the copies in flight of one device."""

    def __init__(self, runtime: "Runtime", device: torch.device) -> None:
        self.runtime, self.device = runtime, device
        self.budgets: weakref.WeakSet[Budget] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._streams: dict[str, torch.Stream] = {}
        # By the id of the caller's stream.
        self._windows: dict[int, UploadWindow] = {}
        self._downloads: dict[int, Downloads] = {}
        self._lanes: dict[int, Lanes] = {}
        self._last_window: UploadWindow | None = None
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
        if window is not self._last_window:
            self.reset_uploads()
            self._last_window = window
        return window

    def reset_uploads(self) -> None:
        with self.lock:
            if self._last_window:
                self._last_window.reset()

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

    def on_the_host(
        self, nbytes: int, budget: Budget, *, may_reuse: bool = False
    ) -> tuple[torch.UntypedStorage, Weight]:
        """Makes an empty CUDA storage whose memory is the host's.

        With `may_reuse`, whoever fills it must first wait for its `earlier_streams`.
        """
        if budget not in self.budgets:
            self.budgets.add(budget)
            weakref.finalize(budget, self.reset_uploads).atexit = False
        if may_reuse and budget.spare[nbytes]:
            memory = budget.spare[nbytes].pop()
        else:
            memory = self.runtime.new_memory(nbytes, self.device)
        # Without a mapping this is only a name for the memory: kernels get copies.
        address = memory.device_address or memory.bytes.data_ptr()
        storage = self.runtime.driver.storage_at(address, nbytes, self.device)
        return storage, Weight(storage, budget, memory)


class Runtime:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.pins = driver, Pins(driver)
        self.pools: dict[torch.device, Pool] = {}
        self._default_pin_limit: int | None = None
        # Of the weights whose cache a CUDA graph uses. Inductor replays it for any weight at that address.
        self.addresses_in_graphs: set[int | None] = set()

    def measure_host(self, about_to_be_freed: int = 0) -> int:
        """Sets the default limit on pinned memory from what the machine has available now, and gives it."""
        self._default_pin_limit = default_pin_limit(self.pins.nbytes, about_to_be_freed)
        return self._default_pin_limit

    @property
    def pin_limit(self) -> int:
        """The least that a living model was given, or else the default."""
        given = [each.pin_limit for each in self._budgets() if each.pin_limit is not None and each.keeper()]
        return min(given) if given else self._default_pin_limit or self.measure_host()

    def new_memory(self, nbytes: int, device: torch.device) -> HostMemory:
        """It is pinned as far as the limit allows."""
        passed_over = [HostMemory(nbytes)]
        self._pin(passed_over[-1], device)
        while passed_over[-1].device_address in self.addresses_in_graphs:
            passed_over.append(HostMemory(nbytes))
            self._pin(passed_over[-1], device)
        return passed_over[-1]

    def _pin(self, memory: HostMemory, device: torch.device) -> None:
        limit = self.pin_limit
        if self.pins.nbytes + memory.page_bytes > limit:
            for budget in self._budgets():
                budget.spare.clear()
        self.pins.pin(memory, device, limit)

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
