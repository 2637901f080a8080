"""Takes an optimizer's step a piece at a time, so that each element crosses the link once each way.

The optimizer's own code does the work, on the GPU, so the bits are those of a resident model. It runs on a
stand-in for the optimizer that holds only the piece's uploads, while the real one stays whole throughout.
The caller's stream has waited for all the pieces when the step returns.
"""

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from fxpasses.offloading.tensor import copies
from fxpasses.offloading.tensor.operands import values_in
from fxpasses.offloading.tensor.torch_identity import gain_class, is_offloaded, is_ordinary, suits_foreach
from fxpasses.offloading.tensor.torch_subclasses import parts_of
from fxpasses.runtime import access, moves
from fxpasses.runtime.block import Block, block_of, lent
from fxpasses.runtime.budget import LEAST_BYTES, Budget, Role, WeightBudgetWarning
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.cache.lanes import LANE_COUNT, Piece, run_on_lanes, slices
from fxpasses.runtime.device import device_of
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.torch_storages import is_dense, is_in_backward, storage_of

from .gradients import plan_for_training
from .known_optimizers import Rule
from .weight_update import WeightUpdate

# What an elementwise update makes on the GPU at most, in its weight's size. And its state, if that is new.
_TEMPORARIES = _NEW_STATE = 3
# All that any other update takes, for each element. It works in float32.
_BYTES_PER_ELEMENT = 24
# Smaller pieces would cost the host more than the link.
_LEAST_PIECE_BYTES = 2**14

# The update of one weight, or of a slice of it.
Share = tuple[WeightUpdate, slice | None]


def managed_block(parameter: torch.Tensor) -> Block | None:
    """Returns the block of a parameter of an offloaded model, if training may not fit in the budget."""
    block = block_of(parameter) if parameter.is_cuda and parameter.layout == torch.strided else None
    if block and (block.budget.shares.is_tight or is_offloaded(parameter)) and is_ordinary(parameter):
        return block
    return None


def _budget_of(parameter: torch.Tensor) -> Budget | None:
    return block.budget if (block := managed_block(parameter)) else None


def state_of(parameter: torch.Tensor, states: dict[Any, Any]) -> list[torch.Tensor]:
    """Returns the parameter's state on its device, taken apart."""
    parts = (part for value in values_in(torch.Tensor, states.get(parameter, {})) for part in parts_of(value))
    return [part for part in parts if part.device == parameter.device and is_ordinary(part)]


def _tensors_of(parameter: torch.Tensor, optimizer: Optimizer) -> list[torch.Tensor]:
    has_gradient = parameter.grad is not None and is_ordinary(parameter.grad)
    return [parameter, *[parameter.grad] * has_gradient, *state_of(parameter, optimizer.state)]  # type: ignore[list-item]


def keep_or_evict(tensor: torch.Tensor, weight: Block, *, may_be_held: bool = False) -> None:
    """Counts a tensor of an optimizer's state, which goes to the host if the budget has no room for it.

    One that we meet only now stays if its address `may_be_held`, by a table or a CUDA graph.
    """
    is_new = block_of(tensor) is None
    block = copies.count(tensor, weight.device, weight.budget, Role.STATE)
    if block is None or block.role is not Role.STATE or not block.store.is_resident:
        return
    with block.device.lock:
        if is_new and may_be_held:
            block.give_out()
        is_alone = block.prove(known_tensors=1)
        if block.nbytes >= LEAST_BYTES and block.budget.free_bytes < 0 and block.can_move:
            if is_alone:
                block.note_watched(block.device.current_stream())
            gain_class(tensor)
            moves.move(block, Home("pinned"))


def stand_in_for(optimizer: Optimizer) -> Optimizer:
    """One with the same settings, and no weights."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
    return stand_in


def step(optimizer: Optimizer, rule: Rule) -> None:
    groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
    _make_room([each for _, parameters in groups for each in parameters], optimizer, rule)
    stand_in = stand_in_for(optimizer)
    for group, parameters in groups:
        if group.get("foreach", False) is None and not all(map(suits_foreach, parameters)):
            # One parameter of another class gives its whole group torch's loop, which rounds differently.
            group = {**group, "foreach": False}
        is_divisible = any(map(managed_block, parameters)) and _is_divisible(parameters, optimizer)
        for budget, run in itertools.groupby(parameters, _budget_of if is_divisible else lambda each: None):
            some = list(run)
            if budget is None:
                stand_in.param_groups, stand_in.state = [{**group, "params": some}], optimizer.state
                _step_whole(stand_in, rule, some)
            else:
                _Run(optimizer, rule, group, budget, some[0].device).update(some)


def _step_whole(stand_in: Optimizer, rule: Rule, parameters: list[torch.Tensor]) -> None:
    """The step keeps no address, so its plain tensors can still move later. New state is watched from now."""
    weights = {each: block for each in parameters if is_ordinary(each) and (block := block_of(each))}
    tensors = [each for weight in weights for each in (weight, *state_of(weight, stand_in.state))]
    fresh = [each for each in weights if not stand_in.state.get(each)]
    with lent([block for each in tensors if not is_offloaded(each) and (block := block_of(each))]):
        rule.step(stand_in)
    for parameter in fresh:
        for tensor in state_of(parameter, stand_in.state):
            copies.count(tensor, weights[parameter].device, weights[parameter].budget, Role.STATE)


def _make_room(parameters: list[torch.Tensor], optimizer: Optimizer, rule: Rule) -> None:
    """Has each budget's workspace hold the largest update that cannot be sliced, and its state fit."""
    weights = {parameter: block for parameter in parameters if (block := managed_block(parameter))}
    for parameter, weight in () if rule.is_elementwise else weights.items():
        budget = weight.budget
        if (needed := parameter.numel() * _BYTES_PER_ELEMENT) > budget.trace.least_workspace:
            budget.trace.least_workspace = needed
            budget.outdate(f"the update of {weight.name} cannot be sliced")
            if needed > budget.limit:
                message = (
                    f"{type(optimizer).__name__} updates each weight whole, which for one of them may take "
                    f"{needed:,} bytes, while max_weight_bytes is {budget.limit:,}"
                )
                warnings.warn(message, WeightBudgetWarning, stacklevel=1)
    for budget in {weight.budget for weight in weights.values()}:
        plan_for_training(budget)
    for parameter, weight in weights.items():
        for tensor in state_of(parameter, optimizer.state):
            keep_or_evict(tensor, weight, may_be_held=weight.is_held_by_a_graph)


