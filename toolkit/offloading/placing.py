"""Puts each weight of a model where the plan for its budget wants it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.hub import tqdm

from fxpasses.runtime.experts.cache import ExpertCache
from fxpasses.runtime.placement import Kind, Plan, plan, workspace_bytes
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.weights import Budget, Weight, WeightBudgetWarning, weight_of

from . import gradients, moving
from .inventory import Entry, entries_of
from .torch_identity import can_change_class, change_class, is_offloaded, making_data_for, plain_alias
from .torch_subclasses import with_parts_mapped
from .torch_tensor import OffloadedTensor

# Less is pinned within a second.
_LONG_WORK_BYTES = 2**30
# What training adds to a weight, in its own size: a gradient and Adam's state, and at most, with temporaries.
_USUAL_TRAINING, _MOST_TRAINING = 3, 7


@contextmanager
def _progress(entries: list[Entry]) -> Iterator[Callable[[int], None]]:
    total = sum(entry.nbytes for entry in entries)
    is_shown = total >= _LONG_WORK_BYTES and sys.stderr is not None and sys.stderr.isatty()
    with tqdm(
        total=total, desc="Offloading", unit="B", unit_scale=True, leave=False, disable=not is_shown
    ) as bar:
        yield bar.update


@contextmanager
def arrivals(
    model: nn.Module, device: torch.device, budget: Budget
) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """For a move from the CPU: gives a function that takes each weight with no room to host memory.

    It leaves the others as they are.
    """
    entries = entries_of(model, device, budget.limit, with_cpu=True)
    chosen = _divide(budget, entries)
    staying = [
        entry for at, entry in enumerate(entries) if at not in chosen.resident and entry.tensors[0].is_cpu
    ]
    gradients_too = (entry.tensors[0].grad for entry in staying)
    # With the address, since the id of a tensor that has been freed may be another's by now.
    wanted = {
        _key(tensor)
        for tensor in (*(entry.tensors[0] for entry in staying), *gradients_too)
        if tensor is not None
    }
    pool_of(device).runtime.measure_host(about_to_be_freed=sum(entry.nbytes for entry in staying))
    with _progress(staying) as advance:
        del entries, staying, gradients_too

        def arrive(part: torch.Tensor) -> torch.Tensor:
            if not part.is_cpu or _key(part) not in wanted:
                return part
            with making_data_for(part):
                arrived = OffloadedTensor.over(moving.copied_to_the_host(part, device, budget))
            advance(part.nbytes)
            return arrived

        def arrive_whole(tensor: torch.Tensor) -> torch.Tensor:
            # A quantized weight from our checkpoint says that it is on the GPU, while its parts are not.
            if tensor.is_cuda:
                return with_parts_mapped(tensor, lambda part: arrive(part).to(device), lambda part: part)
            return with_parts_mapped(tensor, arrive, lambda part: part.to(device))

        yield arrive_whole


def _divide(budget: Budget, entries: list[Entry]) -> Plan:
    """Sets the budget's window and workspace, and chooses the weights that get the rest."""
    items = [entry.item for entry in entries]
    trained = [entry for entry in entries if entry.is_trained]
    budget.is_tight = bool(trained) and _bytes_in_training(entries, _MOST_TRAINING) > budget.limit
    budget.workspace = for_adapters = 0
    if budget.is_training and budget.is_tight:
        sizes = [entry.nbytes for entry in trained]
        budget.workspace = workspace_bytes(items, sizes, budget.limit, budget.least_workspace)
        # Small weights' gradients and state would cost the link mostly latency.
        small = _USUAL_TRAINING * sum(entry.nbytes for entry in trained if entry.kind is Kind.SMALL)
        for_adapters = workspace_bytes(
            items, [], budget.limit - budget.workspace, min(small, budget.limit // 4)
        )
    chosen = plan(items, budget.limit - budget.workspace - for_adapters, budget.least_window)
    budget.window = chosen.window
    return chosen


def _bytes_in_training(entries: list[Entry], factor: int) -> int:
    return sum(entry.nbytes * (1 + factor * entry.is_trained) for entry in entries)


def _key(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), moving.storage_of(tensor).data_ptr() if tensor.layout == torch.strided else 0


def place(model: nn.Module, device: torch.device, budget: Budget, *, takes_over: bool = False) -> list[Entry]:
    """Places the weights that are on the device, and gives those that stay there only since they cannot move.

    One that another offloaded model shares stays that model's, unless this one `takes_over`.
    """
    entries = [
        each
        for each in entries_of(model, device, budget.limit)
        if takes_over or not _is_foreign(each, budget)
    ]
    total = sum(entry.nbytes for entry in entries)
    fits = (_bytes_in_training(entries, _MOST_TRAINING) if budget.is_training else total) <= budget.limit
    pool_of(device).finish_updates()
    stuck = []
    for entry in entries:
        if entry.kind is Kind.FIXED:
            continue
        weight = weight_of(entry.tensors[0]) or Weight(moving.storage_of(entry.tensors[0]), budget)
        weight.place(budget, entry.name)
        if not (fits or weight.host or moving.can_move(weight, moving.holders_of(weight, entry.tensors))):
            stuck += [entry] * (entry.kind is not Kind.SMALL)
            entry.kind = Kind.FIXED
    chosen = _divide(budget, entries)
    pool_of(device).reset_uploads()
    movable = [
        (entry, at in chosen.resident) for at, entry in enumerate(entries) if entry.kind is not Kind.FIXED
    ]
    leaving = [entry for entry, stays in movable if not stays and not _weight(entry).host]
    coming = [entry for entry, stays in movable if stays and _weight(entry).host]
    slots = {entries[at]: count for at, count in chosen.slots}
    _drop_other_caches([entry for entry, _ in movable], slots)
    with _progress(leaving + coming) as advance:
        for entry in leaving + coming:
            holders = moving.holders_of(weight := _weight(entry), entry.tensors)
            if moving.can_move(weight, holders):
                moving.move(weight, holders, OffloadedTensor).place(budget, entry.name)
            advance(entry.nbytes)
    _make_caches(slots, device)
    # A resident matrix looks offloaded too, so that all the blocks of a model share one compile.
    # Where only experts have left, no block differs, and plain tensors cost the host less.
    gone = {entry.kind for entry, _ in movable if _weight(entry).host}
    are_alike = not gone or (bool(slots) and Kind.MATRIX not in gone)
    # Only an offloaded tensor hears of a new optimizer, or has its gradient leave a compiled backward.
    spills = budget.may_train and _bytes_in_training(entries, _USUAL_TRAINING) > budget.limit
    # Counting the frozen ones too, which may be unfrozen later.
    could_spill = total * (1 + _MOST_TRAINING) > budget.limit
    for entry, _ in movable:
        is_plain = entry.kind is Kind.SMALL or (are_alike and not (spills and entry.is_trained))
        _give_class(entry, bool(_weight(entry).host) or not is_plain)
        for tensor in entry.tensors:
            if isinstance(tensor, nn.Parameter):
                (gradients.park_gradients_of if could_spill else gradients.leave_gradients_of)(tensor)
    on_the_host = [host for entry, _ in movable if (host := _weight(entry).host)]
    _note_pinning(budget, sum(host.page_bytes for host in on_the_host if not host.is_pinned), device)
    budget.spare.clear()
    budget.is_outdated = False
    return stuck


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
    weight = None if entry.kind is Kind.FIXED else weight_of(entry.tensors[0])
    if weight is None or weight.budget is budget or not weight.name:
        return False
    keeper = weight.budget.keeper()
    return keeper is not None and keeper.model is not None


def _give_class(entry: Entry, looks_offloaded: bool) -> None:
    for tensor in entry.tensors:
        if is_offloaded(tensor) != looks_offloaded and can_change_class(tensor):
            change_class(tensor, OffloadedTensor if looks_offloaded else torch.Tensor, plain_alias(tensor))


def _note_pinning(budget: Budget, unpinned_bytes: int, device: torch.device) -> None:
    runtime = pool_of(device).runtime
    is_as_asked = budget.pin_limit is not None and runtime.pins.nbytes + unpinned_bytes > runtime.pin_limit
    if unpinned_bytes and budget.is_pinned and not is_as_asked:
        message = (
            f"{unpinned_bytes:,} bytes of offloaded weights could not be pinned, so they upload several "
            f"times slower. {runtime.pins.nbytes:,} are pinned, and max_pinned_bytes is {runtime.pin_limit:,}"
        )
        warnings.warn(message, WeightBudgetWarning, stacklevel=1)
    budget.is_pinned = not unpinned_bytes
