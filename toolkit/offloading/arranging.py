"""Chooses the place of each weight under a budget: the GPU, pinned memory or the disk."""

import re
from typing import Literal, NamedTuple

from torch import nn

from fxpasses.runtime.host_memory import whole_pages
from fxpasses.runtime.placement import Kind, Plan, first_to_fit, plan, plan_by_use, workspace_bytes
from fxpasses.runtime.pool import Runtime
from fxpasses.runtime.read_ahead import ring_bytes
from fxpasses.runtime.residency import Part
from fxpasses.runtime.weights import Budget

from .inventory import Entry
from .pipelines import size_of

Place = Literal["gpu", "pinned", "disk"]
# What training adds to a weight, in its own size: a gradient and Adam's state, and at most, with temporaries.
USUAL_TRAINING, MOST_TRAINING = 3, 7
_DENOISER = re.compile(r"transformer|unet|controlnet|denoiser", re.IGNORECASE)


class Arrangement(NamedTuple):
    places: dict[Entry, Place]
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


def arrange(entries: list[Entry], budget: Budget, runtime: Runtime) -> Arrangement:
    """Also divides the budget, among resident weights, the window, retained uploads and training."""
    owners = {
        id(each): part for top, part in reversed([*budget.residency.parts.items()]) for each in top.modules()
    }
    for entry in entries:
        entry.part = owners.get(id(entry.slots[0].module))
    limit = budget.limit - _set_aside_for_training(entries, budget)
    budget.residency.start_over(room := _room_to_follow(entries, budget))
    retained: set[Entry] = set()
    if room:
        hot = [entry for entry in entries if entry.kind is Kind.MATRIX and entry.is_hot]
        chosen = plan([entry.item for entry in hot], room)
        retained = {hot[at] for at in chosen.resident}
        staying = (at for at, entry in enumerate(entries) if entry.kind in (Kind.FIXED, Kind.SMALL))
        chosen = Plan(frozenset(staying), chosen.window or _largest_matrix(entries))
    else:
        chosen = _fixed_plan(entries, limit, budget)
    budget.window = chosen.window
    leaving = [entry for at, entry in enumerate(entries) if at not in chosen.resident]
    pinned = _to_pin(leaving, retained, runtime, sum(entry.pinned_bytes for entry in entries))
    places: dict[Entry, Place] = dict.fromkeys(entries, "gpu")
    places.update({entry: "pinned" if entry in pinned else "disk" for entry in leaving})
    return Arrangement(places, {entries[at]: count for at, count in chosen.slots})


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


def _room_to_follow(entries: list[Entry], budget: Budget) -> int:
    """The room that is to follow the running part. 0 if some weights are to be resident for good."""
    has_stacks = any(entry.kind is Kind.STACK for entry in entries)
    parts = {entry.part for entry in entries if entry.kind is Kind.MATRIX}
    if len(parts) < 2 or budget.is_training or has_stacks or not budget.sees_all_writes:
        return 0
    room = budget.limit - sum(entry.nbytes for entry in entries if entry.kind in (Kind.FIXED, Kind.SMALL))
    is_enough = sum(entry.nbytes for entry in entries if entry.kind is not Kind.TABLE) <= budget.limit
    return 0 if is_enough or room < _largest_matrix(entries) else room


def _largest_matrix(entries: list[Entry]) -> int:
    return max((entry.nbytes for entry in entries if entry.kind is Kind.MATRIX), default=0)


def _fixed_plan(entries: list[Entry], limit: int, budget: Budget) -> Plan:
    items, cold = [entry.item for entry in entries], [entry for entry in entries if not entry.is_hot]
    is_enough = sum(item.nbytes for item in items if item.kind is not Kind.TABLE) <= limit
    if not cold or is_enough or budget.is_training or any(item.kind is Kind.STACK for item in items):
        return plan(items, limit, budget.least_window)
    least_window = max(budget.least_window, _largest_matrix(cold))
    return plan_by_use(items, [entry.is_hot for entry in entries], limit, least_window)


def _to_pin(leaving: list[Entry], retained: set[Entry], runtime: Runtime, pinned_already: int) -> set[Entry]:
    """Those that travel most often. The others lie evenly between them, so disk and link work together."""
    room = runtime.pin_limit - runtime.pins.nbytes + pinned_already
    items = [entry.item._replace(nbytes=whole_pages(entry.nbytes)) for entry in leaving]
    if sum(item.nbytes for item in items) <= room + runtime.pinned_ring_bytes:
        return set(leaving)

    def rank(entry: Entry) -> tuple[bool, ...]:
        is_seldom = not entry.is_hot or entry in retained
        return entry.kind is Kind.TABLE, is_seldom, not entry.is_hot, entry.kind is Kind.STACK

    ranks = [rank(entry) for entry in leaving]
    groups = ([at for at, each in enumerate(ranks) if each == level] for level in sorted(set(ranks)))
    room -= 0 if runtime.pinned_ring_bytes else ring_bytes(runtime.pin_limit)
    return {leaving[at] for at in first_to_fit(items, groups, room)}
