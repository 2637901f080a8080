"""Stands in for NCCL, beneath torch's own process group. native/nccl.cpp passes each call on to here.

Ranks are processes of this machine. Each collective is one send to every rank that needs the data, and
then the receives; a message is a file.
"""

import ctypes
import functools
import os
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.cuda.nccl
from torch import Tensor

from . import kernel_thread, torch_trace
from .driver import library, quick
from .environment import current_mode
from .torch_frames import hidden_from_dynamo
from .torch_memory import DeviceTensor

_SUCCESS, _INTERNAL_ERROR, _NO_COLOUR = 0, 3, -1
_POLL_SECONDS = 5e-4
# In the order of ncclDataType_t and ncclRedOp_t.
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2"
_reductions: list[Callable[[Tensor], Tensor]] = [
    lambda stack: stack.sum(0),
    lambda stack: stack.prod(0),
    lambda stack: stack.amax(0),
    lambda stack: stack.amin(0),
    lambda stack: stack.sum(0) / len(stack),
]


@dataclass
class _Communicator:
    name: str
    rank: int
    size: int
    _counts: Counter[str] = field(default_factory=Counter)

    def send(self, channel: str, peer: int, data: bytes) -> None:
        path = self._next_file(f"{channel}-{self.rank}-{peer}", "sent")
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".draft")).write_bytes(data)
        draft.rename(path)

    def receive(self, channel: str, peer: int) -> bytes:
        path = self._next_file(f"{channel}-{peer}-{self.rank}", "received")
        while not path.exists():
            time.sleep(_POLL_SECONDS)
        data = path.read_bytes()
        path.unlink()
        return data

    def _next_file(self, route: str, side: str) -> Path:
        self._counts[route + side] += 1
        folder = os.environ["FXPASSES_CARD_USAGE_FOLDER"]
        return Path(folder, "nccl", f"{self.name}-{route}-{self._counts[route + side]}")


class _Buffer(NamedTuple):
    address: int
    length: int
    dtype: int

    def part(self, index: int) -> "_Buffer":
        """The one that lies `index` lengths further on."""
        return self._replace(address=self.address + index * self.view().nbytes)

    def opened(self) -> Tensor:
        """A view for the kernel that is running, which may be of host memory."""
        torch_trace.open_to_kernel(self.address, (view := self.view()).nbytes)
        return view

    def view(self) -> Tensor:
        dtype = getattr(torch, _DTYPES.split()[self.dtype])
        layout = (0, (self.length,), (1,), False, False)
        return DeviceTensor(self.address, self.length * dtype.itemsize, dtype, *layout).on_host()


@dataclass
class _Exchange:
    communicator: _Communicator
    stream: int
    sends: dict[int, _Buffer]
    receives: dict[int, _Buffer]
    # It makes one result of all that is received.
    reduction: int | None = None
    channel: str = "collective"
    line: int = field(default_factory=torch_trace.current_line)

    def send(self) -> None:
        for peer, buffer in self.sends.items():
            self.communicator.send(self.channel, peer, buffer.opened().view(torch.uint8).numpy().tobytes())

    def receive(self) -> None:
        targets = [buffer.opened() for buffer in self.receives.values()]
        arrivals = [torch.empty_like(target) for target in targets]
        for peer, arrival in zip(self.receives, arrivals, strict=True):
            data = self.communicator.receive(self.channel, peer)
            if len(data) != arrival.nbytes:
                raise ValueError(f"rank {peer} sent {len(data)} bytes, and {arrival.nbytes} were expected")
            ctypes.memmove(arrival.data_ptr(), data, len(data))
        if self.reduction is not None and arrivals:
            wide = torch.float64 if arrivals[0].is_floating_point() else torch.int64
            arrivals = [_reductions[self.reduction](torch.stack(arrivals).to(wide))]
        for target, arrival in zip(targets, arrivals, strict=False):
            target.copy_(arrival)
        reads = torch_trace.extents_of((buffer.view() for buffer in self.sends.values()), False)
        torch_trace.note_kernel(self.line, [*reads, *torch_trace.extents_of(targets, True)])


class _Group(threading.local):
    """Calls between ncclGroupStart and ncclGroupEnd all send before any of them receives."""

    def __init__(self) -> None:
        self.depth = 0
        self.exchanges: list[_Exchange] = []

    def start(self) -> None:
        self.depth += 1

    def end(self) -> None:
        self.depth -= 1
        if not self.depth:
            exchanges, self.exchanges = self.exchanges, []
            _submit(exchanges)


_group = _Group()
# A handle is a place in this list, and never 0.
_communicators = [_Communicator("", 0, 0)]


