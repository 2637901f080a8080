"""`Placing`: one round of asking the planner, and of moving the weights to where it wants them."""

import itertools
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from fxpasses.analysis.cost.devices import profile_of
from fxpasses.runtime import moves
from fxpasses.runtime.block import Address, Block
from fxpasses.runtime.budget import Budget, Role, WeightBudgetWarning, log
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.cache.experts.batches import experts_of
from fxpasses.runtime.cache.experts.cache import ExpertCache
from fxpasses.runtime.device import Device
from fxpasses.runtime.planning.compression import USUAL_SHARE
from fxpasses.runtime.planning.items import Home, Kind, Place
from fxpasses.runtime.planning.plan import (
    MOST_TRAINING,
    USUAL_TRAINING,
    Demands,
    Limits,
    plan,
    training_bytes,
)
from fxpasses.runtime.stores.compression.encoder import staging_bytes
from fxpasses.runtime.stores.file import FileStore
from fxpasses.runtime.stores.ring import ring_bytes
from fxpasses.runtime.stores.store import Store, whole_pages
from fxpasses.runtime.torch_storages import storage_of

from .inventory import Entry, have_guards_look_again, item_of
from .membership import member_of
from .progress import progress_bar
from .tensor.torch_identity import gain_class, is_offloaded, lose_class
from .training import gradients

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


