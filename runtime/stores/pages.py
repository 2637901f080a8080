"""Maps host memory in the form that CUDA pins quickest: huge pages that are already there."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy

from . import linux

# Each thread's piece is a whole number of huge pages. More threads than this gain nothing.
_PIECE_BYTES, _MOST_THREADS = 2**25, 4


def new_pages(nbytes: int) -> mmap.mmap:
    """Maps memory for pinning. CUDA would fault its pages in on one thread, at a fifth of the rate."""
    mapping = linux.private_mapping(nbytes)
    # `fork` would copy pinned pages at once, for each of a DataLoader's workers.
    linux.advise(mapping, "DONTFORK")
    linux.advise(mapping, "HUGEPAGE")

    def populate(offset: int) -> None:
        linux.populate(address_of(mapping) + offset, min(_PIECE_BYTES, nbytes - offset))

    if nbytes <= _PIECE_BYTES:
        populate(0)
    else:
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            list(threads.map(populate, range(0, nbytes, _PIECE_BYTES)))
    return mapping


def address_of(mapping: mmap.mmap) -> int:
    return int(numpy.frombuffer(mapping, numpy.uint8).ctypes.data)
