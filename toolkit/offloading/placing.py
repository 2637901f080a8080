"""Puts each weight of a model where the plan for its budget wants it."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from fxpasses.runtime.compression.converting import USED_OTHERWISE
from fxpasses.runtime.compression.memory import CompressedMemory
from fxpasses.runtime.experts.cache import ExpertCache
from fxpasses.runtime.host_memory import HostMemory
from fxpasses.runtime.placement import Kind
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.read_ahead import DiskMemory
from fxpasses.runtime.torch_storages import bytes_of
from fxpasses.runtime.weights import Budget, Weight, WeightBudgetWarning, weight_of

from . import gradients, moving
from .arranging import MOST_TRAINING, USUAL_TRAINING, Home, arrange, bytes_in_training
from .carrying import move_all
from .inventory import Entry, entries_of
from .torch_identity import can_change_class, change_class, is_offloaded, plain_alias
from .torch_tensor import OffloadedTensor


class Placed(NamedTuple):
    # Those that stay on the GPU only since they cannot move.
    stuck: list[Entry]
    # Where the weights that are still on the CPU are to go.
    awaited: dict[Entry, Home]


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
    move_all({entry: homes[entry] for entry in movable}, device, budget, takes_over or is_redivided)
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
