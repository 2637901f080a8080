"""The streams that are ours alone, and how to switch streams without touching another device."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_CUDA_STREAM_NON_BLOCKING = 1
_own_streams: dict[tuple[int, str], torch.Stream] = {}


def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    key = (device.index, purpose)
    return _own_streams.get(key) or _own_streams.setdefault(key, _new_stream(device))


def copy_stream(caller: torch.Stream, direction: str) -> torch.Stream:
    """Each of the caller's streams has its own, so that threads and captures do not wait for each other."""
    return own_stream(caller.device, f"{direction} for {caller.stream_id}")


def _new_stream(device: torch.device) -> torch.Stream:
    """Not from torch's pool of 32, which would hand the same stream to the program too."""
    if device.type != "cuda" or torch.version.hip:
        return torch.Stream(device)
    handle = ctypes.c_void_p()
    with torch.accelerator.device_index(device.index):
        # torch has no call for this, and loads CUDA's runtime for the whole process.
        create = ctypes.CDLL(None).cudaStreamCreateWithFlags
        torch.cuda.check_error(create(ctypes.byref(handle), _CUDA_STREAM_NON_BLOCKING))
    return rebuilt(torch.Stream, torch.cuda.ExternalStream(handle.value, device))


def rebuilt(kind: Any, stream: torch.Stream) -> Any:
    """The same stream as a `torch.Stream` or a `torch.cuda.Stream`, which do not take each other's events."""
    return kind(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def make_current(stream: torch.Stream) -> None:
    """Inductor's code keeps track of the current device itself, so that stays as it is."""
    if torch.accelerator.current_device_index() == stream.device_index:
        return torch.accelerator.set_stream(stream)
    # Unlike `set_device_index`, this goes back to a device without making a context on it.
    with torch.accelerator.device_index(stream.device_index):
        torch.accelerator.set_stream(stream)


@contextmanager
def current(stream: torch.Stream) -> Iterator[None]:
    """Unlike `with stream`, which keeps its state on an object that threads share."""
    before = torch.accelerator.current_stream(stream.device_index)
    make_current(stream)
    try:
        yield
    finally:
        make_current(before)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the caller's stream."""
    if torch.accelerator.current_device_index() == device.index:
        return torch.cuda.is_current_stream_capturing()
    with torch.accelerator.device_index(device.index):
        return torch.cuda.is_current_stream_capturing()
