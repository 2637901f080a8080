"""Owns the runtime's state: a record for each device, and the host memory and graphs that they share."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import self_checks
from .budget import Budget
from .deferred import DeferredWork
from .driver import Driver
from .expectations import CheckError
from .graphs import Graph, Graphs
from .stores.host import Host


class Device:
    """The budgets and the streams of one GPU, and the lock over all that is offloaded on it."""

    def __init__(self, runtime: "Runtime", device: torch.device) -> None:
        self.runtime, self.driver, self.torch_device = runtime, runtime.driver, device
        self.deferred = DeferredWork(runtime.may_call_cuda)
        self.lock = self.deferred.lock
        self.budgets: weakref.WeakSet[Budget] = weakref.WeakSet()
        # Gives the one that the models with no budget of their own share.
        self.default_budget: Callable[[], Budget | None] = lambda: None
        # Its `DeviceCache`, from the first use of that.
        self.cache: Any = None
        self._streams: dict[str, torch.Stream] = {}
        self._needs_checks = self.driver.is_real

    @property
    def is_locked_here(self) -> bool:
        """Whether this thread holds the lock, and so is running our own code."""
        return self.lock._is_owned()  # type: ignore[attr-defined]

    def own_stream(self, purpose: str) -> torch.Stream:
        if purpose not in self._streams:
            self._streams.setdefault(purpose, self.driver.new_stream(self.torch_device))
        return self._streams[purpose]

    def current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.torch_device.index)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.torch_device.index)

    def graph_being_captured(self, stream: torch.Stream) -> Graph | None:
        """Returns the graph that the stream, which must be the current one, is capturing."""
        capture_id = self.driver.capture_id(stream)
        return self.runtime.graphs.being_captured(capture_id) if capture_id else None

    def check_itself(self) -> None:
        """Runs, once, the checks that values depend on, and takes the safe way where there is one."""
        if not self._needs_checks:
            return
        self_checks.check_copies(self.driver, self.torch_device)
        try:
            self_checks.check_mapped_memory(self.driver, self.torch_device)
        except CheckError as error:
            self.runtime.host.slabs.unmapped_devices.add(self.torch_device)
            message = f"on this GPU {error}, so every use of an offloaded weight goes through a copy"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._needs_checks = False

    def add_budget(self, limit: int, pin_limit: int | None = None, compresses: bool = False) -> Budget:
        with self.lock:
            self.check_itself()
            self.budgets.add(budget := Budget(limit, pin_limit, compresses))
        weakref.finalize(budget, self.deferred.add, self._free_what_is_unused).atexit = False
        return budget

    def _free_what_is_unused(self) -> None:
        if self.cache:
            self.cache.drop_unused()
        self.runtime.host.slabs.release_empty()


class Runtime:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.graphs = driver, Graphs()
        self.host = Host(driver, self.budgets, self.may_call_cuda)
        self.devices: dict[torch.device, Device] = {}
        # While another runtime stands in for it, torch's CUDA calls do not reach its driver.
        self.is_paused = False

    def budgets(self) -> list[Budget]:
        references = (each for device in list(self.devices.values()) for each in device.budgets.data.copy())  # type: ignore[attr-defined]
        return [budget for reference in references if (budget := reference()) is not None]

    def may_call_cuda(self) -> bool:
        """Whether clean-up may wait and unpin now."""
        return not (self.is_paused or self.graphs.is_any_underway or self.driver.is_capturing())

    def run_deferred(self) -> None:
        for device in list(self.devices.values()):
            device.deferred.run()
        self.host.slabs.deferred.run()


_runtime = Runtime(Driver())


def device_of(device: torch.device) -> Device:
    """The device must have an index."""
    return _runtime.devices.get(device) or _runtime.devices.setdefault(device, Device(_runtime, device))


def devices_in_use() -> list[Device]:
    """Returns those that have an offloaded model, unless CUDA may not be called now."""
    used = [device for device in list(_runtime.devices.values()) if device.cache and device.budgets]
    return used if used and _runtime.may_call_cuda() else []


def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    return device_of(device).own_stream(purpose)


def copy_stream(caller: torch.Stream, direction: str) -> torch.Stream:
    """Each of the caller's streams has its own, so threads and captures do not wait for each other."""
    return own_stream(caller.device, f"{direction} for {caller.stream_id}")


@contextmanager
def running_on(driver: Driver) -> Iterator[None]:
    """Gives the block a runtime of its own, since one driver's streams and memory mean nothing to another."""
    global _runtime
    outer, inner = _runtime, Runtime(driver)
    _runtime, outer.is_paused = inner, True
    try:
        yield
    finally:
        _runtime, outer.is_paused, inner.is_paused = outer, False, True
        outer.run_deferred()
