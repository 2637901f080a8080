"""Takes an optimizer's step a piece at a time, so that each element crosses the link once each way.

The optimizer's own code does the work, on the GPU, so the bits are those of a resident model. It runs on a
stand-in for the optimizer that holds only the piece's uploads, while the real one stays whole throughout.

`kind` is always the class of offloaded tensors, which itself calls on this module.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from fxpasses.runtime import weight_access
from fxpasses.runtime.lanes import LANE_COUNT, Piece, slices
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.torch_storages import at_the_end_of_backward, is_dense, is_in_backward
from fxpasses.runtime.weights import Budget, WeightBudgetWarning, weight_of

from . import moving
from .inventory import is_ordinary
from .known_optimizers import Rule
from .operands import map_values, values_in
from .torch_identity import is_offloaded, set_gradient
from .torch_subclasses import parts_of
from .weight_update import WeightUpdate

# What an elementwise update makes on the GPU at most, in its weight's size. And its state, if that is new.
_TEMPORARIES = _NEW_STATE = 3
# All that any other update takes, for each element. It works in float32.
_BYTES_PER_ELEMENT = 24
# Smaller pieces would cost the host more than the link.
_LEAST_PIECE_BYTES = 2**14

Part = tuple[WeightUpdate, slice | None]


def budget_of(parameter: torch.Tensor) -> Budget | None:
    """That of the offloaded model which the parameter belongs to, if training may not fit in it."""
    weight = weight_of(parameter) if parameter.is_cuda and parameter.layout == torch.strided else None
    if weight and (weight.budget.is_tight or is_offloaded(parameter)) and is_ordinary(parameter):
        return weight.budget
    return None


def plan_for_training(budget: Budget) -> None:
    """Places the model now, since a call that is already compiled would not."""
    budget.note_training()
    if budget.is_outdated and (keepers := budget.keepers):
        keepers[0].place_if_changed()


def state_of(parameter: torch.Tensor, optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameter's state on its device, taken apart."""
    values = values_in(torch.Tensor, optimizer.state.get(parameter, {}))
    parts = (part for value in values for part in parts_of(value))
    return [part for part in parts if part.device == parameter.device and is_ordinary(part)]


def tensors_of(parameter: torch.Tensor, optimizer: Optimizer) -> list[torch.Tensor]:
    has_gradient = parameter.grad is not None and is_ordinary(parameter.grad)
    return [parameter, *[parameter.grad] * has_gradient, *state_of(parameter, optimizer)]  # type: ignore[list-item]


def stand_in_for(optimizer: Optimizer) -> Optimizer:
    """One with the same settings, and no weights."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
    return stand_in


def step(optimizer: Optimizer, rule: Rule, kind: Any) -> None:
    groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
    _make_room([each for _, parameters in groups for each in parameters], optimizer, rule, kind)
    stand_in = stand_in_for(optimizer)
    for group, parameters in groups:
        is_divisible = _is_divisible(parameters, optimizer)
        for budget, run in itertools.groupby(parameters, budget_of if is_divisible else lambda each: None):
            some = list(run)
            if budget is None:
                stand_in.param_groups, stand_in.state = [{**group, "params": some}], optimizer.state
                rule.step(stand_in)
            else:
                _Run(optimizer, rule, group, budget, some[0].device, kind).update(some)


def _make_room(parameters: list[torch.Tensor], optimizer: Optimizer, rule: Rule, kind: Any) -> None:
    """Has each budget's workspace hold the largest update that cannot be sliced, and its state fit."""
    budgets = {parameter: budget for parameter in parameters if (budget := budget_of(parameter))}
    for parameter, budget in () if rule.is_elementwise else budgets.items():
        if (needed := parameter.numel() * _BYTES_PER_ELEMENT) > budget.least_workspace:
            budget.least_workspace, budget.is_outdated = needed, True
            if needed > budget.limit:
                message = (
                    f"{type(optimizer).__name__} updates each weight whole, which for one of them may take "
                    f"{needed:,} bytes, while max_weight_bytes is {budget.limit:,}"
                )
                warnings.warn(message, WeightBudgetWarning, stacklevel=1)
    for budget in set(budgets.values()):
        plan_for_training(budget)
    for parameter, budget in budgets.items():
        for tensor in state_of(parameter, optimizer):
            moving.keep_or_move(tensor, budget, kind)


def _is_divisible(parameters: list[Any], optimizer: Optimizer) -> bool:
    """An odd tensor makes torch choose other kernels for its whole group. And copies part what overlaps."""
    spans = []
    for parameter in parameters:
        gradient = parameter.grad
        if not (is_ordinary(parameter) and is_ordinary(gradient) and parameter.is_cuda):
            return False
        tensors = tensors_of(parameter, optimizer)
        if gradient.dtype != parameter.dtype or not all(map(is_dense, tensors)):
            return False
        spans += [
            (moving.storage_of(each)._cdata, each.storage_offset() * each.itemsize, each.nbytes)
            for each in tensors
        ]
    pairs = itertools.pairwise(sorted(spans))
    return not any(one[0] == other[0] and one[1] + one[2] > other[1] for one, other in pairs)


