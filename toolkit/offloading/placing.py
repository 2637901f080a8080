"""Puts each weight of a model where the plan for its budget wants it."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torch.hub import tqdm

from fxpasses.runtime.compression.converting import USED_OTHERWISE
from fxpasses.runtime.compression.memory import CompressedMemory
from fxpasses.runtime.experts.cache import ExpertCache
from fxpasses.runtime.host_memory import HostMemory, whole_pages
from fxpasses.runtime.placement import Kind
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.read_ahead import DiskMemory
from fxpasses.runtime.torch_storages import bytes_of
from fxpasses.runtime.weights import Budget, Weight, WeightBudgetWarning, weight_of

from . import compressing, gradients, moving
from .arranging import MOST_TRAINING, USUAL_TRAINING, Home, Place, arrange, bytes_in_training
from .inventory import Entry, entries_of
from .torch_identity import can_change_class, change_class, is_offloaded, making_data_for, plain_alias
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


class Placed(NamedTuple):
    # Those that stay on the GPU only since they cannot move.
    stuck: list[Entry]
    # Where the weights that are still on the CPU are to go.
    awaited: dict[Entry, Home]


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


def place(
    model: nn.Module,
    device: torch.device,
    budget: Budget,
    *,
    takes_over: bool = False,
    arriving: Sequence[nn.Module] = (),
) -> Placed:
    """Places the weights that are on the device, and leaves room for the CPU's of the `arriving` modules.

    One that another offloaded model shares stays that model's, unless this one `takes_over`.
    """
    pool, coming = pool_of(device), {id(module) for each in arriving for module in each.modules()}
    entries = [
        each
        for each in entries_of(model, device, budget.limit, with_cpu=bool(arriving))
        if (takes_over or not _is_foreign(each, budget))
        and (each.tensors[0].is_cuda or any(id(slot.module) in coming for slot in each.slots))
    ]
    present = [entry for entry in entries if entry.tensors[0].is_cuda]
    pool.add(budget)
    pool.finish_updates()
    stuck = _count_in(present, budget, bytes_in_training(entries, MOST_TRAINING * budget.is_training))
    if arriving:
        pool.runtime.measure_host(about_to_be_freed=sum(map(_bytes_in_ram, entries)))
    homes, slots = arrange(entries, budget, pool)
    pool.reset_uploads()
    movable = [entry for entry in present if entry.kind is not Kind.FIXED]
    slots = {entry: count for entry, count in slots.items() if entry.tensors[0].is_cuda}
    _drop_other_caches(movable, slots)
    # Moving between the disk and pinned memory is slow, and only worth it for another division of the work.
    hot_parts = [part for part in budget.residency.parts.values() if part.is_hot]
    is_redivided, budget.residency.placed_as_hot = hot_parts != budget.residency.placed_as_hot, hot_parts
    budget.is_outdated = False
    _move({entry: homes[entry] for entry in movable}, device, budget, takes_over or is_redivided)
    _make_caches(slots, device)
    _tell_of_the_plan(movable, budget)
    if not arriving:
        _give_classes(entries, movable, budget, has_caches=bool(slots))
        _note_disk(
            budget, [host for entry in movable if entry.stored and (host := entry.stored.host)], device
        )
    budget.spare.clear()
    return Placed(stuck, {entry: homes[entry] for entry in entries if entry.tensors[0].is_cpu})


def _count_in(entries: list[Entry], budget: Budget, needed_bytes: int) -> list[Entry]:
    """Makes the weights the budget's. Gives those that might have to leave the GPU, and cannot."""
    stuck = []
    for entry in entries:
        if entry.kind is Kind.FIXED:
            continue
        weight = entry.weight or Weight(moving.storage_of(entry.tensors[0]), budget)
        if weight.budget is not budget and weight.why_plain == USED_OTHERWISE:
            weight.why_plain = ""
        weight.place(budget, entry.name)
        may_stay = needed_bytes <= budget.limit or weight.host
        if not (may_stay or moving.can_move(weight, moving.holders_of(weight, entry.tensors))):
            stuck += [entry] * (entry.kind is not Kind.SMALL)
            entry.kind = Kind.FIXED
    return stuck


def _bytes_in_ram(entry: Entry) -> int:
    """Those that copying a CPU tensor frees. A mapping of a file cannot be resized, and frees none."""
    tensor = entry.tensors[0]
    is_freed = entry.kind is not Kind.FIXED and tensor.is_cpu and moving.storage_of(tensor).resizable()
    return entry.nbytes * is_freed


def home_of(entry: Entry) -> Home:
    host = entry.stored and entry.stored.host
    return Home(
        "gpu" if host is None else "pinned" if host.is_pinned else "disk", entry.stored is not entry.weight
    )


def _move(homes: dict[Entry, Home], device: torch.device, budget: Budget, within_the_host: bool) -> None:
    ways = {}
    for entry, new in homes.items():
        is_of_tiers = (old := home_of(entry)).is_compressed == new.is_compressed and "gpu" not in (
            old.place,
            new.place,
        )
        if old != new and (within_the_host or not is_of_tiers):
            ways[entry] = _ORDER_OF_MOVES.index((old.place, new.place))
    moves = {entry: homes[entry] for entry in sorted(ways, key=ways.__getitem__)}
    with _carrying(moves, device) as advance:
        for entry, home in moves.items():
            holders = moving.holders_of(weight := _weight(entry), entry.tensors)
            if moving.can_move(weight, holders):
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


