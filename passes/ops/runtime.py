"""What the transfer ops do when they run.

Every buffer belongs to the caller's stream, and a copy stream only borrows it from a start to its
wait. So no `record_stream` is needed, and the allocator keeps one pool. Only an upload that runs
ahead of the caller's earlier work takes its block from the copy stream.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch

_own_streams: dict[tuple[int, str], torch.Stream] = {}
_flights: dict[int, "_Flight"] = {}


class Prefetched(threading.local):
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        # For each device, the caller's work before the last upload that ran ahead of it.
        self.last_paced: dict[int, torch.Event] = {}
        self.is_new_call = False


_prefetched = Prefetched()


def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    key = (device.index, purpose)
    return _own_streams.get(key) or _own_streams.setdefault(key, torch.Stream(device))


def make_current(stream: torch.Stream) -> None:
    """Inductor's code keeps track of the current device itself, so that stays as it is."""
    device = torch.accelerator.current_device_index()
    torch.accelerator.set_stream(stream)
    if device != stream.device_index:
        torch.accelerator.set_device_index(device)


class _Flight:
    """One copy, from its start to its wait."""

    __slots__ = ("_caller", "_chunk", "_done", "_ledger", "_ready", "_source", "_stream", "_target")

    def __init__(self, target: torch.Tensor, source: torch.Tensor, caller: torch.Stream, chunk: int) -> None:
        key = id(target)
        # An exception can drop the target before its wait, while a copy stream still uses both blocks.
        self._target = weakref.ref(target, lambda _: _flights.pop(key).land(key))
        self._source, self._caller, self._stream = source, caller, caller
        self._chunk = chunk
        self._ready: torch.Event | None = None
        self._done: torch.Event | None = None
        self._ledger = _prefetched.sizes
        _flights[key] = self

    def move_to(self, stream: torch.Stream) -> None:
        # The caller's earlier work may still use the target's block, or be writing the source.
        self._stream, self._ready = stream, self._caller.record_event()

    def issue(self, target: torch.Tensor) -> None:
        if self._ready is None:
            target.copy_(self._source, non_blocking=True)
        else:
            self._stream.wait_event(self._ready)
            # Not `with stream`, which keeps its state on an object that threads share.
            make_current(self._stream)
            try:
                _copy(target, self._source, self._chunk)
            finally:
                make_current(self._caller)
        self._done = self._stream.record_event()

    def issued_on(self, stream: torch.Stream) -> None:
        self._stream, self._done = stream, stream.record_event()

    def finish(self, target: torch.Tensor, on_host: bool) -> None:
        if self._done is None:
            if target.untyped_storage().nbytes() < target.nbytes:
                target.untyped_storage().resize_(target.nbytes)
                self.move_to(self._stream)
            self.issue(target)
        assert self._done is not None
        if on_host:
            self._done.synchronize()
        del _flights[id(target)], self._target
        self.land(id(target))

    def land(self, key: int) -> None:
        self._ledger.pop(key, None)
        if self._done is not None and self._stream is not self._caller:
            self._caller.wait_event(self._done)


def start_transfer(
    source: torch.Tensor,
    device: torch.device,
    non_blocking: bool,
    pin: bool,
    copy_stream: bool,
    budget: int,
    chunk: int = 0,
    lead: str = "",
    paces: bool = False,
) -> torch.Tensor:
    is_upload = device.type != "cpu"
    _prefetched.is_new_call |= paces
    may_lead = lead and source.nbytes <= budget and (lead == "always" or not source.is_pinned())
    # A CUDA graph holds only the work of streams that fork from the capturing one.
    if may_lead and not torch.cuda.is_current_stream_capturing():
        return _start_ahead(source.pin_memory() if pin else source, device, chunk)
    if is_upload:
        source = source.pin_memory() if pin else source
        target = torch.empty_like(source, device=device)
    else:
        target = torch.empty_like(source, device=device, pin_memory=pin or non_blocking)
    if not non_blocking:
        return target.copy_(source)

    gpu = target.device if is_upload else source.device
    flight = _Flight(target, source, torch.accelerator.current_stream(gpu), chunk)
    if copy_stream:
        flight.move_to(own_stream(gpu, "upload" if is_upload else "download"))
    if copy_stream and is_upload:
        sizes = _prefetched.sizes
        if sum(sizes.values()) + target.nbytes > budget:
            # A dynamic size has outgrown the plan: the memory is taken again at the wait.
            target.untyped_storage().resize_(0)
            return target
        sizes[id(target)] = target.nbytes
        if not source.is_pinned():
            # This copy holds the host, so it is made at the wait, once the kernels beside it are queued.
            return target
    flight.issue(target)
    return target


def _start_ahead(source: torch.Tensor, device: torch.device, chunk: int) -> torch.Tensor:
    """Beside the caller's earlier work, so the target cannot be a block that this work may still use."""
    caller, stream = torch.accelerator.current_stream(device), own_stream(device, "upload")
    if _prefetched.is_new_call:
        _prefetched.is_new_call = False
        if previous := _prefetched.last_paced.get(caller.device_index):
            previous.synchronize()
        _prefetched.last_paced[caller.device_index] = caller.record_event()
    make_current(stream)
    try:
        target = torch.empty_like(source, device=device)
        _copy(target, source, chunk)
    finally:
        make_current(caller)
    target.record_stream(caller)
    _Flight(target, source, caller, chunk).issued_on(stream)
    return target


def _copy(target: torch.Tensor, source: torch.Tensor, chunk: int) -> None:
    is_large = 0 < chunk < source.nbytes and source.is_cpu and source.stride() == target.stride()
    if is_large and not source.is_pinned():
        upload_in_chunks(target, source, chunk)
    else:
        target.copy_(source, non_blocking=True)


def upload_in_chunks(target: torch.Tensor, source: torch.Tensor, chunk: int) -> None:
    """torch's threads fill one pinned chunk while the link carries the one before. Both tensors are dense."""
    stream = torch.accelerator.current_stream(target.device)
    length, in_flight = max(chunk // source.itemsize, 1), deque[torch.Event]()
    targets, sources = (tensor.as_strided([tensor.numel()], [1]).split(length) for tensor in (target, source))
    for target_part, source_part in zip(targets, sources, strict=True):
        if len(in_flight) == 2:
            in_flight.popleft().synchronize()
        target_part.copy_(source_part.pin_memory(), non_blocking=True)
        in_flight.append(stream.record_event())


def wait_transfer(target: torch.Tensor, source: torch.Tensor, on_host: bool) -> torch.Tensor:
    """`source` is an argument so that Inductor neither frees nor reuses it before this point."""
    if flight := _flights.get(id(target)):
        flight.finish(target, on_host)
    return target


def wait_on_host(target: torch.Tensor, device: torch.device) -> torch.Tensor:
    torch.accelerator.current_stream(device).synchronize()
    return target


def finish_uploads(sources: Sequence[torch.Tensor], device: torch.device) -> None:
    own_stream(device, "upload").synchronize()


def transfer(
    source: torch.Tensor, device: torch.device, non_blocking: bool, pin: bool, awaited: bool, **marks: bool
) -> torch.Tensor:
    if source.is_cpu and device.type == "cpu":
        return torch.empty_like(source, pin_memory=pin).copy_(source)
    return wait_transfer(start_transfer(source, device, non_blocking, pin, False, 0), source, awaited)


def transfer_(
    target: torch.Tensor, source: torch.Tensor, non_blocking: bool, awaited: bool, **marks: bool
) -> None:
    target.copy_(source, non_blocking=non_blocking and not awaited)