class Placing:
    """The caller holds the device's lock."""

    def __init__(self, entries: list[Entry], budget: Budget, device: Device, *, is_asked: bool) -> None:
        self._entries, self._budget, self._device, self._is_asked = entries, budget, device, is_asked
        cache_of(device).evictions.finish_all()
        # The weights that are on the device and can be offloaded.
        self._blocks = {
            entry: self._counted_in(entry)
            for entry in entries
            if not (entry.is_on_the_cpu or entry.kind is Kind.FIXED)
        }
        trace = budget.trace
        if is_asked:
            trace.least_window = 0
        self._items = [item_of(entry, budget, device) for entry in entries]
        needs = trace.least_window, trace.least_workspace, trace.call_sizes.tokens
        is_eager = trace.call_sizes.is_eager and not trace.is_in_graphs
        demands = Demands(self._items, trace.is_training, trace.is_in_graphs, *needs, is_eager)
        self.plan = plan(demands, self._limits())
        self._gpu_bytes = budget.limit - self.plan.shares.unused
        self._decisions = dict(zip(entries, self.plan.decisions, strict=True))

    def _counted_in(self, entry: Entry) -> Block:
        budget = self._budget
        if (block := entry.block) is None:
            block = Block.adopt(storage_of(entry.tensors[0]), self._device, budget, Role.WEIGHT)
            if (member := member_of(entry.slots[0].module)) and member.has_been_placed:
                # It came unseen, as by `data =` on a plain weight, so anybody may have its address.
                block.give_out()
        if block.budget is not budget and block.usage.why_plain == moves.USED_OTHERWISE:
            block.usage.why_plain = ""
        block.assign(budget, Role.WEIGHT)
        block.prove(len(entry.tensors))
        if not all(map(is_offloaded, entry.tensors)):
            block.note_plain_alias()
        block.usage.name, block.usage.part = entry.name, entry.part
        block.usage.is_trained = any(slot.tensor.requires_grad for slot in entry.slots) or entry.is_trained
        return block

    def _limits(self) -> Limits:
        budget, host = self._budget, self._device.runtime.host
        if coming := [
            entry for entry in self._entries if entry.is_on_the_cpu and entry.kind is not Kind.FIXED
        ]:
            # A mapping of a file cannot be resized, and its copy frees no RAM.
            host.measure(sum(each.nbytes for each in coming if storage_of(each.tensors[0]).resizable()))
        payloads = (block.store.payload for block in self._blocks.values() if block.can_move)
        own = sum(whole_pages(each.nbytes) for each in payloads if each.home.place == "pinned")
        room = host.pin_limit - host.slabs.used_bytes + own + host.ring_bytes
        profile = profile_of(self._device.torch_device) if budget.compresses else None
        ring = host.ring_bytes or ring_bytes(host.pin_limit)
        for_good = giving_way.room_for_good(budget, self._device)
        return Limits(budget.limit, room, ring, profile, staging_bytes(budget.limit), for_good)

    def carry_out(self, expects_training: bool, *, moves_within_the_host: bool) -> None:
        budget = self._budget
        self._log()
        self._drop_uploads()
        budget.divide(self.plan.shares)
        budget.trace.call_sizes.note_choice(self.plan.workload, self.plan.choice)
        try:
            classed = self._needing_our_class(expects_training or budget.trace.is_training)
            homes = self._new_homes(self._drop_other_caches(), moves_within_the_host)
            with carrying(homes, self._device) as advance:
                targets = self._pinned_ahead(homes)
                self._give_our_class(classed)
                for entry, home in homes.items():
                    moves.move(self._blocks[entry], home, targets.pop(entry, None))
                    advance(entry.nbytes)
            self._make_caches()
            if self._is_asked:
                self._take_our_class(but_for=classed)
            self._watch_gradients()
        except BaseException:
            budget.outdate("the last plan was not carried out")
            raise
        finally:
            for module in {slot.module for entry in self._blocks for slot in entry.slots}:
                have_guards_look_again(module)
            self._tell_the_trace()
        self._note_disk()
        self._device.runtime.host.slabs.release_empty(even_spare=self._is_asked)

    def _drop_uploads(self) -> None:
        """Those that are retained stay, if their weights stay where they are and the new room holds them."""
        cache, shares = cache_of(self._device), self.plan.shares
        staying = (
            block for entry, block in self._blocks.items() if entry.home == self._decisions[entry].home
        )
        cache.retention(self._budget).keep_only({block.number for block in staying if shares.room})
        cache.retention(self._budget).keep_at_most(max(shares.room - shares.window, 0))
        cache.drop_uploads()

    def awaited(self) -> dict[Entry, Home]:
        return {entry: each.home for entry, each in self._decisions.items() if entry.is_on_the_cpu}

    def stuck(self) -> Iterator[tuple[weakref.ref[Block], int]]:
        """Yields the blocks that may come to be movable, for which a new plan would then be worth it."""
        for entry, block in self._blocks.items() if self._is_short() else ():
            is_held = block.address in (Address.UNPROVEN, Address.CAPTURED) and entry.kind is not Kind.SMALL
            if is_held or (not entry.is_watched and entry.home != self._decisions[entry].home):
                yield weakref.ref(block), len(entry.tensors)

    def _is_short(self) -> bool:
        factor = MOST_TRAINING * self._budget.trace.is_training
        return training_bytes(self._items, factor) > self._gpu_bytes

    def _log(self) -> None:
        for note in self.plan.notes:
            log.info("%s", note)
        for entry, decision in self._decisions.items():
            log.debug("%s goes to %s, since %s", entry.name, decision.home, decision.reason)
        held = sum(item.nbytes for item in self._items if item.kind is Kind.FIXED)
        if held > self._budget.limit:
            entry = next(
                each for each, item in zip(self._entries, self._items, strict=True) if item.kind is Kind.FIXED
            )
            message = (
                f"{held:,} bytes of weights stay on the GPU, and max_weight_bytes is {self._budget.limit:,}. "
                f"One is {entry.name}, since {self._decisions[entry].reason}. "
                "fxpasses.restore gives every weight new memory, after which it can be offloaded"
            )
            warnings.warn(message, WeightBudgetWarning, stacklevel=1)

    def _needing_our_class(self, may_train: bool) -> set[Entry]:
        decisions = self._decisions
        gone = {entry.kind for entry, each in decisions.items() if each.home != Home("gpu")}
        # A resident matrix looks offloaded too, so that all the blocks of a model share one compile.
        # Where only experts have left, no block differs, and plain tensors cost the host less.
        are_alike = not gone or (Kind.STACK in gone and Kind.MATRIX not in gone)
        spills = may_train and training_bytes(self._items, USUAL_TRAINING) > self._gpu_bytes
        return {
            entry
            for entry in self._blocks
            if decisions[entry].home != Home("gpu")
            or not (entry.kind is Kind.SMALL or (are_alike and not (spills and entry.is_trained)))
        }

    def _give_our_class(self, entries: set[Entry]) -> None:
        for entry in entries:
            for tensor in entry.tensors:
                gain_class(tensor)
        blocks = self._blocks.items()
        unwatched = [(entry, block) for entry, block in blocks if block.streams is None and entry.is_watched]
        if watched := [block for entry, block in unwatched if all(map(is_offloaded, entry.tensors))]:
            self._device.synchronize()
        for block in watched:
            block.note_watched(self._device.current_stream())

    def _take_our_class(self, but_for: set[Entry]) -> None:
        """Only a plan that the program has asked for does so, as after a cast that lets the model fit."""
        for entry, block in self._blocks.items():
            if entry not in but_for and block.store.is_resident:
                for tensor in entry.tensors:
                    lose_class(tensor)
                block.note_plain_alias()

    def _watch_gradients(self) -> None:
        # Counting the frozen ones too, which may be unfrozen later.
        could_spill = sum(item.nbytes for item in self._items) * (1 + MOST_TRAINING) > self._gpu_bytes
        for tensor in (
            each for entry in self._blocks for each in entry.tensors if isinstance(each, nn.Parameter)
        ):
            (gradients.watch_gradients_of if could_spill else gradients.leave_gradients_of)(tensor)

    def _drop_other_caches(self) -> set[Entry]:
        """Does so before anything takes their room. Returns the weights that need a new address for that.

        A CUDA graph's cache stays as it is. But Inductor captures again when a weight has moved.
        """
        relocated = set()
        for entry, block in self._blocks.items():
            if not block.cache:
                continue
            cache, slots = experts_of(block), self._decisions[entry].slots
            if (slots, entry.expert_count) == (cache.slot_count, cache.expert_count):
                continue
            if not cache.is_captured:
                cache.resize(0)
                block.set_cache(
                    cache if slots is not None and entry.expert_count == cache.expert_count else None
                )
            elif self._is_asked and block.can_move:
                self._device.synchronize()
                block.set_cache(None)
                relocated.add(entry)
        return relocated

    def _new_homes(self, relocated: set[Entry], within_the_host: bool) -> dict[Entry, Home]:
        """In the order of the moves. Without `within_the_host`, none moves only to be pinned, or on disk."""
        homes = {}
        for entry, block in self._blocks.items():
            old, new = block.store.home, self._decisions[entry].home
            is_needed = old[1:] != new[1:] or "gpu" in (old.place, new.place)
            if block.can_move and (entry in relocated or (old != new and (within_the_host or is_needed))):
                # A tensor that is not of our class needs an address.
                homes[entry] = new if entry.is_watched or new == Home("gpu") else Home("pinned")
        order = sorted(homes, key=lambda entry: _ORDER_OF_MOVES.index((entry.home.place, homes[entry].place)))
        order = [entry for entry in order if homes[entry] != entry.home or entry in relocated]
        return {entry: homes[entry] for entry in (_trading(order, homes) if self._is_asked else order)}

    def _pinned_ahead(self, homes: dict[Entry, Home]) -> dict[Entry, Store | None]:
        """Pins for the first moves before any waits for the GPU, which meanwhile does what it has queued."""
        host, gpu = self._device.runtime.host, self._device.torch_device
        first = itertools.takewhile(
            lambda each: (each.home, homes[each]) == (Home("gpu"), Home("pinned")), homes
        )
        targets = {} if self._is_asked else {entry: host.new_pinned(entry.nbytes, gpu) for entry in first}
        if targets:
            host.slabs.earlier_streams(gpu, holds_the_host=True)
        return dict(targets)

    def _make_caches(self) -> None:
        for entry, block in self._blocks.items():
            if (slots := self._decisions[entry].slots) is not None and not block.store.is_resident:
                block.set_cache(block.cache or ExpertCache(block, entry.expert_count))
                if slots != (cache := experts_of(block)).slot_count and not cache.is_captured:
                    cache.resize(slots)

    def _tell_the_trace(self) -> None:
        trace = self._budget.trace
        trace.note_plan()
        for part in trace.parts.values():
            part.matrices = {}
        for entry, block in self._blocks.items():
            block.usage.reason, store = self._decisions[entry].reason, block.store
            if entry.part and entry.kind is Kind.MATRIX and not store.payload.is_resident:
                entry.part.matrices[block.number] = (store.payload if store.home.is_packed else store).nbytes
        trace.guess_order([block.usage for entry, block in self._blocks.items() if entry.kind is Kind.MATRIX])

    def _note_disk(self) -> None:
        budget, host = self._budget, self._device.runtime.host
        files = [
            payload
            for block in self._blocks.values()
            if isinstance(payload := block.store.payload, FileStore)
        ]
        # The ring may have had no room when they were made.
        ring = host.ring(self._device.torch_device) if files else None
        for store in files:
            store.ring = ring
        nbytes = sum(whole_pages(store.nbytes) for store in files)
        is_as_asked = budget.pin_limit is not None and host.slabs.nbytes + nbytes > host.pin_limit
        if nbytes and not (budget.uses_the_disk or is_as_asked):
            message = (
                f"{nbytes:,} bytes of offloaded weights could not be pinned, so they are read from a file in "
                f"{files[0].source.file.folder}. {host.slabs.nbytes:,} are pinned, and max_pinned_bytes is "
                f"{host.pin_limit:,}"
            )
            warnings.warn(message, WeightBudgetWarning, stacklevel=1)
        budget.note_disk(bool(nbytes))