def _is_divisible(parameters: list[Any], optimizer: Optimizer) -> bool:
    """An odd tensor makes torch choose other kernels for its whole group. And copies part what overlaps."""
    spans = []
    for parameter in parameters:
        gradient = parameter.grad
        if not (is_ordinary(parameter) and is_ordinary(gradient) and parameter.is_cuda):
            return False
        tensors = _tensors_of(parameter, optimizer)
        if gradient.dtype != parameter.dtype or not all(map(is_dense, tensors)):
            return False
        spans += [
            (storage_of(each)._cdata, each.storage_offset() * each.itemsize, each.nbytes) for each in tensors
        ]
    pairs = itertools.pairwise(sorted(spans))
    return not any(one[0] == other[0] and one[1] + one[2] > other[1] for one, other in pairs)


class _Run:
    """The update of some weights of one group and one budget."""

    def __init__(
        self, optimizer: Optimizer, rule: Rule, group: Any, budget: Budget, device: torch.device
    ) -> None:
        self._optimizer, self._rule, self._budget, self._device = optimizer, rule, budget, device_of(device)
        self._stand_in, self._settings = stand_in_for(optimizer), {**group, "params": []}

    def update(self, parameters: list[torch.Tensor]) -> None:
        caller, room = self._device.current_stream(), self._budget.shares.workspace
        with self._device.lock, ExitStack() as loans:
            if not is_in_backward():
                # No weight is being uploaded, and larger pieces cost the host less.
                cache_of(self._device).drop_uploads()
                room += self._budget.window_left
            tensors = (each for parameter in parameters for each in _tensors_of(parameter, self._optimizer))
            for block in dict.fromkeys(filter(None, map(block_of, tensors))):
                moves.make_plain(block)
                access.use(block)
                loans.enter_context(lent([block]))
            updates = [WeightUpdate(each, self._optimizer, self._budget, loans) for each in parameters]
            if self._rule.is_elementwise:
                updates.sort(key=lambda update: update.uses_lanes)
            for uses_lanes, run in itertools.groupby(updates, lambda update: update.uses_lanes):
                if uses_lanes:
                    self._on_the_lanes(list(run), caller, room)
                else:
                    for shares in self._pieces(list(run), room):
                        self._run(shares, Piece(caller, []))

    def _on_the_lanes(self, updates: list[WeightUpdate], caller: torch.Stream, room: int) -> None:
        whole = [self._cost(update, None) for update in updates if not self._can_slice(update)]
        width = min(max(room // max([1, *whole]), 1), LANE_COUNT)
        works = (functools.partial(self._run, shares) for shares in self._pieces(updates, room // width))
        run_on_lanes(works, caller, width)

    def _can_slice(self, update: WeightUpdate) -> bool:
        return self._rule.is_elementwise and update.has_one_layout

    def _cost(self, update: WeightUpdate, part: slice | None) -> int:
        """The GPU memory that a part of the update takes."""
        length = update.weight.numel() if part is None else part.stop - part.start
        if not self._rule.is_elementwise:
            return length * _BYTES_PER_ELEMENT
        count = update.upload_count + _TEMPORARIES + _NEW_STATE * (not update.state)
        return length * update.weight.itemsize * count

    def _pieces(self, updates: list[WeightUpdate], room: int) -> Iterator[list[Share]]:
        piece: list[Share] = []
        left = room = max(room, _LEAST_PIECE_BYTES)
        for update in updates:
            parts: list[slice | None] = [None]
            if self._cost(update, None) > room and self._can_slice(update):
                parts = [*slices(update.weight.numel(), room // self._cost(update, slice(0, 1)))]
            for part in parts:
                # A slice's scalars, such as its count of steps, are those from before the weight's first.
                if piece and (self._cost(update, part) > left or piece[-1][0] is update):
                    yield piece
                    piece, left = [], room
                piece.append((update, part))
                left -= self._cost(update, part)
        yield piece

    def _run(self, shares: list[Share], piece: Piece) -> None:
        staged = [update.load(piece, part) for update, part in shares]
        self._stand_in.param_groups = [{**self._settings, "params": [each.weight for each in staged]}]
        self._stand_in.state = defaultdict(dict, {each.weight: each.state for each in staged})
        # A fused kernel unscales the gradient in place, and raises no version.
        is_unscaled = torch.is_tensor(getattr(self._optimizer, "grad_scale", None))
        try:
            self._rule.step(self._stand_in)
            for (update, part), each in zip(shares, staged, strict=True):
                update.store(piece, part, each, is_unscaled=is_unscaled)
        finally:
            self._stand_in.param_groups, self._stand_in.state = [], defaultdict(dict)
