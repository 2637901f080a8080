"""The calls that only Linux has. Each function is still right where its call is missing, as on Windows."""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy

_MADV_POPULATE_WRITE, _FICLONERANGE = 23, 0x4020940D
# The bits of an entry of /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (numpy.uint64(1 << bit) for bit in (63, 62, 61))


def private_mapping(nbytes: int) -> mmap.mmap:
    """Maps memory that no forked child shares."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, nbytes)


def advise(mapping: mmap.mmap, advice: str, *span: int) -> None:
    """Calls `madvise`, for advice that may go unheeded: a kernel may be built without it."""
    with suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, f"MADV_{advice}"), *span)


def populate(address: int, nbytes: int) -> None:
    """Faults pages in, from Linux 5.14. `mmap`'s own method would keep the GIL."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_POPULATE_WRITE)


def allocate(descriptor: int, offset: int, nbytes: int) -> None:
    """Takes the disk's room for a part of a file. Windows does so when the file gets its size."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, nbytes)


def write_at(descriptor: int, mapping: mmap.mmap, offset: int, values: memoryview) -> int:
    """Writes to a file that has this mapping, from any thread. Returns how many bytes it wrote."""
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, values, offset)
    numpy.frombuffer(mapping, numpy.uint8, len(values), offset)[:] = values
    return len(values)


def read_at(descriptor: int, mapping: mmap.mmap, offset: int, target: memoryview) -> int:
    """Reads from a file that has this mapping, from any thread. Returns how many bytes it read."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [target], offset)
    numpy.asarray(target)[:] = numpy.frombuffer(mapping, numpy.uint8, len(target), offset)
    return len(target)


def opened_directly(descriptor: int) -> int:
    """Opens the file again, for reads that skip the page cache."""
    if not (hasattr(os, "O_DIRECT") and hasattr(os, "preadv")):
        raise OSError("this system has no direct reads")
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)


def file_behind(address: int, nbytes: int) -> tuple[Path, int] | None:
    """Returns the file that this memory maps, and the offset in it. None if any page may differ from it."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, _, offset, _, inode, *name = line.split(maxsplit=5)
            start, stop = (int(each, 16) for each in span.split(b"-"))
            if start <= address and address + nbytes <= stop and int(inode):
                path = Path(os.fsdecode(name[0]))
                is_the_same = path.stat().st_ino == int(inode) and not _is_written(address, nbytes)
                return (path, int(offset, 16) + address - start) if is_the_same else None
    return None


def _is_written(address: int, nbytes: int) -> bool:
    """A write to a private mapping gives it a page of its own."""
    first, end = address // mmap.PAGESIZE, -(-(address + nbytes) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(8 * first)
        pages = numpy.frombuffer(file.read(8 * (end - first)), numpy.uint64)
    is_its_own = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _OF_A_FILE == 0)
    return len(pages) < end - first or bool(is_its_own.any())


def reflink(source: Path, source_offset: int, descriptor: int, offset: int, nbytes: int) -> bool:
    """Has a file share these whole pages of another, until either is written. Tells whether that worked."""
    try:
        with source.open("rb") as file:
            _ioctl()(
                descriptor, _FICLONERANGE, struct.pack("qQQQ", file.fileno(), source_offset, nbytes, offset)
            )
    except (ImportError, OSError):
        return False
    return True


def _ioctl() -> Callable[..., object]:
    import fcntl

    return fcntl.ioctl
