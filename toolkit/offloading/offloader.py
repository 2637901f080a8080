"""`Offloader`: some models and their limits. It makes a new plan whenever the last one is outdated."""

import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxpasses.runtime import moves
from fxpasses.runtime.block import Block, block_of, explain_a_refused_read
from fxpasses.runtime.budget import Role, log
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import Device
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import is_in_backward
from fxpasses.runtime.trace import Part

from . import low_bit_copies, membership, out_of_memory, torch_watching
from .adapters import savers, transformers_cache
from .inventory import Entry, Slot, entries_of, packed_weights, refuse_sharded, slots_of, tensors_in
from .membership import Member, member_of, offloader_of
from .parts import entry_points, list_parts, parts_in, together, tokens_in
from .placing import Placing
from .tensor.operands import values_in
from .tensor.torch_identity import is_offloaded
from .tensor.torch_packed import unpack
from .tensor.torch_tensor import hidden_from_dynamo
from .tensor.torch_traced import is_transforming, wants_cuda_graphs
from .training import torch_saved_tensors

# Of the weights that could not move, so many are looked at again in each call.
_STUCK_CHECKED = 32
# With no more rows than this, a matmul takes a small part of its weight's upload on any card.
_MOST_ROWS_OF_A_SHORT_CALL = 256


