"""Chooses the place of each weight under a budget: the GPU, pinned memory or the disk."""

import re
from typing import Literal, NamedTuple

import torch
from torch import nn

from fxpasses.analysis.cost.devices import profile_of
from fxpasses.runtime.activations import ActivationRoom
from fxpasses.runtime.compression.converting import staging_bytes
from fxpasses.runtime.compression_choice import Workload
from fxpasses.runtime.host_memory import whole_pages
from fxpasses.runtime.placement import Kind, Plan, first_to_fit, plan, plan_by_use, workspace_bytes
from fxpasses.runtime.pool import Pool
from fxpasses.runtime.read_ahead import ring_bytes
from fxpasses.runtime.residency import Part
from fxpasses.runtime.weights import Budget

from .compressing import why_not
from .inventory import Entry
from .pipelines import size_of

Place = Literal["gpu", "pinned", "disk"]
# What training adds to a weight, in its own size: a gradient and Adam's state, and at most, with temporaries.
USUAL_TRAINING, MOST_TRAINING = 3, 7
_DENOISER = re.compile(r"transformer|unet|controlnet|denoiser", re.IGNORECASE)


class Home(NamedTuple):
    """Where a weight's bytes are, and in which form."""

    place: Place
    is_compressed: bool = False


class Arrangement(NamedTuple):
    homes: dict[Entry, Home]
    # How many experts each stack's cache holds.
    slots: dict[Entry, int]


def list_parts(budget: Budget, named: dict[nn.Module, str]) -> None:
    """Until their calls show otherwise, the denoisers among the parts are hot, or else the largest ones."""
    residency, sizes = budget.residency, {module: size for module in named if (size := size_of(module))}
    known = dict(residency.parts)
    residency.parts.clear()
    if len(sizes) > 1:
        residency.parts.update({module: known.get(module) or Part() for module in sizes})
    if not residency.has_judged:
        denoisers = [module for module in sizes if _DENOISER.search(named[module])]
        for module, part in residency.parts.items():
            part.is_hot = module in denoisers if denoisers else sizes[module] == max(sizes.values())


def arrange(entries: list[Entry], budget: Budget, pool: Pool) -> Arrangement:
    """Also divides the budget, among resident weights, the window, retained uploads and training."""
    owners = {
        id(each): part for top, part in reversed([*budget.residency.parts.items()]) for each in top.modules()
    }
    for entry in entries:
        entry.part = owners.get(id(entry.slots[0].module))
    limit = budget.limit - _set_aside_for_training(entries, budget)
    pin_room = (
        pool.runtime.pin_limit - pool.runtime.pins.nbytes + sum(entry.pinned_bytes for entry in entries)
    )
    compressed = _choose_compression(entries, limit, pin_room, budget, pool.device)
    limit -= budget.scratch
    budget.residency.start_over(room := _room_to_follow(entries, limit, budget))
    retained: set[Entry] = set()
    if room:
        budget.residency.activations = budget.residency.activations or ActivationRoom(
            pool.device, pool.runtime.driver
        )
        hot = [entry for entry in entries if entry.kind is Kind.MATRIX and entry.is_hot]
        chosen = plan([entry.item for entry in hot], room)
        retained = {hot[at] for at in chosen.resident}
        staying = (at for at, entry in enumerate(entries) if entry.kind in (Kind.FIXED, Kind.SMALL))
        chosen = Plan(frozenset(staying), chosen.window or _largest_matrix(entries))
    else:
        chosen = _fixed_plan(entries, limit, budget)
    budget.window = chosen.window
    leaving = [entry for at, entry in enumerate(entries) if at not in chosen.resident]
    sizes = {entry: entry.compressed_bytes if entry in compressed else entry.nbytes for entry in leaving}
    pinned = _to_pin(sizes, retained, pin_room, pool)
    homes = {entry: Home("gpu", entry.is_packed) for entry in entries}
    for entry in leaving:
        # Kernels cannot take rows from the disk, and the host cannot take them from a compressed table.
        is_looked_up = any(isinstance(slot.module, nn.Embedding) for slot in entry.slots)
        is_compressed = entry in compressed and (entry in pinned or not is_looked_up)
        homes[entry] = Home("pinned" if entry in pinned else "disk", is_compressed)
    return Arrangement(homes, {entries[at]: count for at, count in chosen.slots})


def bytes_in_training(entries: list[Entry], factor: int) -> int:
    return sum(entry.nbytes * (1 + factor * entry.is_trained) for entry in entries)


