"""Has offloaded models give the GPU's memory to the program when it needs that, and take it back after.

The cheapest goes first: retained uploads, which are dropped; then, by a new plan, caches of experts and
resident weights; and last the attention caches and what backward needs.
"""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from fxpasses.runtime import host_tensors
from fxpasses.runtime.budget import Budget, log
from fxpasses.runtime.device import Device

from .device_cache import cache_of

Result = TypeVar("Result")
# A look at the allocator takes as long as a few ops. Each comes at one of a pass's first reads, at one in so
# many after those, and at every read of a call that is being measured.
_FIRST_READS, _READS_TO_A_LOOK = 4, 32
# Each share is one of the GPU. Models that hold less have too little to give for looking to pay.
_LEAST_TO_GIVE, _LEAST_GAIN, _LEAST_WINDOW = 1 / 16, 1 / 16, 1 / 32
_MARGIN, _LEAST_ROOM_TO_WORK = 1 / 64, 1 / 8
# A token of 8 bytes leaves a small model's backward up to 4 MiB.
_MOST_SAVED_FOR_AN_INPUT_BYTE = 2**19
# By what they hold. Each moves about so many bytes of the program's own to host memory, if it has them.
LAST_RESORTS: dict[str, Callable[[int, Device], None]] = {}
# These only drop what can be made again, and so come before them.
FIRST_RESORTS: dict[str, Callable[[int, Device], None]] = {}


def has_much_to_give(budget: Budget, device: Device) -> bool:
    return min(budget.limit, budget.nbytes) >= _LEAST_TO_GIVE * cache_of(device).room.capacity


def is_worth_following(part: object, budget: Budget, device: Device, input_bytes: int | None) -> bool:
    """Whether a call may have much to give: the model's weights, its cache, or what backward needs."""
    room = cache_of(device).room
    if budget.nbytes >= (much := _LEAST_TO_GIVE * room.capacity):
        return True
    may_save_much = (
        torch.is_grad_enabled() and (input_bytes or 0) * _MOST_SAVED_FOR_AN_INPUT_BYTE >= room.capacity
    )
    return may_save_much and room.most_for_training(part, input_bytes or 0) >= much


def start_call(part: object, budget: Budget, device: Device, input_bytes: int | None = None) -> None:
    """The needs of calls are kept by their `part`, which is a model's or a compiled graph's record."""
    cache, shares = cache_of(device), budget.shares
    with device.lock:
        if (
            is_worth_following(part, budget, device, input_bytes)
            and not device.runtime.graphs.is_any_underway
        ):
            keep_room_to_work(device)
            cache.room.start_call(part, input_bytes)
            cache.running_budget = weakref.ref(budget)
            fit(budget, device)
        if (
            shares.unused
            and not shares.room
            and room_for_good(budget, device) > _worth_a_plan(budget, device)
        ):
            budget.outdate("the program leaves more room")


def end_the_last_call(budget: Budget, device: Device) -> None:
    """For a call that is not followed, after one of the same model that was."""
    if (cache := cache_of(device)).room.is_in_a_call and cache.running_budget() is budget:
        with device.lock:
            cache.room.end_call()


def end_call(device: Device, *, has_failed: bool) -> None:
    """With gradients on, the call goes on until the next one, so that it includes its backward and update."""
    with device.lock:
        if has_failed:
            cache_of(device).room.note_refusal()
        if not (torch.is_grad_enabled() or device.runtime.graphs.is_any_underway):
            cache_of(device).room.end_call()


def _worth_a_plan(budget: Budget, device: Device) -> float:
    return budget.limit - budget.shares.unused + _LEAST_GAIN * cache_of(device).room.capacity


def room_for_good(budget: Budget, device: Device) -> int:
    """Returns what a plan may give to all that cannot be dropped for free, beside other budgets."""
    # A cache of experts can shrink at any moment.
    in_all_calls = budget.trace.is_in_graphs or not budget.expert_caches
    room = cache_of(device).room.for_good(is_training=budget.trace.is_training, in_all_calls=in_all_calls)
    return max(room - sum(each.firm_bytes for each in list(device.budgets) if each is not budget), 0)


def note_read(budget: Budget, device: Device, *, starts_a_pass: bool) -> None:
    """For the read of a matrix. The caller holds the device's lock."""
    trace, room = budget.trace, cache_of(device).room
    if device.runtime.graphs.is_any_underway:
        return
    # A model that is compiled whole has no hook to tell of its call.
    if starts_a_pass and trace.running_part and not trace.calling_threads():
        start_call(trace.running_part, budget, device)
    if trace.reads_in_pass <= _FIRST_READS or room.is_measuring or not trace.reads_in_pass % _READS_TO_A_LOOK:
        look(budget, device)


def look(budget: Budget, device: Device) -> None:
    with device.lock:
        (room := cache_of(device).room).look()
        # Each token frees a cache's tensors for larger ones, which would look like a need for them all.
        if host_tensors.alive and room.is_measuring:
            room.drop_what_is_cached()
        fit(budget, device)


