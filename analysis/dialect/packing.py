"""Many small tensors in one buffer, and back.

The buffer is a row of sections, each of one dtype. Every tensor starts on a 16-byte boundary.
"""

from collections.abc import Iterator
from typing import Any

import torch

from .op import Op, Sizes, Tensor, Viewed

ALIGNMENT = 16


def buffer_bytes(tensors: int, payload_bytes: Any) -> Any:
    """Enough for any padding, with only one rounding, since the sizes may be symbolic.

    Some of torch's ops take a tensor only if its storage holds a whole number of its elements.
    """
    return (payload_bytes // ALIGNMENT + tensors) * ALIGNMENT


def _fake_pack(sources: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    payload_bytes = torch.sym_sum([source.numel() * source.itemsize for source in sources])
    return sources[0].new_empty(buffer_bytes(len(sources), payload_bytes), dtype=torch.uint8)


def _fake_unpack(
    buffer: torch.Tensor, sizes: list[Any], counts: list[int], dtypes: list[str], copied: Any
) -> list[torch.Tensor]:
    # Not as views: their offsets would be sums over all the sizes before, which only the run works out.
    kinds = [getattr(torch, name) for name, count in zip(dtypes, counts, strict=True) for _ in range(count)]
    steps = [ALIGNMENT // dtype.itemsize for dtype in kinds]
    return [
        buffer.new_empty((size + step - 1) // step * step, dtype=dtype)
        for size, step, dtype in zip(sizes, steps, kinds, strict=True)
    ]


def _fake_join(sources: list[torch.Tensor], dim: int, *rest: Any) -> torch.Tensor:
    shape: list[Any] = list(sources[0].shape)
    shape[dim] = torch.sym_sum([source.shape[dim] for source in sources])
    return sources[0].new_empty(shape)


class Join(Op, name="join", returns="Tensor", fake=_fake_join):
    """`torch.cat` of host tensors, into contiguous pinned memory. The last three are as in `Pack`."""

    sources: list[Tensor]
    dim: int
    # The result's size along `dim`, or 0 if only the run knows it.
    length: int
    gpu: torch.device
    are_ready: bool
    may_upload: bool


class Pack(Op, name="pack", returns="Tensor", fake=_fake_pack):
    """Flat tensors into one buffer of bytes, which on the host is pinned."""

    sources: list[Tensor]
    # How many tensors each section has.
    counts: list[int]
    gpu: torch.device
    # No download into a source is still queued.
    are_ready: bool
    # Nothing relies on the sources having been read on return. So if a download into one may still be
    # queued, each is uploaded behind it, and the result is on the GPU already.
    may_upload: bool = False

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if sum(self.counts) != len(self.sources):
            yield f"its sections hold {sum(self.counts)} tensors, and it has {len(self.sources)}"


class Unpack(Op, name="unpack", returns="Tensor(a)[]", fake=_fake_unpack):
    """Flat views, each with its padding. Those of a section that is `copied` get storage of their own."""

    buffer: Viewed
    sizes: Sizes
    counts: list[int]
    dtypes: list[str]
    copied: list[bool]

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if sum(self.counts) != len(self.sizes) or not len(self.counts) == len(self.dtypes) == len(
            self.copied
        ):
            yield "it needs a size for each tensor, and a count, a dtype and a flag for each section"
