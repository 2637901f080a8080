"""Keeps the weights past the limit on pinned memory in files of our own.

The files have no name, so nothing else can change them, and the system deletes them when the process ends.
"""

import itertools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
import psutil

from . import linux

FOLDER_VARIABLE = "FXPASSES_DISK_FOLDER"
_LEAST_SHARED_BYTES = 2**18
_IN_RAM = ("tmpfs", "ramfs", "devtmpfs", "/dev/zram", "/dev/ram")
# A file of the user's, and an offset in it.
Original = tuple[Path, int]


def folder() -> Path:
    """The one that the user has chosen, or else the first of the usual ones that is on a disk."""
    if chosen := os.environ.get(FOLDER_VARIABLE, "").strip():
        return Path(chosen).expanduser()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fxpasses")
    usual = Path(tempfile.gettempdir()), cache, Path("/var/tmp")
    if found := next((each for each in usual if not _is_in_ram(each)), None):
        return found
    raise OSError(
        f"the weights past max_pinned_bytes need a disk, but {', '.join(map(str, usual))} are in RAM. "
        f"Set {FOLDER_VARIABLE} to a folder on one"
    )


def _is_in_ram(path: Path) -> bool:
    mounts = [
        each for each in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(each.mountpoint)
    ]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return mount is not None and (mount.fstype.startswith(_IN_RAM) or mount.device.startswith(_IN_RAM))


@contextmanager
def _naming_the_folder(where: Path, nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"{error.strerror}: cannot keep {nbytes:,} bytes of offloaded weights in {where}. "
            f"Set {FOLDER_VARIABLE} to another folder, or raise max_pinned_bytes"
        )
        raise OSError(error.errno, message) from None


class DiskFile:
    """One file, mapped whole, of which each weight gets some pages. It is closed with the last of them."""

    def __init__(self, nbytes: int) -> None:
        self.folder, self.free_bytes, self._nbytes = folder(), nbytes, nbytes
        with _naming_the_folder(self.folder, nbytes):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                self._cached = self._direct = self._owned(os.dup(file.fileno()))
            os.ftruncate(self._cached, nbytes)
            self._mapping = mmap.mmap(self._cached, nbytes)
        # Not every file system can be read past the page cache.
        self.why_not_direct = ""
        try:
            self._direct = self._opened_directly()
        except OSError as error:
            self.why_not_direct = str(error)

    def _opened_directly(self) -> int:
        """Returns a descriptor that skips the page cache, once it has read a write that is still in there."""
        descriptor = self._owned(linux.opened_directly(self._cached))
        written, page = os.urandom(mmap.PAGESIZE), mmap.mmap(-1, mmap.PAGESIZE)
        self.write(0, memoryview(written))
        linux.read_at(descriptor, self._mapping, 0, memoryview(page))
        if page[:] != written:
            raise OSError("a direct read misses an earlier write")
        return descriptor

    def _owned(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def allocate(self, offset: int, nbytes: int) -> None:
        """Or a write to the mapping would kill the process when the disk is full."""
        with _naming_the_folder(self.folder, nbytes):
            linux.allocate(self._cached, offset, nbytes)

    def take(self, nbytes: int) -> tuple[int, numpy.ndarray]:
        """Gives the offset of some unused pages, and their mapping. They are freed when that is dropped."""
        self.allocate(offset := self._nbytes - self.free_bytes, nbytes)
        self.free_bytes -= nbytes
        pages = numpy.frombuffer(self._mapping, numpy.uint8, nbytes, offset)
        weakref.finalize(pages, self._free, offset, nbytes, os.getpid()).atexit = False
        return offset, pages

    def _free(self, offset: int, nbytes: int, process: int) -> None:
        # A forked child shares the file. And where it cannot have holes, they wait until it is closed.
        if os.getpid() == process and nbytes:
            linux.advise(self._mapping, "REMOVE", offset, nbytes)

    def free_the_rest(self) -> None:
        self._free(self._nbytes - self.free_bytes, self.free_bytes, os.getpid())

    def write(self, offset: int, values: memoryview) -> None:
        with _naming_the_folder(self.folder, len(values)):
            while values:
                count = linux.write_at(self._cached, self._mapping, offset, values)
                values, offset = values[count:], offset + count

    def share(self, offset: int, original: Original, nbytes: int) -> bool:
        """Makes these whole pages a reflink of the original's, and tells whether the file system could."""
        return linux.reflink(*original, self._cached, offset, nbytes)

    def read(self, offset: int, target: memoryview, *, is_cached: bool) -> None:
        """The offset, the target and its length must be whole pages."""
        with _naming_the_folder(self.folder, len(target)):
            descriptor = self._cached if is_cached else self._direct
            while target:
                if not (count := linux.read_at(descriptor, self._mapping, offset, target)):
                    raise OSError(None, "The file has been cut short")
                target, offset = target[count:], offset + count


class Disk:
    """All of the process's files. They are few, since each takes descriptors."""

    def __init__(self) -> None:
        self._newest: Callable[[], DiskFile | None] = lambda: None
        # The size of each piece in use, by a number that no other has.
        self._sizes: dict[int, int] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        # By our folder and the device of a user's file.
        self._has_reflinks: dict[tuple[Path, int], bool] = {}

    @property
    def piece_count(self) -> int:
        return len(self._sizes)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.copy().values())

    @contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        """Takes the room for the block's pieces at once, so that a full disk stops it before it starts."""
        if not nbytes:
            yield
            return
        file = DiskFile(nbytes)
        file.allocate(0, nbytes)
        self._newest = weakref.ref(file)
        try:
            yield
        finally:
            with self._lock:
                file.free_the_rest()

    def original_of(self, values: numpy.ndarray) -> Original | None:
        """Returns where these bytes are in a file, if ours can share its blocks."""
        if len(values) < _LEAST_SHARED_BYTES or not (
            found := linux.file_behind(values.ctypes.data, len(values))
        ):
            return None
        if (key := (folder(), found[0].stat().st_dev)) not in self._has_reflinks:
            self._has_reflinks[key] = DiskFile(mmap.PAGESIZE).share(0, (found[0], 0), mmap.PAGESIZE)
        return found if self._has_reflinks[key] else None

    def take(self, nbytes: int) -> tuple[DiskFile, int, numpy.ndarray]:
        """Gives a file, an offset in it and the mapping of `nbytes` from there, which must be whole pages."""
        with self._lock:
            file = self._newest()
            if file is None or file.free_bytes < nbytes:
                file = DiskFile(max(nbytes, self.nbytes))
                self._newest = weakref.ref(file)
            offset, pages = file.take(nbytes)
            self._sizes[number := next(self._numbers)] = nbytes
        weakref.finalize(pages, self._sizes.pop, number).atexit = False
        return file, offset, pages