def _trading(order: list[Entry], homes: dict[Entry, Home]) -> Iterator[Entry]:
    """Brings a pinned weight to the GPU as soon as others have left it the room, since the next to leave may
    need its pinned memory.
    """
    coming = deque(each for each in order if (each.home.place, homes[each].place) == ("pinned", "gpu"))
    places, early, room = {each: each.home.place for each in order}, set(), 0
    for entry in order:
        if entry not in early:
            yield entry
            if coming and coming[0] is entry:
                coming.popleft()
            room += entry.nbytes * (places[entry] == "gpu" != homes[entry].place)
        while coming and coming[0].nbytes <= room:
            room -= coming[0].nbytes
            early.add(coming[0])
            yield coming.popleft()


@contextmanager
def carrying(homes: dict[Entry, Home], device: Device) -> Iterator[Callable[[int], None]]:
    """Prepares the host for a block that takes the weights to these homes, and shows its progress."""

    def sizes(place: Place) -> list[int]:
        return [
            int(USUAL_SHARE * entry.nbytes) if home.is_compressed else entry.nbytes
            for entry, home in homes.items()
            if home.place == place and not (home == Home("disk") and moves.parked_store(entry.tensors[0]))
        ]

    total, pinned, in_files = sum(entry.nbytes for entry in homes), sizes("pinned"), sizes("disk")
    with (
        device.runtime.host.prepared_for(pinned, in_files, device.torch_device),
        progress_bar(total) as bar,
    ):
        yield bar.update