class Offloader:
    """Every module of its models holds it, so it lasts as long as any piece of them."""

    def __init__(
        self, device: Device, limit: int, pin_limit: int | None = None, compresses: bool = False
    ) -> None:
        self.device, self.budget = device, device.add_budget(limit, pin_limit, compresses)
        self.budget.offloader = weakref.ref(self)
        # The last plan's reasons for the budget's shares.
        self.notes: tuple[str, ...] = ()
        # Its weights are CPU tensors only because a file holds them so.
        self.awaits_arrival = False
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        # The modules that it was given, with their names.
        self._given: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        # The part that each module with our hooks belongs to. And the hot ones.
        self._parts: weakref.WeakKeyDictionary[nn.Module, Part] = weakref.WeakKeyDictionary()
        self._hot_parts: list[Part] = []
        # The blocks that could not move, each with the number of the models' tensors over it.
        self._stuck: deque[tuple[weakref.ref[Block], int]] = deque()
        self._expects_training = self._is_changing = False

    @property
    def limits(self) -> tuple[int, int | None, bool]:
        """The arguments for another like it, after the device."""
        return self.budget.limit, self.budget.pin_limit, self.budget.compresses

    def __deepcopy__(self, memo: dict[int, Any]) -> "Offloader":
        """The copy of a whole model gets limits of its own. That of a piece stays under these."""
        is_whole = any(id(model) in memo for model in self.models())
        memo[id(self)] = Offloader(self.device, *self.limits) if is_whole else self
        return memo[id(self)]

    # Its models.

    def expect(self, module: nn.Module, name: str | None = None) -> Member:
        """Takes in a module, which may still be being built. With a `name`, it is a model of its own."""
        self._modules[module] = None
        if name is not None:
            self._given[module] = name
        self.budget.outdate("a module has come")
        return membership.enroll(module, self)

    def add(self, model: nn.Module, name: str) -> None:
        """Takes a model over from any other offloader."""
        placed = {each for each in model.modules() if (member := member_of(each)) and member.has_been_placed}
        release(model)
        for module in model.modules():
            self.expect(module, name if module is model else None).has_been_placed = module in placed

    def name_of(self, module: nn.Module) -> str | None:
        return self._given.get(module)

    def models(self) -> dict[nn.Module, str]:
        """Returns its outermost modules with their names: those it was given, or what is left of them."""
        outermost, inner = dict[nn.Module, str](), set[nn.Module]()
        for module in [*self._given, *self._modules]:
            if module not in inner and module not in outermost and "_modules" in vars(module):
                outermost[module] = self._given.get(module, "")
                inner.update(each for each in module.modules() if each is not module)
        return {module: name for module, name in outermost.items() if module not in inner}

    def is_a_whole_model(self, module: nn.Module) -> bool:
        return module in self._given or (not self._given and [*self.models()] == [module])

    # Events.

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.awaits_arrival and any(tensor.is_cuda for tensor in values_in(torch.Tensor, (args, kwargs))):
            self.arrive()
        budget, trace = self.budget, self.budget.trace
        is_outermost = not (is_in_backward() or trace.is_in_another_call(module))
        trace.enter_call(module)
        low_bit_copies.drop_unless_in_use(budget)
        self._note_mode(torch.is_grad_enabled() and module.training)
        if is_outermost and (budget.compresses or budget.shares.room):
            self._note_size_of_call(module, tokens_in(args, kwargs))
        if not is_in_backward():
            self.place_if_outdated()
        if is_outermost and (part := self._parts.get(module)):
            self._start_call(part, args, kwargs)
        if torch.jit.is_tracing():
            # The traced module holds the weights in C++, which reads them where they lie.
            for tensor in filter(is_offloaded, tensors_in(module)):
                if block := block_of(tensor):
                    moves.make_addressable(block)
                    block.note_plain_alias()

    def _start_call(self, part: Part, args: Any, kwargs: Any) -> None:
        tensors = (each for each in values_in(torch.Tensor, (args, kwargs)) if not each.is_nested)
        nbytes = None if is_transforming() else sum(each.numel() * each.itemsize for each in tensors)
        if not isinstance(nbytes, int):
            return
        if not giving_way.is_worth_following(part, self.budget, self.device, nbytes):
            return giving_way.end_the_last_call(self.budget, self.device)
        transformers_cache.note_caches(kwargs.values())
        giving_way.start_call(part, self.budget, self.device, nbytes)
        self.place_if_outdated()
        torch_watching.start(self.budget, self.device)
        if torch_watching.is_on() or torch_saved_tensors.has_run_out(self.budget):
            torch_saved_tensors.start(self.budget, self.device)

    def after_call(self, module: nn.Module, *arguments: Any) -> None:
        self.budget.trace.leave_call(module)
        if not (is_in_backward() or self.budget.trace.is_in_another_call(module)):
            torch_watching.stop()
            torch_saved_tensors.stop()
            # torch calls this hook while it handles the call's exception, if there is one.
            out_of_memory.explain(sys.exception(), self.device)
            explain_a_refused_read(sys.exception())
            giving_way.end_call(self.device, has_failed=isinstance(sys.exception(), torch.OutOfMemoryError))
        if self.budget.trace.is_training and not is_in_backward():
            cache_of(self.device).evictions.finish_all()
            # The call may have shown that more weights are trained, which backward needs room for.
            self.place_if_outdated()

    def before_saving(self, module: nn.Module, *arguments: Any) -> None:
        savers.watch()

    @torch.compiler.assume_constant_result
    @hidden_from_dynamo
    def before_tracing(self, may_train: bool) -> None:
        """Dynamo calls this as it traces, and leaves it out of the graph."""
        self._note_mode(may_train)
        if wants_cuda_graphs():
            self.budget.expect_graphs()
        for tensor in (each for module in list(self._modules) for each in module._parameters.values()):
            if (
                tensor is not None
                and is_offloaded(tensor)
                and tensor.requires_grad
                and (block := block_of(tensor))
            ):
                self.budget.note_trained(block.usage)
        self.place_if_outdated()

    def arrive(self) -> None:
        for model in self.models():
            nn.Module.cuda(model, self.device.torch_device)

    def _note_mode(self, may_train: bool) -> None:
        """Only an offloaded tensor has its gradient leave a compiled backward."""
        if may_train and self.budget.shares.is_tight and not self._expects_training:
            self._expects_training = True
            if not self.budget.shares.window:
                self.budget.outdate("a call may lead to training")

    def _note_size_of_call(self, module: nn.Module, tokens: int) -> None:
        trace = self.budget.trace
        trace.is_short = tokens <= _MOST_ROWS_OF_A_SHORT_CALL and not trace.is_training
        is_the_work = module in trace.parts and trace.parts[module].is_hot
        if self.budget.compresses and is_the_work and trace.call_sizes.wants_a_change(tokens):
            start = time.monotonic()
            self.budget.outdate(f"calls of {tokens:,} rows would be quicker with other weights compressed")
            self.place_if_outdated()
            trace.call_sizes.change_seconds = time.monotonic() - start

    # Plans.

    @contextmanager
    def changing(self) -> Iterator[bool]:
        """Puts off plans while the block changes the models. Yields whether it is the outermost."""
        was_changing, self._is_changing = self._is_changing, True
        try:
            yield not was_changing
        finally:
            self._is_changing = was_changing

    def place_if_outdated(self) -> None:
        """Makes a new plan if one is due, unless some work that has a weight's address may be underway."""
        self.device.runtime.run_deferred()
        if self._stuck:
            self._look_at_the_stuck()
        if not self.budget.why_outdated or self._is_changing:
            return
        with self.device.lock:
            is_alone = self.budget.trace.calling_threads() <= {threading.get_ident()}
            is_captured = self.device.runtime.graphs.is_any_underway or is_capturing(self.device.torch_device)
            if is_alone and not (is_captured or is_transforming() or self._has_borrowed_weights()):
                self.place()

    def _has_borrowed_weights(self) -> bool:
        """`functional_call` puts the caller's own tensors in the model for the length of a call."""
        tables = (vars(module).get("_parameters", {}) for module in list(self._modules))
        return not all(
            each is None or isinstance(each, nn.Parameter) for table in tables for each in table.values()
        )

    def _look_at_the_stuck(self) -> None:
        with self.device.lock:
            for _ in range(min(len(self._stuck), _STUCK_CHECKED)):
                reference, known_tensors = self._stuck[0]
                self._stuck.rotate()
                block = reference()
                if block and (block.prove(known_tensors) or block.streams is not None) and block.can_move:
                    self.budget.outdate(f"{block.name} can now move")

    def place(self, *, is_asked: bool = False, arriving: Sequence[nn.Module] = ()) -> dict[Entry, Home]:
        """Makes a plan and carries it out. Returns the homes of the CPU tensors of the `arriving` models.

        One that the program `is_asked` for, by `offload` or a conversion, starts afresh.
        """
        budget = self.budget
        log.info(
            "planning %s bytes, since %s", f"{budget.limit:,}", budget.why_outdated or "it was asked for"
        )
        with self.device.lock, self.changing(), torch.no_grad():
            models = self.models()
            refuse_sharded(whole := together((name, model) for model, name in models.items()))
            entries = self._entries(whole, arriving)
            self._note_parts(models, entries)
            hot_parts, was_hot = (
                [part for part in budget.trace.parts.values() if part.is_hot],
                self._hot_parts,
            )
            placing = Placing(entries, budget, self.device, is_asked=is_asked)
            # Moving between the disk and pinned memory is slow, and only worth it if other parts are hot.
            placing.carry_out(
                self._expects_training, moves_within_the_host=bool(arriving) or hot_parts != was_hot
            )
            self.notes, self._hot_parts, self._stuck = placing.plan.notes, hot_parts, deque(placing.stuck())
            for member in filter(None, map(member_of, whole.modules())) if not arriving else ():
                member.has_been_placed = True
        return placing.awaited()

    def _entries(self, whole: nn.Module, arriving: Sequence[nn.Module]) -> list[Entry]:
        """A module or a weight that another offloaded model shares stays that model's."""
        for module in whole.modules():
            if offloader_of(module) is None and (module is not whole or module in self._modules):
                self.expect(module)
        coming = {module for each in arriving for module in each.modules()}
        slots = [
            slot
            for slot in slots_of(whole)
            if offloader_of(slot.module) is self and (not slot.tensor.is_cpu or slot.module in coming)
        ]
        limit = min(self.budget.limit, giving_way.room_for_good(self.budget, self.device))
        if not arriving:
            _unpack_if_all_fits(slots, limit)
        entries = entries_of(slots, self.device, limit, with_cpu=bool(arriving))
        return [
            entry for entry in entries if entry.slots[0].module in coming or not self._is_foreign(entry.block)
        ]

    def _is_foreign(self, block: Block | None) -> bool:
        if block is None or block.budget is self.budget or block.role is not Role.WEIGHT:
            return False
        return (other := block.budget.offloader()) is not None and bool(other._modules)

    def _note_parts(self, models: dict[nn.Module, str], entries: list[Entry]) -> None:
        trace = self.budget.trace
        named = {module: "" for module in trace.parts if module in models}
        for model, name in models.items():
            found = parts_in(model, name)
            named |= found if model in self._given or not self._given else {}
            for module in dict.fromkeys([model, *(each for part in found for each in entry_points(part))]):
                membership.add_hooks(module)
        list_parts(trace, named)
        owners = {module: part for top, part in reversed([*trace.parts.items()]) for module in top.modules()}
        self._parts = weakref.WeakKeyDictionary(
            {each: part for top, part in trace.parts.items() for each in entry_points(top)}
        )
        for entry in entries:
            entry.part = owners.get(entry.slots[0].module)


def _unpack_if_all_fits(slots: list[Slot], limit: int) -> None:
    """The model then runs as its library's own, which expands each weight only once."""
    if weights := packed_weights(slots):
        sizes = {id(slot.tensor): slot.tensor.numel() * slot.tensor.itemsize for slot in slots}
        for weight in weights if sum(sizes.values()) <= limit else ():
            unpack(weight)


def release(model: nn.Module) -> None:
    """Takes the model's modules from whichever offloaders they have."""
    for module in model.modules():
        if offloader := offloader_of(module):
            offloader._modules.pop(module, None)
            offloader._given.pop(module, None)
            offloader.budget.outdate("a model has gone")
        membership.dismiss(module)
