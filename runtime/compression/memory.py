"""The memory of a compressed weight, from which any range of its bytes can be had on the GPU."""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from fxpasses.runtime.host_memory import HostMemory, Piece

from . import codec, launches
from .codec import BLOCK_BYTES, RECORD_BYTES

# What the decoder's widest loads and stores need.
_ALIGNMENT = 16
_LEAST_DOWNLOAD_BYTES = 2**18
_NO_ACCESS = 0


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


class CompressedMemory(HostMemory):
    """Its own pages stay untouched, and only give the weight an address, until it is made plain there.

    The payload, which is the records and then their exceptions, is on the GPU, pinned or on disk.
    """

    def __init__(
        self,
        nbytes: int,
        payload: torch.Tensor,
        source: HostMemory | None,
        starts: numpy.ndarray,
        staging_bytes: int,
        has_triton: bool,
    ) -> None:
        """`source` is the host's side of the payload. `starts` tell where each block's exceptions are."""
        super().__init__(nbytes)
        del self.bytes
        self._protect(_NO_ACCESS)
        self.payload: torch.Tensor = payload
        self.source, self._starts, self._has_triton = source, starts.astype(numpy.int32), has_triton
        self.is_pinned = source is None or source.is_pinned
        self._record_bytes = (len(starts) - 1) * RECORD_BYTES
        self._blocks_at_once = max(staging_bytes // BLOCK_BYTES, 1)
        # The window gets the payload, and the reader's stream expands it. Else the copy stream does.
        self.is_expanded_by_its_reader = source is None

    def _protect(self, access: int) -> None:
        if _libc().mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(self.page_bytes), access):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def opened_pages(self) -> memoryview:
        """Until now they fault, since a GPU that reaches pageable memory would read zeros there."""
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        return self.pages

    @property
    def is_reachable(self) -> bool:
        """Whether a kernel can expand a part of its own choice."""
        return self._has_triton and (self.source is None or self.source.device_address is not None)

    def split(self, payload: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return payload[: self._record_bytes], payload[self._record_bytes :]

    def expanded(self, payload: torch.Tensor) -> torch.Tensor:
        """All the weight's bytes, from its payload on the GPU."""
        target = torch.empty(self.nbytes + -self.nbytes % 4, dtype=torch.uint8, device=payload.device)
        self._expand(*self.split(payload), target, 0, len(self._starts) - 1)
        return target

    def upload(self, pieces: Sequence[Piece]) -> None:
        for target, start in pieces:
            stop = start + target.nbytes
            end = -(-stop // BLOCK_BYTES)
            for first in range(start // BLOCK_BYTES, end, self._blocks_at_once):
                last = min(first + self._blocks_at_once, end)
                low, high = max(first * BLOCK_BYTES, start), min(last * BLOCK_BYTES, stop)
                part, skipped = target[low - start : high - start], low - first * BLOCK_BYTES
                stored = self._on_the_gpu(first, last)
                if skipped or part.nbytes % 4 or part.data_ptr() % _ALIGNMENT:
                    self._expand(*stored, blocks := part.new_empty((last - first) * BLOCK_BYTES), first, last)
                    part.copy_(blocks[skipped : skipped + part.nbytes])
                else:
                    self._expand(*stored, part, first, last)

    def _on_the_gpu(self, first: int, last: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The records of these blocks, and their exceptions."""
        spans = (
            (first * RECORD_BYTES, last * RECORD_BYTES),
            tuple(self._record_bytes + 2 * int(self._starts[at]) for at in (first, last)),
        )
        if self.source is None:
            return self.payload[slice(*spans[0])], self.payload[slice(*spans[1])]
        if last - first == len(self._starts) - 1:
            return self.split(self.source.uploaded(self.payload.device))
        records, exceptions = (self.payload.new_empty(stop - start) for start, stop in spans)
        self.source.upload([(records, spans[0][0]), (exceptions, spans[1][0])][: 1 + bool(len(exceptions))])
        return records, exceptions

    def _expand(
        self, records: torch.Tensor, exceptions: torch.Tensor, target: torch.Tensor, first: int, last: int
    ) -> None:
        if self._has_triton:
            with torch.accelerator.device_index(target.device.index):
                return launches.expand(records, exceptions, target, int(self._starts[first]))
        listed = exceptions[: 2 * int(self._starts[last] - self._starts[first])]
        target.copy_(codec.decode(records, listed)[: len(target)])

    def on_the_cpu(self, start: int, stop: int) -> torch.Tensor:
        return self._download(torch.empty(stop - start, dtype=torch.uint8, device="cpu"), start)

    def copy_to(self, other: HostMemory) -> None:
        self._download(other.bytes, 0)

    def _download(self, target: torch.Tensor, start: int) -> torch.Tensor:
        """The GPU expands a piece at a time."""
        step = max(self._blocks_at_once * BLOCK_BYTES, _LEAST_DOWNLOAD_BYTES)
        for at in range(0, len(target), step):
            part = target[at : at + step]
            part.copy_(self.uploaded(self.payload.device, start + at, start + at + len(part)))
        return target

    def rows(self, starts: torch.Tensor, width: int, offset: int) -> torch.Tensor:
        """A row of `width` values from each of `starts`, which are `offset` plus multiples of that."""
        latest_start = codec.BLOCK - math.gcd(width, offset, codec.BLOCK)
        length = -(-(latest_start + width) // codec.BLOCK)
        with torch.accelerator.device_index(starts.device.index):
            runs = launches.expand_runs(*self.split(self.payload), starts // codec.BLOCK, length)
        if not latest_start:
            return runs.view(torch.int16)
        columns = (starts % codec.BLOCK)[:, None] + torch.arange(width, device=starts.device)
        return runs.view(torch.int16).gather(1, columns)

    def forward_to(self, address: int) -> None:
        """Has the CUDA graphs that expand it copy from this address instead. Nothing may be running."""
        payload = self.payload if self.source is None else self.source.bytes
        addresses = self.split(payload)[0].view(torch.int64).view(len(self._starts) - 1, -1)[:, 1]
        addresses.copy_(address + BLOCK_BYTES * torch.arange(len(addresses), device="cpu"))
