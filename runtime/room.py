"""`Room`: how much of a GPU the program leaves to offloaded models, now and in all its calls.

The program's memory has two parts. Its **base** is what it holds when a call starts, as a KV cache. A call's
**need** is what it takes on top of that, until the next call. Both count the allocator's fragments.

The first call of each kind is **measured**. It starts with the allocator's cache empty, so what the allocator
reserves meanwhile is its need, however briefly each tensor lived. Until that is known, the room shrinks many
times as fast as the program's memory grows.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .driver import Driver, Memory

# Inputs count as alike within a factor of about 1.1.
_SIZES_TO_A_DOUBLING = 8
# Each is a share of the GPU. The margin is for CUDA's libraries, and for an input a little larger.
_MARGIN, _LEAST_WORTH_FREEING, _LEAST_BASE = 1 / 64, 1 / 32, 1 / 32
# What is left free until some call has been measured: for inference, and for training.
_FIRST_NEED, _FIRST_NEED_IN_TRAINING = 0.05, 0.3
# A measured call may yet take this many times what it holds: a decoder's maps grow, and so do logits.
_GROWTH = 16
# Weights that must be downloaded leave in steps: the GPU then has work queued while the host pins for them.
_GROWTH_BEFORE_A_PLAN = 1.5
# The share by which a need may pass what was measured, before the call is measured again.
_TOLERANCE = 0.125
# The margin covers the fragments of a call that needs a smaller share of the GPU.
_LARGE_NEED = 1 / 8
# With an allocator's cache that other calls have cut up, a call may take this many times its measured need.
_MOST_FRAGMENTATION = 2


class Kind(NamedTuple):
    """Calls of one part that are of one kind need about the same. Both sizes are logarithms."""

    has_gradients: bool
    base: int
    size: int


@dataclass
class _Call:
    needs: dict[Kind, int]
    kind: Kind
    base: int
    # Of that, what is allocated.
    allocated: int
    is_measured: bool
    # What other sizes suggest that it needs, and show that it cannot pass.
    estimate: int = 0
    most: float = math.inf
    # The most that it has been seen to take, and to have allocated.
    need: int = 0
    live: int = 0
    # What the allocator had cached when measuring began in the middle of the call.
    cached_before: int = 0


class Room:
    """One device's. `held` gives the bytes that all its offloaded models have there."""

    def __init__(self, driver: Driver, device: torch.device, held: Callable[[], int]) -> None:
        self._driver, self._device, self._held = driver, device, held
        self._needs: weakref.WeakKeyDictionary[Any, dict[Kind, int]] = weakref.WeakKeyDictionary()
        self._call: _Call | None = None
        self._is_running = False
        self.capacity = driver.capacity(device)
        # The most that we have held since the allocator's cache was emptied. It keeps what we have freed.
        self._most_held = 0

    @property
    def is_in_a_call(self) -> bool:
        return self._is_running

    @property
    def is_measuring(self) -> bool:
        return self._is_running and self._call is not None and self._call.is_measured

    @property
    def may_need_more_than_ever(self) -> bool:
        """Whether no call as large as the running one has been measured."""
        return self._call is not None and self.is_measuring and self._call.most == math.inf

    @property
    def may_run_out(self) -> bool:
        """Whether the running call needs so much that other fragments than last time could fill the GPU."""
        if not (self._is_running and (call := self._call)) or call.need < _LARGE_NEED * self.capacity:
            return False
        return self._held() + call.base + _MOST_FRAGMENTATION * call.need > self.capacity

    @property
    def is_overfull(self) -> bool:
        """Whether the running call is known to need more than there is, so that something must give way."""
        return self._is_running and self.for_this_call() <= self._held()

    @property
    def need(self) -> int:
        """Of the running or the last call."""
        return max(self._call.need, self._call.estimate) if self._call else 0

    def for_copies(self) -> int:
        """Returns what may be held during the running call, with all that can be dropped for free."""
        if (call := self._call) is None:
            return self.capacity
        feared = int(min(_GROWTH * call.live, call.most)) if self.is_measuring else 0
        return self._beside(call.base, max(self.need, feared))

    def for_this_call(self) -> int:
        """Returns what may be held during it at all. Past that, weights must be downloaded."""
        if (call := self._call) is None:
            return self.capacity
        return max(int(self.capacity * (1 - _MARGIN)) - call.base - max(call.need, call.live), 0)

    def for_good(self, *, is_training: bool, in_all_calls: bool = True) -> int:
        """Returns what may be given to weights that cannot be dropped for free."""
        self.capacity, call = self._driver.capacity(self._device), self._call
        base = call.base if call and self._is_running else self._taken(self._driver.memory(self._device))
        needs = [(kind, need) for each in self._needs.values() for kind, need in each.items()]
        need = max([self.need, *(need for _, need in needs if in_all_calls)])
        if call and self.is_measuring:
            need = max(need, int(_GROWTH_BEFORE_A_PLAN * call.live))
        if not any(kind.has_gradients >= is_training for kind, _ in needs):
            need = max(need, int(self.capacity * (_FIRST_NEED_IN_TRAINING if is_training else _FIRST_NEED)))
        return self._beside(base, need)

    def _beside(self, base: int, need: int) -> int:
        return max(int(self.capacity * (1 - _MARGIN) - base - need * (1 + _TOLERANCE)), 0)

    def _taken(self, memory: Memory) -> int:
        return max(memory.allocated + memory.fragments - self._held(), 0)

    def most_for_training(self, part: Any, input_bytes: int) -> float:
        """Returns the most that such a call with gradients can need, which takes no look at the allocator."""
        size, needs = _size_of(input_bytes), self._needs.get(part, {}).items()
        return min(
            (need for kind, need in needs if kind.has_gradients and kind.size >= size), default=math.inf
        )

    def start_call(self, part: Any, input_bytes: int | None) -> None:
        """With no `input_bytes`, as in a model that is compiled whole, they are taken to be as last time."""
        self.end_call()
        self.capacity, memory = self._driver.capacity(self._device), self._driver.memory(self._device)
        needs, allocated = self._needs.setdefault(part, {}), max(memory.allocated - self._held(), 0)
        last_size = next(reversed(needs)).size if needs else 0
        size = last_size if input_bytes is None else _size_of(input_bytes)
        base_size = math.ceil(math.log2(max(allocated / (_LEAST_BASE * self.capacity), 1)))
        kind = Kind(torch.is_grad_enabled(), base_size, size)
        if memory.cached - needs.get(kind, 0) > _LEAST_WORTH_FREEING * self.capacity:
            memory = self.empty_cache()
        self._call = _Call(
            needs, kind, self._taken(memory), allocated, kind not in needs, need=needs.get(kind, 0)
        )
        self._is_running = True
        if self._call.is_measured:
            self._call.estimate, self._call.most = _bounds(needs, kind)

    def look(self) -> None:
        """Learns what the running call has taken so far."""
        if (call := self._call) is None or not self._is_running:
            return
        memory, held = self._driver.memory(self._device), self._held()
        self._most_held = max(self._most_held, held)
        call.live = max(call.live, memory.allocated - held - call.allocated)
        need = self._taken(memory) - call.base
        if need > call.need * (1 + _TOLERANCE) + _MARGIN * self.capacity and not call.is_measured:
            call.is_measured, call.most, call.cached_before = True, math.inf, memory.cached
        if call.is_measured:
            call.need = max(
                call.need, need, memory.reserved - call.cached_before - self._most_held - call.base
            )

    def note_refusal(self) -> None:
        """Notes that the allocator has failed, so the call needs clearly more than there is now."""
        if call := self._call:
            self._is_running = call.is_measured = True
            self.look()
            call.most = math.inf
            need = max(call.need, self.capacity - self._held() - call.base) + self.capacity // 8
            call.need = min(need, self.capacity)

    def measure_the_next_call(self) -> None:
        """For a call that needs more than later ones of its kind will."""
        if self._call:
            self._call.needs.pop(self._call.kind, None)
            self._call.needs = {}

    def end_call(self) -> None:
        self.look()
        if (call := self._call) and self.is_measuring:
            call.needs.pop(call.kind, None)
            call.needs[call.kind] = call.need
            call.estimate = 0
        self._is_running = False

    def hand_back(self, nbytes: int) -> None:
        """For memory that we have just freed, which the allocator keeps for the copy stream alone.

        It would release that once CUDA refuses it more. But under WSL, CUDA spills to the host instead.
        """
        if self._most_held - self._held() >= _LEAST_WORTH_FREEING * self.capacity and nbytes:
            self.empty_cache()

    def drop_what_is_cached(self) -> None:
        if self._driver.memory(self._device).cached > _LEAST_WORTH_FREEING * self.capacity:
            self.empty_cache()

    def empty_cache(self) -> Memory:
        self.look()
        self._driver.empty_cache()
        self._most_held = self._held()
        if self._call:
            self._call.cached_before = 0
        return self._driver.memory(self._device)


def _size_of(input_bytes: int) -> int:
    return math.ceil(_SIZES_TO_A_DOUBLING * math.log2(input_bytes + 1))


def _bounds(needs: dict[Kind, int], kind: Kind) -> tuple[int, float]:
    """Returns the need that the nearest measured size suggests, and the least need of any larger call."""
    alike = {each: need for each, need in needs.items() if each.has_gradients == kind.has_gradients}
    larger = [need for each, need in alike.items() if each.size >= kind.size and each.base >= kind.base]
    nearest = min(alike, key=lambda each: abs(each.size - kind.size), default=None)
    # A need has a fixed part too, so it is not scaled up by much.
    factor = min(2 ** ((kind.size - nearest.size) / _SIZES_TO_A_DOUBLING), 2) if nearest else 0
    most = min(larger, default=math.inf)
    return int(min(alike[nearest] * factor, most)) if nearest else 0, most
