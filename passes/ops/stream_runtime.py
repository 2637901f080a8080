"""What the stream ops do when they run. `analysis.user_streams` explains the handles."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from fxpasses.analysis.torch_internals import stream_or_event_at

from .runtime import make_current, own_stream


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # For each `enter_stream` that is not yet left: the stream that it replaced.
        self.replaced: list[torch.Stream] = []
        self.events: dict[str, torch.Event] = {}


_state = _ThreadState()


def _resolve(handle: str) -> Any:
    kind, _, rest = handle.partition(":")
    if kind == "user":
        return stream_or_event_at(int(rest))
    if kind == "current":
        return torch.accelerator.current_stream(torch.device(rest))
    if kind == "event":
        return _state.events[handle]
    device, _, purpose = rest.rpartition(":")
    return own_stream(torch.device(device), purpose)


def sync(method: str, target: str, other: str | None, epoch: int = 0) -> None:
    if target.startswith("device:"):
        torch.accelerator.synchronize(torch.device(target.removeprefix("device:")))
    elif other is None:
        _resolve(target).synchronize()
    elif method == "record_event" and other.startswith("event:"):
        _state.events[other] = _generic(_resolve(target)).record_event()
    elif method == "wait_stream":
        _generic(_resolve(target)).wait_stream(_generic(_resolve(other)))
    else:
        event = _resolve(other)
        # torch.cuda's events take only torch.cuda's streams.
        is_cudas = isinstance(event, torch.cuda.Event)
        stream = _rebuilt(torch.cuda.Stream, _resolve(target)) if is_cudas else _generic(_resolve(target))
        event.record(stream) if method == "record_event" else event.wait(stream)


def _rebuilt(kind: Any, stream: torch.Stream) -> Any:
    return kind(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def _generic(stream: torch.Stream) -> torch.Stream:
    return _rebuilt(torch.Stream, stream)


def enter_stream(stream: str) -> None:
    entered = _resolve(stream)
    _state.replaced.append(torch.accelerator.current_stream(entered.device))
    make_current(entered)


def leave_stream() -> None:
    make_current(_state.replaced.pop())


def restoring_streams(call: Callable[..., Any]) -> Callable[..., Any]:
    """So that an exception on a side stream does not leave that stream current."""

    @functools.wraps(call)
    def guarded(*args: Any) -> Any:
        depth = len(_state.replaced)
        try:
            return call(*args)
        finally:
            while len(_state.replaced) > depth:
                leave_stream()

    return guarded


def record_stream(tensor: torch.Tensor, stream: str) -> None:
    tensor.record_stream(_resolve(stream))


def keep_alive(tensor: torch.Tensor) -> None:
    """Its argument is its whole effect: Inductor frees a buffer after its last use."""


def stream_boundary(tensors: list[torch.Tensor]) -> None:
    """Marks the results of a run of work on one stream, so that no pattern fuses them into the next."""


def stream_plan(digest: str, repair: bool) -> None:
    """A note from the pre-grad stage to the post-grad one. It also tells graphs apart in torch's caches."""
