"""The bytes of a storage that a strided view covers."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

_BASE_ADDRESS = 1 << 12
_NO_PERIOD = 1 << 64


class Region(NamedTuple):
    start: int
    stop: int
    # (size, stride in bytes) of each dimension; empty when every byte from start to stop is covered.
    dims: tuple[tuple[int, int], ...] = ()

    def overlaps(self, other: "Region") -> bool:
        if self.start >= other.stop or other.start >= self.stop:
            return False
        if self == other or not (self.dims or other.dims):
            return True
        # numpy solves this exactly from the strides alone, and reads no element.
        return bool(np.shares_memory(np.asarray(self._as_array()), np.asarray(other._as_array())))

    def _as_array(self) -> object:
        shape, strides = zip(*(self.dims or [(self.stop - self.start, 1)]), strict=True)
        data = (_BASE_ADDRESS + self.start, True)
        return _Addresses({"version": 3, "typestr": "|u1", "shape": shape, "strides": strides, "data": data})


class _Addresses:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface


def region_of(tensor: torch.Tensor) -> Region:
    itemsize = tensor.element_size()
    start = int(tensor.storage_offset()) * itemsize
    if tensor.is_contiguous():
        return Region(start, start + tensor.numel() * itemsize)
    return strided_region(start, itemsize, tensor.shape, tensor.stride())


def strided_region(start: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]) -> Region:
    """`start` is in bytes, and `strides` are in elements."""
    run = itemsize
    dims: list[tuple[int, int]] = []
    for step, size in sorted((step * itemsize, size) for size, step in zip(shape, strides, strict=True)):
        if step == run and not dims:
            run *= size
        elif size > 1 and step:
            dims.append((size, step))
    last = start + sum((size - 1) * step for size, step in dims)
    return Region(start, last + run, (*dims, (run, 1)) if dims else ())


class RegionIndex:
    """Finds the regions that may overlap a given one, without going through them all.

    Columns of a matrix span each other, but lie apart once addresses are taken modulo the row's stride.
    So regions are grouped by such a period and by their width within it, and sorted by their place in it.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int], list[tuple[int, Region]]] = defaultdict(list)

    def add(self, region: Region, span: int) -> None:
        """`span` is the number of bytes over which all the regions are spread."""
        periods = [_NO_PERIOD, *(step for _, step in region.dims)]
        period = max(periods, key=lambda each: min(each, span) / _width(region, each))
        widest = 1 << (_width(region, period) - 1).bit_length()
        bisect.insort(self._groups[period, widest], (region.start % period, region))

    def near(self, region: Region) -> Iterator[Region]:
        for (period, widest), entries in self._groups.items():
            low = (region.start - widest + 1) % period
            high = low + min(widest - 1 + _width(region, period), period)
            for start, stop in ((low, high), (0, high - period)):
                first, last = (bisect.bisect_left(entries, (place,)) for place in (start, stop))
                yield from (entry for _, entry in entries[first:last])


def _width(region: Region, period: int) -> int:
    """Of the range that holds all its addresses, modulo `period`."""
    if not region.dims:
        return region.stop - region.start
    return 1 + sum((size - 1) * step for size, step in region.dims if step % period)
