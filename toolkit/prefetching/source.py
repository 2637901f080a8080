"""Asks a loader for its batches, and knows whether the next may be asked for early."""

from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

from . import traces
from .torch_data_loaders import can_be_held_back, gives_new_batches


class Source:
    """One epoch of a loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.iterator: Iterator[Any] = iter(loader)
        self.is_one_pass = traces.is_one_pass(loader)
        self.has_new_batches = gives_new_batches(loader)
        is_stored = type(loader) in (list, tuple)
        self.may_refill = not (is_stored or self.has_new_batches)
        self.is_resumable = hasattr(loader, "state_dict") and can_be_held_back(loader, self.iterator)
        self._fetched = 0
        # None until a fetch has shown it.
        self._leaves_no_trace: bool | None = True if is_stored else None
        # accelerate sets that attribute as it gives the last batch, and ends an accumulation by it.
        is_watched = hasattr(loader, "end_of_dataloader") or hasattr(loader, "state_dict")
        if not self.is_resumable and (is_watched or traces.reads_a_resumable_loader(loader)):
            self._leaves_no_trace = False
        self._length = None
        if isinstance(loader, Sized) and not (is_stored or self.is_one_pass):
            with suppress(TypeError, NotImplementedError):
                self._length = len(loader)

    @property
    def may_run_ahead(self) -> bool:
        """Not to the last batch, after which a loader may count its epoch or shuffle."""
        return bool(self._leaves_no_trace) and (self._length is None or self._fetched + 1 < self._length)

    def fetch(self) -> Any:
        self._fetched += 1
        if self._leaves_no_trace is not None:
            return next(self.iterator)
        own, random = self._own_state(), traces.random_state()
        batch = next(self.iterator)
        if own is None or own != self._own_state():
            self._leaves_no_trace = False
        elif random == traces.random_state():
            self._leaves_no_trace = True
        elif self._fetched > 1:  # the first may draw the seed of a shuffle
            self._leaves_no_trace = False
        return batch

    def _own_state(self) -> list[Any] | None:
        try:
            # What is fetched early from a single pass is kept for whoever goes on with it.
            return [] if self.is_one_pass else traces.own_state(self.loader)
        except traces.HiddenStateError:
            return None
