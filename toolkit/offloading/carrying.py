"""Carries weights to the homes that have been chosen for them, from the CPU or from another home."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.hub import tqdm

from fxpasses.runtime.host_memory import whole_pages
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.weights import Budget, Weight, weight_of

from . import compressing, moving
from .arranging import Home, Place
from .inventory import Entry
from .torch_identity import making_data_for, plain_alias
from .torch_subclasses import with_parts_mapped
from .torch_tensor import OffloadedTensor

# Less is pinned within a second.
_LONG_WORK_BYTES = 2**30
# Each frees the memory that a later one takes.
_ORDER_OF_MOVES: list[tuple[Place, Place]] = [
    ("pinned", "disk"),
    ("disk", "disk"),
    ("pinned", "pinned"),
    ("gpu", "disk"),
    ("gpu", "pinned"),
    ("gpu", "gpu"),
    ("pinned", "gpu"),
    ("disk", "gpu"),
    ("disk", "pinned"),
]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    is_shown = total >= _LONG_WORK_BYTES and sys.stderr is not None and sys.stderr.isatty()
    with tqdm(
        total=total, desc="Offloading", unit="B", unit_scale=True, leave=False, disable=not is_shown
    ) as bar:
        yield bar.update


@contextmanager
def _carrying(homes: dict[Entry, Home], device: torch.device) -> Iterator[Callable[[int], None]]:
    """Takes the disk's room and the ring before anything moves, and shows the progress."""
    runtime, total = pool_of(device).runtime, sum(entry.nbytes for entry in homes)
    to_disk = [_bytes_to_write(entry, home) for entry, home in homes.items() if home.place == "disk"]
    ring = runtime.ring(device) if to_disk else None
    with runtime.disk.reserved(sum(map(whole_pages, to_disk))), _progress(total) as advance:
        yield advance
    del ring


def _bytes_to_write(entry: Entry, home: Home) -> int:
    if home.is_compressed:
        return entry.compressed_bytes
    return 0 if moving.parked_memory(entry.tensors[0]) else entry.nbytes


@contextmanager
def arrivals(
    awaited: dict[Entry, Home], device: torch.device, budget: Budget
) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """For a move from the CPU: gives a function that takes each weight with no room to host memory.

    It leaves the others as they are. `awaited` is emptied, so that each original is freed once it is copied.
    """
    homes = {entry: home for entry, home in awaited.items() if home != Home("gpu")}
    # With the address, since the id of a tensor that has been freed may be another's by now.
    by_key = {_key(entry.tensors[0]): home for entry, home in homes.items()}
    by_key |= {
        _key(gradient): Home(home.place)
        for entry, home in homes.items()
        if (gradient := entry.tensors[0].grad) is not None and home.place != "gpu"
    }
    with _carrying(homes, device) as advance:
        homes.clear()
        awaited.clear()

        def arrive(part: torch.Tensor) -> torch.Tensor:
            if not part.is_cpu or (home := by_key.get(_key(part))) is None:
                return part
            with making_data_for(part):
                arrived = OffloadedTensor.over(_arrived(plain_alias(part), home, device, budget))
            advance(part.nbytes)
            return arrived

        def arrive_whole(tensor: torch.Tensor) -> torch.Tensor:
            # A quantized weight from our checkpoint says that it is on the GPU, while its parts are not.
            if tensor.is_cuda:
                return with_parts_mapped(tensor, lambda part: arrive(part).to(device), lambda part: part)
            return with_parts_mapped(tensor, arrive, lambda part: part.to(device))

        yield arrive_whole


def _arrived(tensor: torch.Tensor, home: Home, device: torch.device, budget: Budget) -> torch.Tensor:
    if (
        home.is_compressed
        and (made := compressing.compressed_from_the_cpu(tensor, device, budget, home.place)) is not None
    ):
        return made
    plain = moving.copied_to_the_host(tensor, device, budget, may_pin=home.place != "disk")
    if home.is_compressed and (weight := weight_of(plain)):
        weight.why_plain = compressing.WOULD_NOT_SHRINK
    return plain


def _key(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), moving.storage_of(tensor).data_ptr() if tensor.layout == torch.strided else 0


def home_of(entry: Entry) -> Home:
    host = entry.stored.host if entry.stored else None
    place: Place = "gpu" if host is None else "pinned" if host.is_pinned else "disk"
    return Home(place, is_compressed=entry.stored is not entry.weight)


def move_all(homes: dict[Entry, Home], device: torch.device, budget: Budget, within_the_host: bool) -> None:
    """Without `within_the_host`, none moves only to be pinned, or only to be on disk."""
    ways = {}
    for entry, new in homes.items():
        old = home_of(entry)
        is_needed = old.is_compressed != new.is_compressed or "gpu" in (old.place, new.place)
        if old != new and (within_the_host or is_needed):
            ways[entry] = _ORDER_OF_MOVES.index((old.place, new.place))
    moves = {entry: homes[entry] for entry in sorted(ways, key=ways.__getitem__)}
    with _carrying(moves, device) as advance:
        for entry, home in moves.items():
            weight = entry.weight
            if weight and moving.can_move(weight, holders := moving.holders_of(weight, entry.tensors)):
                _moved(weight, holders, home).place(budget, entry.name)
            advance(entry.nbytes)


def _moved(weight: Weight, holders: list[torch.Tensor], home: Home) -> Weight:
    if home.is_compressed:
        if moved := compressing.compress(weight, holders, OffloadedTensor, home.place):
            return moved
        weight.why_plain, weight.budget.is_outdated = compressing.WOULD_NOT_SHRINK, True
        if weight.host or home.place == "gpu":
            return weight
    move = moving.move_within_the_host if weight.host and home.place != "gpu" else moving.move
    return move(weight, holders, OffloadedTensor, may_pin=home.place != "disk")
