"""The bytes that a Triton kernel really loads and stores."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

# The address and the size of a storage.
Span = tuple[int, int]


class Extent(NamedTuple):
    """Memory that is touched, laid out as a tensor is."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_write: bool


class Footprints:
    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = set(spans)
        self._touched: dict[tuple[Span, int, bool], np.ndarray] = {}

    def touch(self, addresses: np.ndarray, itemsize: int, is_write: bool) -> bool:
        """False if the addresses are not within one of the kernel's tensors."""
        if not addresses.size:
            return True
        low, high = int(addresses.min()), int(addresses.max()) + itemsize
        span = next((span for span in self._spans if span[0] <= low and high <= sum(span)), None)
        if span is None:
            return False
        key = (span, itemsize, is_write)
        if key not in self._touched:
            self._touched[key] = np.zeros(span[1] // itemsize, dtype=bool)
        self._touched[key][(addresses - np.uint64(span[0])) // np.uint64(itemsize)] = True
        return True

    def extents(self) -> Iterator[tuple[Span, Extent]]:
        for (span, itemsize, is_write), mask in self._touched.items():
            for first, shape, strides in _runs(mask):
                yield span, Extent(span[0] + first * itemsize, itemsize, shape, strides, is_write)


def _runs(mask: np.ndarray) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    steps = np.unique(np.diff(starts))
    if len(np.unique(lengths)) == len(steps) == 1:
        return [(int(starts[0]), (len(starts), int(lengths[0])), (int(steps[0]), 1))]
    return [(start, (length,), (1,)) for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)]
