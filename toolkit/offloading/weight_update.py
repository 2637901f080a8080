"""One weight's share of an optimizer's step: what is uploaded for it, and where its results go."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from fxpasses.runtime import streams
from fxpasses.runtime.lanes import Piece
from fxpasses.runtime.torch_storages import is_dense
from fxpasses.runtime.weights import Budget, weight_of

from . import moving
from .operands import map_values, values_in
from .torch_identity import is_offloaded, unwrapped
from .torch_subclasses import parts_of, with_parts_mapped


class Staged(NamedTuple):
    """Plain tensors in the GPU's own memory, for the whole weight or a slice."""

    # It has its gradient.
    weight: Any
    state: dict[str, Any]
    # For the id of each tensor in the state: that tensor, and the real one that it stands for.
    origins: dict[int, tuple[torch.Tensor, torch.Tensor]]
    # Of the weight and the gradient, before the step.
    versions: tuple[int, int]


class WeightUpdate:
    def __init__(
        self,
        parameter: Any,
        optimizer: Optimizer,
        budget: Budget,
        kind: Any,
        uses_lanes: bool,
        is_fenced: bool,
    ) -> None:
        self._parameter, self._optimizer, self._budget, self._kind = parameter, optimizer, budget, kind
        self._caller = torch.accelerator.current_stream(parameter.device.index)
        # It runs beside the caller's stream, which with `is_fenced` need not wait for it.
        self.uses_lanes, self.is_fenced = uses_lanes, is_fenced
        self.weight, self.gradient = unwrapped(parameter).detach(), unwrapped(parameter.grad).detach()
        self.state: dict[str, Any] = optimizer.state.get(parameter, {})
        tensors = [self.weight, self.gradient, *values_in(torch.Tensor, self.state)]
        large = [each for each in tensors if each.dim()]
        self.has_one_layout = all(
            (each.shape, each.stride()) == (self.weight.shape, self.weight.stride()) for each in large
        ) and all(next(parts_of(each)) is each and each.is_cuda for each in large)
        self.upload_count = sum(_is_on_the_host(part) for each in large for part in parts_of(each))
        # The whole tensors of state that is new in this step, which its slices fill.
        self._new_state: dict[str, torch.Tensor] = {}

    def _cut(self, tensor: torch.Tensor, part: slice | None) -> torch.Tensor:
        plain = unwrapped(tensor)
        if part is None or not plain.dim():
            return plain
        return plain.as_strided([part.stop - part.start], [1], plain.storage_offset() + part.start)

    def _is_last(self, part: slice | None) -> bool:
        return part is None or part.stop == self.weight.numel()

    def load(self, piece: Piece, part: slice | None) -> Staged:
        weight, gradient = (piece.load(self._cut(each, part)) for each in (self.weight, self.gradient))
        if (known := weight_of(self.gradient)) and known.scaling:
            known.scaling(gradient.as_strided([gradient.numel()], [1]))
        # Not on `self.weight` itself, which would hold the upload until the whole step ends.
        weight = weight.detach()
        weight.grad = gradient
        origins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def load(tensor: torch.Tensor) -> torch.Tensor:
            if not (tensor.dim() or self._is_last(part)):
                return self._copy_of_a_scalar(piece, tensor)
            copy = piece.load(self._cut(tensor, part)) if tensor.is_cuda else tensor
            origins[id(copy)] = copy, tensor
            return copy

        state = map_values(
            torch.Tensor, lambda each: with_parts_mapped(each, load, lambda same: same), self.state
        )
        return Staged(weight, state, origins, (weight._version, gradient._version))

    def _copy_of_a_scalar(self, piece: Piece, scalar: torch.Tensor) -> torch.Tensor:
        """Only the last slice counts the step. Its lane follows the caller, so the copy is made there."""
        if not scalar.is_cuda:
            return scalar.clone()
        with streams.current(self._caller):
            copy = unwrapped(scalar).clone()
        piece.stream.wait_stream(self._caller)
        piece.touch(copy)
        return copy

    def store(self, piece: Piece, part: slice | None, staged: Staged, *, is_unscaled: bool) -> None:
        weight, gradient = staged.weight, staged.weight.grad
        piece.store(self._cut(self.weight, part), weight)
        if weight._version != staged.versions[0] and _is_on_the_host(self.weight):
            torch.autograd.graph.increment_version(self._parameter)
        if is_unscaled or gradient._version != staged.versions[1]:
            piece.store(self._cut(self.gradient, part), gradient)
            if self._is_last(part) and (known := weight_of(self.gradient)):
                known.scaling = None

        def stored(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in staged.origins:
                origin = staged.origins[id(tensor)][1]
                if origin.is_cuda:
                    piece.store(self._cut(origin, part), tensor)
                return origin
            if not tensor.is_cuda or not (tensor.dim() or self._is_last(part)):
                return tensor
            if part is None or not tensor.dim():
                return self._placed(piece, tensor)
            if name not in self._new_state:
                self._new_state[name] = self._empty(
                    torch.empty_like(self.weight, dtype=tensor.dtype, device="meta")
                )
            piece.store(self._cut(self._new_state[name], part), tensor)
            return self._new_state[name]

        def stored_whole(name: str, value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            result = with_parts_mapped(value, lambda each: stored(name, each), lambda same: same)
            old = self.state.get(name)
            is_the_same = torch.is_tensor(old) and [*map(id, parts_of(old))] == [*map(id, parts_of(result))]
            return old if is_the_same else result

        state = {name: stored_whole(name, value) for name, value in staged.state.items()}
        if state and self._is_last(part):
            self._optimizer.state[self._parameter].update(state)

    def _placed(self, piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
        """Where a new tensor of the state lives from now on."""
        if not self._budget.has_room_for(tensor.nbytes) and is_dense(tensor):
            piece.store(unwrapped(home := self._empty(tensor)), tensor)
            return home
        self._budget.keep(tensor)
        piece.touch(tensor)
        tensor.record_stream(self._caller)
        return self._kind.over(tensor) if self.uses_lanes else tensor

    def _empty(self, layout: torch.Tensor) -> torch.Tensor:
        with streams.current(self._caller):
            home = moving.empty_in_the_budget(layout, self.weight.device, self._budget, self._kind)
        torch.accelerator.current_stream(self.weight.device.index).wait_stream(self._caller)
        return self._kind.over(home) if self.uses_lanes and not is_offloaded(home) else home


def _is_on_the_host(tensor: torch.Tensor) -> bool:
    weight = weight_of(tensor)
    return weight is not None and weight.host is not None
