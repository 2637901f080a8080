"""Stand-ins for the streams and events of `torch.cuda`, `torch.accelerator` and `torch`."""

from typing import Any, ClassVar, Self

import torch

from fxpasses.analysis.hazards.clocks import Clock, Lane

from .machine import Machine, NotModelledError

CUDA_DEVICE_TYPE = 1
# As on the simulated card: a loop around `query()` ends, but one call promises nothing.
_POLLS_UNTIL_DONE = 16
_Stream = torch.Stream
_Event = torch.Event


class _OnTheOpenMachine:
    """Programs keep streams and events in globals, so these follow whichever virtual GPU is open."""

    open_machine: ClassVar[Machine | None] = None
    # Whether torch would have made a `torch.Stream` or `torch.Event`, and not the one of `torch.cuda`.
    is_generic = False

    @property
    def machine(self) -> Machine:
        if self.open_machine is None:
            raise RuntimeError("this stream or event was made by a virtual GPU, and none is open")
        return self.open_machine

    def _poll(self, key: object, clock: Clock) -> bool:
        polls = self.machine.polls
        polls[key] += 1
        if polls[key] >= _POLLS_UNTIL_DONE:
            self.machine.find_finished(clock)
        if is_done := self.machine.has_host_seen(clock):
            del polls[key]
        return is_done


def bind(machine: Machine | None) -> None:
    _OnTheOpenMachine.open_machine = machine


def open_machine() -> Machine | None:
    return _OnTheOpenMachine.open_machine


def lane_of(machine: Machine, stream: torch.Stream | None) -> Lane:
    if stream is None:
        return machine.thread.lanes[machine.thread.device]
    key = (machine.index_of(stream.device_index), stream.stream_id)
    return machine.lanes.get(key) or machine.lanes.setdefault(key, Lane(*key))


class VirtualStream(_OnTheOpenMachine, _Stream):
    _outer: list[tuple[int, Lane]]

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Self:
        if "stream_ptr" in identity:
            raise NotModelledError("external streams")
        if not identity:
            machine = cls.open_machine
            assert machine is not None
            index = machine.index_of(torch.device("cuda" if device is None else device))
            return cls.of(machine.pool_lane(index, priority))
        stream = _Stream.__new__(cls, **identity)
        stream._outer = []
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def of(cls, lane: Lane) -> Self:
        return cls(stream_id=lane.stream_id, device_index=lane.device, device_type=CUDA_DEVICE_TYPE)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return torch.cuda.Stream  # a real one cannot be made without a driver, yet isinstance must hold

    @property
    def lane(self) -> Lane:
        return lane_of(self.machine, self)

    @property
    def priority(self) -> int:
        return self.lane.priority

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def wait_event(self, event: Any) -> None:
        # A `torch.Stream` reads its own kind of event out of a `torch.cuda.Event`, and finds none.
        if event.is_generic or not self.is_generic:
            event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        self.machine.wait(self.lane, lane_of(self.machine, stream).clock)

    def record_event(self, event: Any = None) -> Any:
        if event is None:
            event = generic(VirtualEvent()) if self.is_generic else VirtualEvent()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.machine.wait_on_host(self.lane.clock)

    def query(self) -> bool:
        return self._poll(self.lane, self.lane.clock)

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        thread = self.machine.thread
        self._outer.append((thread.device, thread.lanes[self.device_index]))
        self.machine.make_current(self.lane)
        return self

    def __exit__(self, *exception: object) -> None:
        device, lane = self._outer.pop()
        self.machine.make_current(lane)
        self.machine.thread.device = device

    def __repr__(self) -> str:
        return f"<virtual stream {self.stream_id} of cuda:{self.device_index}>"


class VirtualEvent(_OnTheOpenMachine, _Event):
    _clock: Clock
    _device: int | None

    def __new__(cls, *args: Any, interprocess: bool = False, **kwargs: Any) -> Self:
        if interprocess:
            raise NotModelledError("events shared between processes")
        event = _Event.__new__(cls, "cpu")
        event._clock, event._device = {}, None
        return event

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return torch.cuda.Event

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda" if self._device is None else f"cuda:{self._device}")

    def record(self, stream: torch.Stream | None = None) -> None:
        lane = lane_of(self.machine, stream)
        if self._device not in (None, lane.device):
            raise RuntimeError(
                f"Event device {self._device} does not match recording stream's device {lane.device}."
            )
        self.machine.polls.pop(id(self), None)
        self._clock, self._device = self.machine.snapshot(lane), lane.device

    def wait(self, stream: torch.Stream | None = None) -> None:
        self.machine.wait(lane_of(self.machine, stream), self._clock)

    def synchronize(self) -> None:
        self.machine.wait_on_host(self._clock)

    def query(self) -> bool:
        return self._poll(id(self), self._clock)

    def elapsed_time(self, other: torch.Event) -> float:
        raise NotModelledError("time, so events have no elapsed_time")

    def __repr__(self) -> str:
        return "<virtual event>"


def generic(made: Any) -> Any:
    made.is_generic = True
    return made


def generic_class(real: type, virtual: type) -> type:
    """A replacement for `torch.Stream` or `torch.Event`, whose constructors cannot be patched."""

    class Redirecting(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device", args[0] if args else None)
            is_cuda = device is None or isinstance(device, int) or torch.device(device).type == "cuda"
            is_cuda = is_cuda and kwargs.get("device_type", CUDA_DEVICE_TYPE) == CUDA_DEVICE_TYPE
            return generic(virtual(*args, **kwargs)) if is_cuda and open_machine() else real(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return Redirecting(real.__name__, (real,), {"__module__": "torch"})
