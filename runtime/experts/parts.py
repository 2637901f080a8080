"""Brings the chosen experts to the GPU, in as many parts as the budget demands, and has each one read."""

from collections.abc import Callable, Iterator
from itertools import groupby

import torch

from fxpasses.runtime.uploads import Run
from fxpasses.runtime.weights import Weight

from . import launches
from .cache import ExpertCache
from .launches import Found, Part

# Must not keep the part's memory.
Reader = Callable[[Part, Found], None]
# With this many rows for each expert nearly all are chosen, so the copy engine need not wait for the router.
_ROWS_FOR_STREAMING = 16


def read_chosen(
    weight: Weight, keys: torch.Tensor, rows: int, read: Reader, *, are_offsets: bool = False
) -> None:
    """`keys` are the ids of `rows` experts, or the offsets at which each expert's share of `rows` ends."""
    cache = cache_of(weight)
    with cache.pool.lock, cache.in_use() as capture:
        if rows >= _ROWS_FOR_STREAMING * cache.expert_count and not capture:
            held, is_exact = cache.held()
            if is_exact:
                return _read_all(weight, held, read)
        most = min(rows, cache.expert_count)
        spare = min(most, _experts_in(weight, share=1))
        window = cache.pool.window(torch.accelerator.current_stream())
        window.make_room(spare * cache.expert_bytes, weight.budget, capture)
        scratch, slots = cache.new_rows(spare), cache.slot_count
        # If all of them can be on the GPU at once, the cache takes in what the scratch memory cannot.
        is_one_round = most <= slots + spare
        found = cache.look_up(keys, spare if is_one_round else most, are_offsets=are_offsets)
        for first in range(0, most, step := most if is_one_round else spare):
            cache.fill(found, range(first, min(first + step, most)), scratch)
            read(Part(scratch, slots + first), found)
        if slots:
            read(Part(cache.slots, 0), found)


def _read_all(weight: Weight, held: list[int], read: Reader) -> None:
    """The experts with no slot are uploaded ahead, and the cache stays as it is."""
    cache, caller = cache_of(weight), torch.accelerator.current_stream()
    window, step = cache.pool.window(caller), _experts_in(weight, share=2)
    absent = sorted(set(range(cache.expert_count)).difference(held))

    def start(first: int) -> tuple[torch.Tensor, torch.Event]:
        experts = absent[first : first + step]
        pieces = list(_runs(cache, list(enumerate(experts))))
        return window.start(weight, len(experts) * cache.expert_bytes, pieces, 0, experts[0])

    _, found = cache.hold(held)
    # One ahead, since torch's grouped matmul holds the host on most GPUs.
    has_room_for_two = 2 * step <= _experts_in(weight, share=1)
    uploads = [start(0)] if absent else []
    if held:
        read(Part(cache.slots, 0), found)
    for first in range(0, len(absent), step):
        if first and not has_room_for_two:
            uploads.append(start(first))
        if first + step < len(absent) and has_room_for_two:
            uploads.append(start(first + step))
        caller.wait_event(uploads[0][1])
        read(Part(cache.as_rows(uploads.pop(0)[0]), len(held) + first), found)
    window.release(0)


def uploaded(weight: Weight, start: int, stop: int) -> torch.Tensor:
    """The weight's bytes from `start` to `stop`, for which the host knows the experts that it needs."""
    cache = cache_of(weight)
    experts = range(start // cache.expert_bytes, -(-stop // cache.expert_bytes))
    nbytes = len(experts) * cache.expert_bytes
    with cache.pool.lock, cache.in_use():
        caller = torch.accelerator.current_stream()
        window = cache.pool.window(caller)
        # First, since it may take the cache's slots for the window.
        window.make_room(nbytes, weight.budget, 0)
        held = [e for e in cache.held()[0] if e in experts] if len(experts) in (1, cache.expert_count) else []
        absent = [(expert - experts.start, expert) for expert in sorted(set(experts).difference(held))]
        target, arrival = window.start(weight, nbytes, list(_runs(cache, absent)), 0, experts.start)
        caller.wait_event(arrival)
        rows = cache.as_rows(target)
        # Only a read of one expert says that it was chosen.
        decay = cache.decay_before(experts.start) if len(experts) == 1 else None
        if decay is not None:
            weight.expert_count = cache.expert_count
        if held:
            ids, found = cache.hold(held, decay=decay)
            if absent:
                ids = torch.arange(experts.start, experts.stop, dtype=torch.int32, device=cache.device)
            launches.gather(Part(cache.slots, 0), found, rows, ids)
        elif decay is not None:
            ids = torch.full((1,), experts.start, dtype=torch.int32, device=cache.device)
            found = cache.look_up(ids, 1, decay=decay)
            launches.fill(rows, cache.slots, rows[:0], found, range(1), experts.start)
    first = experts.start * cache.expert_bytes
    return target[start - first : stop - first]


def cache_of(weight: Weight) -> ExpertCache:
    assert isinstance(weight.cache, ExpertCache)
    return weight.cache


def _experts_in(weight: Weight, share: int) -> int:
    """How many fit in one of `share` equal parts of the window, and at least one."""
    return max(weight.budget.window // share // cache_of(weight).expert_bytes, 1)


def _runs(cache: ExpertCache, rows: list[tuple[int, int]]) -> Iterator[Run]:
    """Joins pairs of a target's row and its expert into copies."""
    for _, members in groupby(enumerate(rows), lambda member: member[1][1] - member[0]):
        run = [pair for _, pair in members]
        (row, expert), size = run[0], cache.expert_bytes
        yield Run(row * size, expert * size, len(run) * size)
