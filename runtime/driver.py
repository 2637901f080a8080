"""The calls into CUDA that torch lacks, through cuda-bindings. The virtual GPU has a driver of its own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import torch_structs
from .streams import is_capturing, rebuilt
from .torch_storages import empty_allocators_cache, storage_at

_STREAM_NON_BLOCKING = 1
_REGISTER_PORTABLE, _REGISTER_MAPPED = 1, 2


@functools.cache
def _cuda() -> Any:
    """Imported late, since a build of torch for the CPU comes without it."""
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> list[Any]:
    """Returns the results of a call of the CUDA driver."""
    status, *results = getattr(_cuda(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results


@contextmanager
def _in_the_context_of(device: torch.device) -> Iterator[None]:
    """A thread has no context until its first call of the CUDA runtime."""
    with torch.accelerator.device_index(device.index):
        if not int(_call("cuCtxGetCurrent")[0]):
            torch.cuda.mem_get_info(device)
        yield


class Memory(NamedTuple):
    """The bytes of torch's allocator at one moment."""

    allocated: int
    # They are free, but share a segment with a tensor, so the allocator cannot release them.
    fragments: int
    reserved: int

    @property
    def cached(self) -> int:
        return self.reserved - self.allocated - self.fragments


class Driver:
    # Whether its devices are CUDA's, which may do otherwise than we assume.
    is_real = True

    def new_stream(self, device: torch.device) -> torch.Stream:
        """Makes a stream outside torch's pool of 32, which would hand the same one to the program too."""
        if device.type != "cuda" or torch.version.hip:
            return torch.Stream(device)
        with _in_the_context_of(device):
            (handle,) = _call("cuStreamCreate", _STREAM_NON_BLOCKING)
        return rebuilt(torch.Stream, torch.cuda.ExternalStream(int(handle), device))

    def pin(self, address: int, nbytes: int, device: torch.device) -> bool:
        """Pins these bytes of host memory, and tells whether CUDA agreed."""
        # The runtime's call would leave its error for the next kernel launch to report.
        register = functools.partial(_cuda().cuMemHostRegister, address, nbytes)
        with _in_the_context_of(device):
            choices = (_REGISTER_PORTABLE | _REGISTER_MAPPED, _REGISTER_PORTABLE)
            return any(not register(flags)[0] for flags in choices)

    def unpin(self, address: int, device: torch.device) -> None:
        """Waits for all the device's work, since a kernel on any stream may have the address, and unpins."""
        try:
            torch.accelerator.synchronize(device.index)
        finally:  # after some kernel's error too, since the pages are about to be freed
            with _in_the_context_of(device):
                _call("cuMemHostUnregister", address)

    def note_pinned(self, tensor: torch.Tensor) -> None:
        """Notes that a host tensor lies in pinned memory. CUDA itself tells that from the address."""

    def device_address(self, address: int, device: torch.device) -> int | None:
        """Where the GPU sees pinned memory, which under WSL is not where the host does. None if it cannot."""
        with _in_the_context_of(device):
            status, mapped = _cuda().cuMemHostGetDevicePointer(address, 0)
        return None if status else int(mapped)

    def storage_at(self, address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        """Makes a CUDA storage of memory that it does not own."""
        return storage_at(address, nbytes, device)

    def point(self, storage: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
        """Points a storage that owns no memory at the target's."""
        torch_structs.point(storage, target)

    def trade_ownership(self, first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
        """Of two storages at one address, makes the other one the owner of the memory."""
        torch_structs.trade_ownership(first, second)

    def twin_of(self, storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
        """Makes a second storage over the same memory, which it does not own."""
        twin = self.storage_at(torch_structs.address_of(storage), storage.nbytes(), device)
        if torch_structs.are_known():
            self.point(twin, storage)
        return twin

    def free_bytes(self, device: torch.device) -> int:
        """What torch could still allocate there."""
        return self.capacity(device) - self.memory(device).allocated

    def capacity(self, device: torch.device) -> int:
        """What torch's allocator could have in all, beside other processes and CUDA's own memory."""
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return int(min(free + self.memory(device).reserved, allowed))

    def memory(self, device: torch.device) -> Memory:
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        names = ("allocated_bytes", "inactive_split_bytes", "reserved_bytes")
        return Memory(*(statistics[name]["all"]["current"] if statistics else 0 for name in names))

    def empty_cache(self) -> None:
        empty_allocators_cache()

    def can_launch_triton(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        """Whether this thread is capturing a CUDA graph on the current device."""
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def exempt_from_captures(self) -> Iterator[None]:
        """Lets this thread allocate and wait while a CUDA graph is being captured, on other streams."""
        if torch.version.hip:
            yield
            return
        relaxed = _cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        (before,) = _call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", before)

    def capture_id(self, stream: torch.Stream) -> int:
        """Tells one capture of a CUDA graph on the current stream from another. 0 outside a capture."""
        if not is_capturing(stream.device):
            return 0
        return int(_call("cuStreamGetCaptureInfo", rebuilt(torch.cuda.Stream, stream).cuda_stream)[1])
