"""Streams that take turns at tensors in host memory: each uploads a piece, computes, and downloads it.

While one downloads, the next computes and the third uploads, so both directions of the link are busy.
A lane reuses its own memory in stream order, so it holds one piece at a time.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import streams
from .torch_storages import host_view
from .weights import Weight, weight_of

LANE_COUNT = 3
# Of a slice's length, so that it is aligned as its tensor is.
_SLICE_UNIT = 256


def slices(length: int, most: int) -> list[slice]:
    """Cuts a length into nearly equal parts of about `most` or less."""
    count = -(-length // max(most, _SLICE_UNIT))
    step = -(-length // (count * _SLICE_UNIT)) * _SLICE_UNIT
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Piece:
    """Work on the current stream with dense, plain tensors, which the caller's stream has already used."""

    def __init__(self, stream: torch.Stream) -> None:
        self.stream = stream
        self.weights: list[Weight] = []

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor if it is in the GPU's own memory, and else an upload of it."""
        weight = self.touch(tensor)
        if weight is None or weight.host is None:
            return tensor
        start = int(tensor.storage_offset()) * tensor.itemsize
        span = weight.host.uploaded(tensor.device, start, start + tensor.nbytes)
        return span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def store(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        weight = self.touch(tensor)
        if weight is not None:
            weight.norm = None
        if weight is not None and weight.host is not None:
            host_view(tensor, weight.host.bytes).copy_(value, non_blocking=weight.host.is_pinned)
            weight.host.note_write()
        elif not value.is_set_to(tensor):
            tensor.copy_(value)

    def touch(self, tensor: torch.Tensor) -> Weight | None:
        """Keeps the tensor's memory, and its next user, behind this piece."""
        if (weight := weight_of(tensor)) is not None:
            self.weights.append(weight)
            if weight.streams is not None:
                weight.streams[self.stream.stream_id] = self.stream
        if weight is None or weight.host is None:
            tensor.record_stream(self.stream)
        return weight


class Lanes:
    """Those that serve one of the caller's streams."""

    def __init__(self, caller: torch.Stream, lanes: list[torch.Stream]) -> None:
        self._caller, self._lanes, self._turns = caller, lanes, itertools.count()
        # Of all the pieces so far.
        self.end: torch.Event | None = None

    @contextmanager
    def piece(self, width: int) -> Iterator[Piece]:
        """Runs the block on one of the first `width` lanes, after the caller's work so far."""
        lane = self._lanes[next(self._turns) % width]
        lane.wait_event(self._caller.record_event())
        piece = Piece(lane)
        try:
            with streams.current(lane):
                yield piece
        finally:
            # So that one event stands for all the slices of a weight.
            self.finish(lane)
            self.end = lane.record_event()
            for weight in piece.weights:
                weight.landing = self.end

    def finish(self, reader: torch.Stream) -> None:
        if self.end is not None:
            reader.wait_event(self.end)
