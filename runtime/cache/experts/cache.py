"""The cache of one stack of experts: its slots, its table, and the order of the work that uses them."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxpasses.analysis.cost.devices import profile_of
from fxpasses.runtime.block import Block
from fxpasses.runtime.device import Device
from fxpasses.runtime.graphs import Graph
from fxpasses.runtime.planning.residents import cache_table_bytes
from fxpasses.runtime.stores.compressed import CompressedStore
from fxpasses.runtime.stores.compression.launches import expand_misses
from fxpasses.runtime.stores.store import Store

from . import launches
from .launches import Found, Table

# What a use of an expert counts for, one step later. From 0.97 to 0.99 a real model's hits barely differ.
DECAY = 0.98
_WEIGHT_OF_A_LOOKUP, _DRIFT, _SECONDS_FOR_A_WAIT = 1 / 4, 1 / 64, 150e-6
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def can_cache_on(device: Device) -> bool:
    return device.driver.can_launch_triton() and launches.are_possible(device.torch_device)


class ExpertCache:
    """Each slot belongs to an expert at all times, though it may not have that expert's values yet."""

    def __init__(self, block: Block, expert_count: int) -> None:
        self._block, self._owner, self.device = weakref.ref(block), block.device, block.store.device
        self.expert_count, self.expert_bytes = expert_count, block.nbytes // expert_count
        self.word = next(word for word in _WORDS if self.expert_bytes % word.itemsize == 0)
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        # False once somebody may write to the weight unseen. Every lookup then misses.
        self.is_trusted = True
        # Whether every slot has its expert's values, and whether any may have.
        self.is_full = self._may_have_values = False
        # The experts with a slot, as last seen. Lookups since then may have changed them, unless it is exact.
        self._held: list[int] = []
        self._is_held_exact = False
        self._last_single = 0
        # The share of the chosen experts that have missed of late, and what a copy saves on each.
        self._miss_share, self._was_filled, profile = 1.0, False, profile_of(self.device)
        self._seconds_gained = (
            self.expert_bytes / profile.link_bytes_per_second * (1 / profile.mapped_read_share - 1)
        )
        self._lock = threading.RLock()
        self._last_user: tuple[torch.Stream, int] | None = None
        # As an external event it also orders the replays of CUDA graphs, on whatever stream they run.
        self._last_use = torch.cuda.Event(external=True)
        with torch.inference_mode(False):
            self._make_table()
            self.slots = self.new_rows(0)
        with torch.accelerator.device_index(self.device.index):
            self._last_use.record()
        if not block.is_trusted:
            self.forget(for_good=True)
        self.resize(0)
        block.budget.expert_caches.add(self)

    def _make_table(self) -> None:
        count = self.expert_count
        memory = torch.zeros(cache_table_bytes(count) // 4, dtype=torch.int32, device=self.device)
        totals, scores, entries = memory[: 3 * count + 5].split([4, count, 2 * count + 1])
        entries[-1].fill_(1)
        mirror = self._owner.runtime.host.new_store(4 * count, self.device)
        self._mirror = mirror.bytes.view(torch.int32) if mirror.is_addressable else None
        on_the_gpu = mirror.on_the_gpu.view(torch.int32) if mirror.is_addressable else entries
        self.table = Table(entries, scores.view(torch.float32), totals.view(torch.int64), on_the_gpu)

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph uses it with no word to the host, so that its memory must stay as it is."""
        return bool(self._graphs)

    @property
    def slot_count(self) -> int:
        return self.slots.shape[0]

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes + cache_table_bytes(self.expert_count)

    def counted_bytes(self) -> tuple[int, int]:
        """Those of the experts that were chosen so far, and of the misses. It waits for the GPU."""
        with self.in_use():
            chosen, missed = self.table.totals.tolist()
        return chosen * self.expert_bytes, missed * self.expert_bytes

    def new_rows(self, count: int) -> torch.Tensor:
        """Makes room for this many experts, one in each row."""
        width = self.expert_bytes // self.word.itemsize
        return torch.empty(count, width, dtype=self.word, device=self.device)

    def as_rows(self, experts_bytes: torch.Tensor) -> torch.Tensor:
        return experts_bytes.view(self.word).view(-1, self.expert_bytes // self.word.itemsize)

    def resize(self, slot_count: int) -> None:
        """Empties it, and keeps the scores. Shrinking it to nothing allocates no memory."""
        assert not self.is_captured
        with self._lock, torch.inference_mode(False):
            torch.accelerator.synchronize(self.device.index)
            self.slots = self.new_rows(0)
            self.slots = self.new_rows(slot_count)
            with self.in_use():
                self.table.entries[: self.expert_count].fill_(-1)
                torch.arange(slot_count, out=self.table.entries[:slot_count])
                self.table.entries[self.expert_count : -1].zero_()
            if self._mirror is not None:
                self._mirror.fill_(-1)[:slot_count] = torch.arange(slot_count, device="cpu")
            self._held, self._is_held_exact = list(range(slot_count)), True
            self.is_full = self._may_have_values = False

    @contextmanager
    def in_use(self) -> Iterator[int]:
        """Puts the block's work after all earlier work on the cache. Gives the id of the capture, or 0."""
        with self._lock, torch.accelerator.device_index(self.device.index):
            caller = torch.accelerator.current_stream()
            if capture := self._owner.driver.capture_id(caller):
                self._graphs.add(graph := self._owner.runtime.graphs.being_captured(capture))
                graph.cached_blocks.update(filter(None, [self._block()]))
            if capture and self._last_user and self._last_user[1] == capture:
                if self._last_user[0] != caller:
                    caller.wait_stream(self._last_user[0])
            elif self.is_captured or self._last_user != (caller, 0):
                self._last_use.wait()
            try:
                yield capture
            except BaseException:
                # A lookup may have been queued without the copies that it counts on.
                if not capture:
                    self._forget()
                raise
            finally:
                self._last_use.record()
                self._last_user = caller, capture

    def forget(self, *, for_good: bool = False) -> None:
        """Drops the slots' values, in stream order. With `for_good`, no later ones are kept either."""
        is_capturing = self._owner.driver.is_capturing()
        if self.is_trusted and (for_good or self._may_have_values or self.is_captured or is_capturing):
            with self.in_use():
                self._forget()
                if for_good:
                    self.is_trusted = False
                    self.table.entries[-1].zero_()

    def _forget(self) -> None:
        self.table.entries[self.expert_count : -1].zero_()
        self.is_full = self._may_have_values = False

    def look_up(
        self,
        keys: torch.Tensor,
        most_bypassed: int,
        *,
        are_offsets: bool = False,
        decay: float | None = DECAY,
    ) -> Found:
        """The caller must go on to fill the misses."""
        if not self.is_trusted:
            self._forget()
        self._may_have_values, self._is_held_exact = True, False
        return launches.look_up(
            self.table,
            keys,
            are_offsets=are_offsets,
            slots=self.slot_count,
            most_bypassed=most_bypassed,
            decay=decay,
        )

    def decay_before(self, expert: int) -> float:
        """A loop over single experts ascends, so a step ends where it goes back."""
        starts_a_step, self._last_single = expert <= self._last_single, expert
        return DECAY if starts_a_step else 1.0

    def fill(self, store: Store, found: Found, ranks: range, scratch: torch.Tensor) -> None:
        """Brings the misses of these ranks from the block's store to their places."""
        if store.is_addressable and not self._is_worth_a_wait(len(ranks)):
            return launches.fill(self.as_rows(store.on_the_gpu), self.slots, scratch, found, ranks)
        if isinstance(store, CompressedStore) and store.is_reachable:
            return expand_misses(*store.split(store.payload.on_the_gpu), self.slots, scratch, found, ranks)
        # The host waits for the lookup, and sends the misses.
        places, pieces = found.places.tolist(), []
        for expert in found.misses[ranks.start : ranks.stop].tolist():
            if expert >= 0:
                spare = places[expert] - self.slot_count - ranks.start
                target = self.slots[places[expert]] if places[expert] < self.slot_count else scratch[spare]
                pieces.append((target.view(torch.uint8), expert * self.expert_bytes))
        store.upload(pieces)
        self._miss_share += _WEIGHT_OF_A_LOOKUP * (len(pieces) / len(ranks) - self._miss_share)

    def _is_worth_a_wait(self, most_misses: int) -> bool:
        """Whether the copy engine gains more on a kernel than the host loses by waiting for the lookup."""
        # The first fill loads the kernel, which a later capture needs.
        was_filled, self._was_filled = self._was_filled, True
        # Only a wait shows the misses, so there is one again in time.
        self._miss_share += _DRIFT * (1 - self._miss_share)
        seconds = self._miss_share * most_misses * self._seconds_gained
        return was_filled and seconds > _SECONDS_FOR_A_WAIT and not self._owner.driver.is_capturing()

    def held(self) -> tuple[list[int], bool]:
        """The experts that have a slot, and whether that is sure without waiting for the GPU."""
        may_have_changed = self.is_captured or not self._is_held_exact
        if may_have_changed and self._mirror is None:
            slots = self.table.entries[: self.expert_count].tolist()
        elif may_have_changed and self._mirror is not None and self._last_use.query():
            slots = self._mirror.tolist()
        else:
            return self._held, not may_have_changed
        # A replay in another thread may be writing it.
        if len(held := [expert for expert, slot in enumerate(slots) if slot >= 0]) != self.slot_count:
            return self._held, False
        self._held, self._is_held_exact = held, True
        return held, True

    def hold(
        self, store: Store, experts: list[int], *, decay: float | None = None
    ) -> tuple[torch.Tensor, Found]:
        """Makes sure that these have slots, whatever the host has missed. Gives their ids on the GPU."""
        is_current = self._is_held_exact and not self.is_captured
        on_the_host = torch.tensor(experts, dtype=torch.int32, device="cpu", pin_memory=True)
        ids = on_the_host.to(self.device, non_blocking=True)
        found = self.look_up(ids, 0, decay=decay)
        if experts and not (is_current and self.is_full):
            self.fill(store, found, range(len(experts)), self.slots[:0])
        if len(experts) == self.slot_count:
            self._held, self.is_full, is_current = experts, self.is_trusted, True
        self._is_held_exact = is_current
        return ids, found