def _set_aside_for_training(entries: list[Entry], budget: Budget) -> int:
    items, trained = [entry.item for entry in entries], [entry for entry in entries if entry.is_trained]
    budget.is_tight = bool(trained) and bytes_in_training(entries, MOST_TRAINING) > budget.limit
    budget.workspace = 0
    if not (budget.is_training and budget.is_tight):
        return 0
    sizes = [entry.nbytes for entry in trained]
    budget.workspace = workspace_bytes(items, sizes, budget.limit, budget.least_workspace)
    # Small weights' gradients and state would cost the link mostly latency.
    small = USUAL_TRAINING * sum(entry.nbytes for entry in trained if entry.kind is Kind.SMALL)
    rest = budget.limit - budget.workspace
    return budget.workspace + workspace_bytes(items, [], rest, min(small, budget.limit // 4))


def _choose_compression(
    entries: list[Entry], limit: int, pin_room: int, budget: Budget, device: torch.device
) -> set[Entry]:
    """Gives the weights that are compressed unless resident. Those that it packs are so even then."""
    budget.scratch = 0
    if budget.compression is None or sum(entry.nbytes for entry in entries) <= limit:
        return set()
    able = {entry for entry in entries if not why_not(entry, budget)}
    read = [entry for entry in entries if entry.kind is Kind.MATRIX and entry.is_hot]
    # Beside caches of experts, what every step reads is resident anyway.
    has_stacks = any(entry.kind is Kind.STACK for entry in entries)
    choices = [] if has_stacks else [entry for entry in read if entry in able]
    room = limit - sum(entry.nbytes for entry in entries if entry.kind in (Kind.FIXED, Kind.SMALL))
    sizes, staging = tuple(entry.nbytes for entry in choices), staging_bytes(budget)
    workload = Workload(
        sizes, sum(entry.nbytes for entry in read) - sum(sizes), room - staging, profile_of(device)
    )
    # The disk is slower than any expansion.
    choice = budget.compression.choose(
        workload, is_final=sum(each.nbytes for each in entries) - limit > pin_room
    )
    for at in choice.packed:
        choices[at].is_packed = True
    # A part that runs seldom waits for the link.
    compressed = {each for each in able if each.is_packed or choice.sends_compressed or not each.is_hot}
    budget.scratch = workload.scratch_bytes(choice) + staging * any(not each.is_packed for each in compressed)
    return compressed


def _room_to_follow(entries: list[Entry], limit: int, budget: Budget) -> int:
    """The room that is to follow the running part. 0 if some weights are to be resident for good."""
    has_stacks = any(entry.kind is Kind.STACK for entry in entries)
    parts = {entry.part for entry in entries if entry.kind is Kind.MATRIX}
    if len(parts) < 2 or budget.is_training or has_stacks or not budget.sees_all_writes:
        return 0
    room = limit - sum(entry.nbytes for entry in entries if entry.kind in (Kind.FIXED, Kind.SMALL))
    is_enough = sum(entry.item.nbytes for entry in entries if entry.kind is not Kind.TABLE) <= limit
    return 0 if is_enough or room < _largest_matrix(entries) else room


def _largest_matrix(entries: list[Entry]) -> int:
    return max((entry.item.nbytes for entry in entries if entry.kind is Kind.MATRIX), default=0)


def _fixed_plan(entries: list[Entry], limit: int, budget: Budget) -> Plan:
    items, cold = [entry.item for entry in entries], [entry for entry in entries if not entry.is_hot]
    is_enough = sum(item.nbytes for item in items if item.kind is not Kind.TABLE) <= limit
    if not cold or is_enough or budget.is_training or any(item.kind is Kind.STACK for item in items):
        return plan(items, limit, budget.least_window)
    least_window = max(budget.least_window, _largest_matrix(cold))
    return plan_by_use(items, [entry.is_hot for entry in entries], limit, least_window)


def _to_pin(sizes: dict[Entry, int], retained: set[Entry], room: int, pool: Pool) -> set[Entry]:
    """Those that travel most often. The others lie evenly between them, so disk and link work together."""
    runtime, leaving = pool.runtime, list(sizes)
    items = [entry.item._replace(nbytes=whole_pages(nbytes)) for entry, nbytes in sizes.items()]
    if sum(item.nbytes for item in items) <= room + runtime.pinned_ring_bytes:
        return set(leaving)

    def rank(entry: Entry) -> tuple[bool, ...]:
        is_seldom = not entry.is_hot or entry in retained
        return entry.kind is Kind.TABLE, is_seldom, not entry.is_hot, entry.kind is Kind.STACK

    ranks = [rank(entry) for entry in leaving]
    groups = ([at for at, each in enumerate(ranks) if each == level] for level in sorted(set(ranks)))
    room -= 0 if runtime.pinned_ring_bytes else ring_bytes(runtime.pin_limit)
    return {leaving[at] for at in first_to_fit(items, groups, room)}
