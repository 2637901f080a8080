"""The store of a block in a file of ours. The system may keep it in RAM, but can always take that back."""

import itertools
import mmap
from collections.abc import Iterable, Sequence

import torch

from fxpasses.runtime.driver import Driver
from fxpasses.runtime.planning.items import Home

from .disk import Disk, Original
from .ring import Ring, Source
from .store import HostStore, Piece, Store, named_storage, whole_pages

_numbers = itertools.count()


class FileStore(HostStore):
    home = Home("disk")

    def __init__(
        self, nbytes: int, device: torch.device, driver: Driver, disk: Disk, ring: Ring | None, skew: int = 0
    ) -> None:
        """Its bytes start `skew` bytes into a page, as those of a file whose pages it shares do."""
        file, offset, pages = disk.take(whole_pages(skew + nbytes))
        self._skew, pages = skew, pages[skew:]
        with torch.inference_mode(False):
            super().__init__(named_storage(nbytes, device, driver), device, torch.from_numpy(pages[:nbytes]))
        # With none, uploads are pageable copies from the file's mapping.
        self.ring = ring
        self.source = Source(file, offset, skew + nbytes, next(_numbers))

    def upload(self, pieces: Sequence[Piece], upcoming: Iterable[Store] = ()) -> None:
        if self.ring is None:
            return super().upload(pieces)
        files = (each.payload for each in upcoming)
        pieces = [(target, self._skew + start) for target, start in pieces]
        self.ring.upload(self.source, pieces, (each.source for each in files if isinstance(each, FileStore)))

    def share(self, values: torch.Tensor, original: Original) -> None:
        """Gets the values by a reflink of the whole pages among them, and writes only the rest."""
        path, offset = original
        head = -offset % mmap.PAGESIZE
        shared = (self.nbytes - head) // mmap.PAGESIZE * mmap.PAGESIZE
        shared *= self.source.file.share(
            self.source.offset + self._skew + head, (path, offset + head), shared
        )
        self.write(values[:head])
        self.write(values[head + shared :], head + shared)

    def write(self, source: torch.Tensor, start: int = 0) -> None:
        # What the ring has read ahead is of the old version.
        self.source = self.source._replace(version=self.source.version + 1)
        if source.is_cpu:
            self.source.file.write(self.source.offset + self._skew + start, memoryview(source.numpy()))  # type: ignore[arg-type]
        else:
            super().write(source, start)