class _Run:
    """The update of some weights of one group and one budget."""

    def __init__(
        self, optimizer: Optimizer, rule: Rule, group: Any, budget: Budget, device: torch.device, kind: Any
    ) -> None:
        self._optimizer, self._rule, self._budget, self._kind = optimizer, rule, budget, kind
        self._pool, self._caller = pool_of(device), torch.accelerator.current_stream(device.index)
        self._stand_in = stand_in_for(optimizer)
        # The program may write to these, as a scheduler does, before a lane has read them.
        self._settings = map_values(torch.Tensor, _snapshot, {**group, "params": []})
        self._scaler = {
            name: _snapshot(value)
            for name in ("grad_scale", "found_inf")
            if torch.is_tensor(value := getattr(optimizer, name, None))
        }
        vars(self._stand_in).update(self._scaler)

    def update(self, parameters: list[torch.Tensor]) -> None:
        updates = [self._prepared(parameter) for parameter in parameters]
        if self._rule.is_elementwise:
            updates.sort(key=lambda update: update.uses_lanes)
        with self._pool.lock:
            for uses_lanes, run in itertools.groupby(updates, lambda update: update.uses_lanes):
                (self._on_the_lanes if uses_lanes else self._on_the_caller)(list(run))

    def _on_the_caller(self, updates: list[WeightUpdate]) -> None:
        for parts in self._pieces(updates, self._budget.workspace):
            self._run(Piece(self._caller), parts)

    def _on_the_lanes(self, updates: list[WeightUpdate]) -> None:
        pool, room = self._pool, self._budget.workspace
        whole = [self._cost(update, None) for update in updates if not self._can_slice(update)]
        lanes, width = pool.lanes(self._caller), min(max(room // max([1, *whole]), 1), LANE_COUNT)
        try:
            for parts in self._pieces(updates, room // width):
                with lanes.piece(width) as piece:
                    self._run(piece, parts)
        finally:
            if not all(update.is_fenced for update in updates):
                lanes.finish(self._caller)
        if is_in_backward() and lanes.end is not None:
            # The hook is about to drop these, and backward must not outrun their memory.
            for update in updates:
                pool.downloads(self._caller).hold(update.gradient, lanes.end, self._budget.workspace_share)
            at_the_end_of_backward(pool.finish_downloads)

    def _prepared(self, parameter: Any) -> WeightUpdate:
        is_fresh = is_in_backward() and is_offloaded(parameter) and weight_of(parameter.grad) is None
        if is_fresh and not vars(parameter).get("_given_gradient"):
            self._budget.keep(parameter.grad)
            set_gradient(parameter, self._kind.over(parameter.grad))
        tensors = tensors_of(parameter, self._optimizer)
        weights = [weight_of(tensor) for tensor in tensors]
        for at, weight in enumerate(weights):
            if weight:
                weight_access.use(weight, parameter.device, scales_it=at == 1)
        uses_lanes = is_offloaded(parameter) or any(weight and weight.host for weight in weights)
        # Autograd still holds a fresh gradient, but is done with it.
        is_fenced = uses_lanes and all(
            moving.is_watched(each) or (is_fresh and at == 1 and is_offloaded(each))
            for at, each in enumerate(tensors)
        )
        return WeightUpdate(parameter, self._optimizer, self._budget, self._kind, uses_lanes, is_fenced)

    def _can_slice(self, update: WeightUpdate) -> bool:
        return self._rule.is_elementwise and update.has_one_layout

    def _cost(self, update: WeightUpdate, part: slice | None) -> int:
        """The GPU memory that a part of the update takes."""
        length = update.weight.numel() if part is None else part.stop - part.start
        if not self._rule.is_elementwise:
            return length * _BYTES_PER_ELEMENT
        copies = update.upload_count + _TEMPORARIES + _NEW_STATE * (not update.state)
        return length * update.weight.itemsize * copies

    def _pieces(self, updates: list[WeightUpdate], room: int) -> Iterator[list[Part]]:
        piece: list[Part] = []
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

    def _run(self, piece: Piece, parts: list[Part]) -> None:
        for tensor in values_in(torch.Tensor, (self._settings, self._scaler)):
            if tensor.is_cuda:
                tensor.record_stream(piece.stream)
        staged = [update.load(piece, part) for update, part in parts]
        self._stand_in.param_groups = [{**self._settings, "params": [each.weight for each in staged]}]
        self._stand_in.state = defaultdict(dict, {each.weight: each.state for each in staged})
        try:
            self._rule.step(self._stand_in)
            for (update, part), each in zip(parts, staged, strict=True):
                # A fused kernel unscales the gradient in place, and raises no version.
                update.store(piece, part, each, is_unscaled="grad_scale" in self._scaler)
        finally:
            self._stand_in.param_groups, self._stand_in.state = [], defaultdict(dict)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_cuda else tensor