def _tell_of_the_plan(entries: list[Entry], budget: Budget) -> None:
    """Tells each compressed weight who expands it, and each part which uploads it may retain."""
    for part in budget.residency.parts.values():
        part.matrices = {}
    for entry in entries:
        uploaded = weight = _weight(entry)
        if isinstance(weight.host, CompressedMemory) and weight.payload:
            weight.host.is_expanded_by_its_reader = entry.is_packed or weight.payload.host is None
            uploaded = weight.payload if weight.host.is_expanded_by_its_reader else weight
        if entry.part and entry.kind is Kind.MATRIX:
            uploaded.part, entry.part.matrices[uploaded.number] = entry.part, uploaded.nbytes


def _give_classes(entries: list[Entry], movable: list[Entry], budget: Budget, *, has_caches: bool) -> None:
    # A resident matrix looks offloaded too, so that all the blocks of a model share one compile.
    # Where only experts have left, no block differs, and plain tensors cost the host less.
    gone = {entry.kind for entry in movable if _weight(entry).host}
    are_alike = not gone or (has_caches and Kind.MATRIX not in gone)
    # Only an offloaded tensor hears of a new optimizer, or has its gradient leave a compiled backward.
    spills = budget.may_train and bytes_in_training(entries, USUAL_TRAINING) > budget.limit
    # Counting the frozen ones too, which may be unfrozen later.
    could_spill = sum(entry.nbytes for entry in entries) * (1 + MOST_TRAINING) > budget.limit
    for entry in movable:
        is_plain = entry.kind is Kind.SMALL or (are_alike and not (spills and entry.is_trained))
        _give_class(entry, bool(_weight(entry).host) or not is_plain)
        for tensor in entry.tensors:
            if isinstance(tensor, nn.Parameter):
                (gradients.park_gradients_of if could_spill else gradients.leave_gradients_of)(tensor)


def keep_what_is_retained(model: nn.Module, device: torch.device, budget: Budget) -> None:
    """For the capture of a CUDA graph, which cannot use an upload that may go: each becomes its weight."""
    window = pool_of(device).last_window
    retained = dict(window.retained(budget)) if window else {}
    pool_of(device).reset_uploads()
    budget.note_graph()
    for entry in entries_of(model, device, budget.limit):
        for weight in {entry.weight, entry.stored}:
            upload = weight and retained.get(weight.number)
            if weight and upload and upload.is_current_for(weight) and weight.is_trusted:
                _settle(entry, upload.storage, is_the_payload=weight is not entry.weight)
    budget.window = min(budget.window, max(budget.window + budget.free_bytes, 0))


def _settle(entry: Entry, storage: torch.UntypedStorage, *, is_the_payload: bool) -> None:
    holders = moving.holders_of(weight := _weight(entry), entry.tensors)
    if moving.can_move(weight, holders):
        Weight(storage, weight.budget).place(weight.budget, entry.name)
        if is_the_payload and isinstance(weight.host, CompressedMemory):
            weight.host.payload, weight.host.source = bytes_of(storage, holders[0].device), None
            weight.host.is_pinned = True
        else:
            moving.rebind(weight, holders, OffloadedTensor, storage)


def _drop_other_caches(entries: list[Entry], slots: dict[Entry, int]) -> None:
    """Before anything takes their room. One that a CUDA graph uses stays as it is."""
    for entry in entries:
        weight = _weight(entry)
        if (cache := weight.cache) and not cache.is_captured:
            if entry not in slots or entry.expert_count != cache.expert_count:
                cache.resize(0)
                weight.cache = None
            elif slots[entry] != cache.slot_count:
                cache.resize(0)


def _make_caches(slots: dict[Entry, int], device: torch.device) -> None:
    for entry, count in slots.items():
        if (weight := _weight(entry)).host:
            cache = weight.cache = weight.cache or ExpertCache(weight, entry.expert_count, device)
            if count != cache.slot_count and not cache.is_captured:
                cache.resize(count)


def _weight(entry: Entry) -> Weight:
    weight = weight_of(entry.tensors[0])
    assert weight
    return weight


def _is_foreign(entry: Entry, budget: Budget) -> bool:
    weight = entry.weight
    return weight is not None and weight.budget is not budget and bool(weight.name and weight.budget.keepers)


def _give_class(entry: Entry, looks_offloaded: bool) -> None:
    for tensor in entry.tensors:
        if is_offloaded(tensor) != looks_offloaded and can_change_class(tensor):
            change_class(tensor, OffloadedTensor if looks_offloaded else torch.Tensor, plain_alias(tensor))


def _note_disk(budget: Budget, memories: list[HostMemory], device: torch.device) -> None:
    runtime, on_disk = pool_of(device).runtime, [each for each in memories if isinstance(each, DiskMemory)]
    # The ring may have had no room when they were made.
    ring = runtime.ring(device) if on_disk else None
    for memory in on_disk:
        memory.join(ring)
    nbytes = sum(memory.page_bytes for memory in on_disk)
    is_as_asked = budget.pin_limit is not None and runtime.pins.nbytes + nbytes > runtime.pin_limit
    if nbytes and budget.is_pinned and not is_as_asked:
        message = (
            f"{nbytes:,} bytes of offloaded weights could not be pinned, so they are read from a file in "
            f"{on_disk[0].file.folder}. {runtime.pins.nbytes:,} are pinned, and max_pinned_bytes is "
            f"{runtime.pin_limit:,}"
        )
        warnings.warn(message, WeightBudgetWarning, stacklevel=1)
    budget.is_pinned = not nbytes