def _submit(exchanges: list[_Exchange]) -> None:
    if current_mode() == "timing":
        for exchange in exchanges:
            library.card_launch(exchange.stream, b"a collective")
        return
    for phase in (_Exchange.send, _Exchange.receive):
        for exchange in exchanges:
            kernel_thread.submit(exchange.stream, "a collective", functools.partial(phase, exchange))
            # The other ranks may need it, even if this one's host never does.
            library.card_run_queued(exchange.stream)


def _exchange(
    kind: str,
    source: int,
    target: int,
    count: int,
    dtype: int,
    reduction: int,
    peer: int,
    handle: int,
    stream: int,
) -> None:
    communicator, sent, received = (
        _communicators[handle],
        *(_Buffer(at, count, dtype) for at in (source, target)),
    )
    everyone: Sequence[int] = range(communicator.size)
    only_at_the_root = everyone if communicator.rank == peer else ()
    receivers, senders = {
        "Broadcast": (only_at_the_root, [peer]),
        "Scatter": (only_at_the_root, [peer]),
        "Reduce": ([peer], only_at_the_root),
        "Gather": ([peer], only_at_the_root),
        "Send": ([peer], ()),
        "Recv": ((), [peer]),
    }.get(kind, (everyone, everyone))
    scatters, gathers = (
        kind in ("ReduceScatter", "Scatter", "AlltoAll"),
        kind.endswith(("Gather", "AlltoAll")),
    )
    _group.start()
    _group.exchanges.append(
        _Exchange(
            communicator,
            stream,
            {rank: sent.part(rank) if scatters else sent for rank in receivers},
            {rank: received.part(rank) if gathers else received for rank in senders},
            reduction if "Reduce" in kind else None,
            "pair" if kind in ("Send", "Recv") else "collective",
        )
    )
    _group.end()


def _put(address: int, number: int) -> None:
    ctypes.c_int.from_address(address).value = number


def _new_id(address: int) -> None:
    ctypes.memmove(address, name := uuid.uuid4().hex.encode() + b"\0", len(name))


def _open(result: int, communicator: _Communicator) -> None:
    _communicators.append(communicator)
    ctypes.c_void_p.from_address(result).value = len(_communicators) - 1


def _join(result: int, size: int, id_address: int, rank: int) -> None:
    _open(result, _Communicator(ctypes.string_at(id_address).decode(), rank, size))


def _split(handle: int, colour: int, key: int, result: int) -> None:
    whole = _communicators[handle]
    offer = f"{colour} {key} {uuid.uuid4().hex}".encode()
    for rank in range(whole.size):
        whole.send("split", rank, offer)
    offers = [whole.receive("split", rank).decode().split() for rank in range(whole.size)]
    members = sorted((int(each[1]), rank) for rank, each in enumerate(offers) if int(each[0]) == colour)
    if colour == _NO_COLOUR:
        ctypes.c_void_p.from_address(result).value = None
    else:
        name = offers[members[0][1]][2]
        _open(result, _Communicator(name, members.index((key, whole.rank)), len(members)))


def _new_scaled_sum(result: int, scalar: int, dtype: int) -> None:
    scale = _Buffer(scalar, 1, dtype)
    value = None if quick.card_is_mapped(scalar) else scale.view().clone()
    _reductions.append(lambda stack: (stack * (scale.view() if value is None else value)).sum(0))
    _put(result, len(_reductions) - 1)


_CALLS: dict[str, Callable[..., None]] = {
    "GetUniqueId": _new_id,
    "CommInitRank": _join,
    "CommSplit": _split,
    "CommUserRank": lambda handle, result: _put(result, _communicators[handle].rank),
    "CommCount": lambda handle, result: _put(result, _communicators[handle].size),
    "RedOpCreatePreMulSum": _new_scaled_sum,
    "GroupStart": _group.start,
    "GroupEnd": _group.end,
}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
@hidden_from_dynamo
def _answer(name: bytes, arguments: Sequence[int], count: int) -> int:
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            _CALLS.get(name.decode(), functools.partial(_exchange, name.decode()))(*arguments[:count])
    except BaseException:
        traceback.print_exc()
        return _INTERNAL_ERROR
    return _SUCCESS


def stand_in() -> None:
    quick.card_answer_nccl_with(_answer)
    # Between the devices of one process, as in `DataParallel`, plain copies do.
    torch.cuda.nccl.is_available = lambda tensors: False
    vars(torch._C).update(
        _broadcast=lambda tensor, devices: [tensor.to(device, non_blocking=True) for device in devices],
        _broadcast_coalesced=_broadcast_each,
    )


def _broadcast_each(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    return [[tensor.to(device, non_blocking=True) for tensor in tensors] for device in devices]