def fit(running: Budget, device: Device) -> None:
    """Brings what the device's models hold within the room. The running one keeps its uploads longest."""
    cache, room = cache_of(device), cache_of(device).room
    budgets = sorted(device.budgets, key=lambda each: each is not running)
    before, firm = cache.nbytes, sum(each.firm_bytes for each in budgets)
    # With no window, copies and kernels would take turns. So only a need that has been seen takes that.
    least = min(int(_LEAST_WINDOW * room.capacity), room.for_this_call() - firm)
    left = max(room.for_copies() - firm, least)
    for budget in budgets:
        retention = cache.retention(budget)
        if budget is running and budget.shares.room:
            retention.follow(budget, left)
            left -= budget.shares.window
        retention.keep_at_most(max(left, 0))
        left -= retention.nbytes
    if firm + cache.window_bytes > room.for_this_call():
        for budget in budgets[::-1]:
            _plan_for_less(budget, device)
    room.hand_back(max(before - cache.nbytes, 0))


def _plan_for_less(budget: Budget, device: Device) -> None:
    """Unless the last plan has tried for as little, and so what is left cannot move."""
    less, offloader = room_for_good(budget, device), budget.offloader()
    least_gain = _LEAST_GAIN * cache_of(device).room.capacity / 4
    if offloader and less + least_gain <= min(budget.firm_bytes, budget.shares.room_for_good):
        budget.outdate("the program needs more room")
        offloader.place_if_outdated()


def retrying(work: Callable[[], Result], budget: Budget | None, device: Device) -> Result:
    """Repeats `work` while it runs out of memory and some can be given. It must do no harm twice."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not gives_more(budget, device):
                raise


def gives_more(budget: Budget | None, device: Device) -> bool:
    """For when the allocator has failed. Tells whether any memory has been given."""
    if device.runtime.graphs.is_any_underway or (budget := budget or _running(device)) is None:
        return False
    with device.lock:
        return _weights_give_more(budget, device) or _activations_give(0, device)


def _running(device: Device) -> Budget | None:
    return device.cache and (cache_of(device).running_budget() or next(iter(device.budgets), None))


def _weights_give_more(budget: Budget, device: Device) -> bool:
    cache = cache_of(device)
    before = cache.nbytes
    cache.drop_uploads()
    # Each round gives up an eighth of the GPU.
    for _ in range(8):
        cache.room.note_refusal()
        fit(budget, device)
        if cache.nbytes < before:
            log.info("the GPU ran out of memory, so %s bytes have given way", f"{before - cache.nbytes:,}")
            return True
    return False


def _activations_give(nbytes: int, device: Device) -> bool:
    before = device.driver.memory(device.torch_device).allocated
    for name, give in (FIRST_RESORTS | LAST_RESORTS).items():
        give(max(nbytes, int(_LEAST_GAIN * cache_of(device).room.capacity)), device)
        if (given := before - device.driver.memory(device.torch_device).allocated) > 0:
            log.info("%s bytes of %s have given way", f"{given:,}", name)
            return True
    return False


def free_bytes(device: Device, *, with_weights: bool = False) -> int:
    """Returns what the allocator can still give in one piece, or could once the weights had given way."""
    gpu = device.torch_device
    memory = device.driver.memory(gpu)
    free = int(device.driver.capacity(gpu) * (1 - _MARGIN)) - memory.allocated - memory.fragments
    if with_weights and device.cache:
        givers = [each for each in list(device.budgets) if has_much_to_give(each, device)]
        free += sum(cache_of(device).retention(each).nbytes for each in givers)
        free += sum(each.firm_bytes for each in givers if not each.trace.is_in_graphs)
    return free


def make_room(nbytes: int, device: Device) -> bool:
    """Gives way until so much is free, and tells whether it is."""
    while (lacking := nbytes - free_bytes(device)) > 0:
        if device.runtime.graphs.is_any_underway or (budget := _running(device)) is None:
            return False
        with device.lock:
            if not (_weights_give_more(budget, device) or _activations_give(lacking, device)):
                return False
    return True


def empty_the_allocator(device: Device) -> None:
    with device.lock:
        cache_of(device).room.empty_cache()


def keep_room_to_work(device: Device) -> None:
    """A cache that grows with each token takes all the weights' room, and then some of it must leave."""
    if not any(each.trace.is_in_graphs for each in list(device.budgets)):
        least = int(_LEAST_ROOM_TO_WORK * cache_of(device).room.capacity)
        if (lacking := least - free_bytes(device, with_weights=True)) > 0:
            _activations_give(lacking, device)


def keep_what_a_graph_may_hold(device: Device) -> None:
    """A capture takes retained uploads for good, and has a window of its own beside the eager one."""
    cache = cache_of(device)
    before = cache.nbytes
    for budget in list(device.budgets):
        left = room_for_good(budget, device) - budget.firm_bytes - 2 * budget.shares.window
        if has_much_to_give(budget, device):
            cache.retention(budget).keep_at_most(max(left, 0))
    # Some versions of the allocator release nothing once the capture has begun.
    if not device.runtime.graphs.is_any_underway:
        cache.room.hand_back(before - cache.nbytes)


def drop_all_copies(device: Device) -> None:
    """Frees all that the host has too, and that no op is reading."""
    with device.lock:
        for budget in list(device.budgets):
            cache_of(device).retention(budget).keep_at_most(0)
        cache_of(device).drop_uploads()
        for drop in FIRST_RESORTS.values():
            drop(0, device)
