"""Keeps an optimizer's state in the budget when it is made, loaded and stepped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from fxpasses.offloading.tensor.torch_identity import gain_class, is_offloaded, is_ordinary
from fxpasses.offloading.tensor.torch_packed import PackedWeight, unpack
from fxpasses.offloading.tensor.torch_subclasses import parts_of, with_parts_mapped
from fxpasses.runtime import moves
from fxpasses.runtime.block import Address, Block, block_of
from fxpasses.runtime.budget import LEAST_BYTES, Role
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.streams import is_capturing

from . import updates
from .gradients import plan_for_training
from .known_optimizers import rule_of
from .updates import managed_block


def _parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in vars(optimizer).get("param_groups", ()) for each in group["params"])


def _block_of(parameter: torch.Tensor) -> Block | None:
    return block_of(parameter) if is_ordinary(parameter) else None


def note_parameters(parameters: Iterable[torch.Tensor]) -> None:
    """Plans for the training of the models that an optimizer has parameters of."""
    parameters = [
        unpack(each) if isinstance(each, PackedWeight) and each.requires_grad else each for each in parameters
    ]
    for budget in {block.budget for each in parameters if (block := managed_block(each))}:
        plan_for_training(budget)


def before_a_step(optimizer: Optimizer, *arguments: Any) -> None:
    if torch.compiler.is_compiling() or not any(map(_block_of, _parameters_of(optimizer))):
        return
    hooks = optimizer._optimizer_step_pre_hooks
    if earlier := [key for key, hook in hooks.items() if hook is _take_the_step]:
        del hooks[earlier[0]]
    else:
        _note_first_step(optimizer)
    # As the last hook, since the program's own may change the gradients. torch has yet to go through these.
    optimizer.register_step_pre_hook(_take_the_step)


def _note_first_step(optimizer: Optimizer) -> None:
    note_parameters(_parameters_of(optimizer))
    # A pickle holds offloaded state as CPU tensors. Other libraries' optimizers may want theirs there.
    if type(optimizer).__module__.startswith("torch.optim") or rule_of(optimizer):
        for parameter, state in optimizer.state.items():
            if torch.is_tensor(parameter) and managed_block(parameter):
                state.update(_arrived(parameter, state))


def _take_the_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the step of an optimizer that we know, and leaves torch one with no weights."""
    if torch.compiler.is_compiling():
        return None
    first = next(filter(None, map(_block_of, _parameters_of(optimizer))), None)
    if first is None or is_capturing(first.store.device):
        return None
    if (rule := rule_of(optimizer)) is None:
        is_managed = any(map(managed_block, _parameters_of(optimizer)))
        if is_managed and getattr(optimizer.state, "default_factory", None) is dict:
            optimizer.state.default_factory = _NewState(optimizer.state)  # type: ignore[attr-defined]
        return None
    with torch.no_grad():
        # With no weights, this only calls the closure.
        loss = rule.step(updates.stand_in_for(optimizer), *args[1:], **kwargs)
    # The pieces need version counters, to tell what the step has written.
    with torch.inference_mode(False), torch.no_grad():
        updates.step(optimizer, rule)
    return (updates.stand_in_for(optimizer), lambda: loss), {}


class _NewState:
    """Makes each weight's empty state during the step of an optimizer that we do not know.

    The state of the weight before is complete by then, and so can go into the budget.
    """

    def __init__(self, state: dict[Any, Any]) -> None:
        self._state = state

    def __call__(self) -> dict[str, Any]:
        _place_state_of(next(reversed(self._state), None), self._state)
        return {}

    def __reduce__(self) -> Any:
        """A step that fails leaves it in place."""
        return getattr, (defaultdict(dict), "default_factory")


def after_a_step(optimizer: Optimizer, *arguments: Any) -> None:
    if torch.compiler.is_compiling() or not isinstance(
        getattr(optimizer.state, "default_factory", None), _NewState
    ):
        return
    optimizer.state.default_factory = dict  # type: ignore[attr-defined]
    for parameter in _parameters_of(optimizer):
        _place_state_of(parameter, optimizer.state)


def _place_state_of(parameter: Any, states: dict[Any, Any]) -> None:
    """An optimizer that has taken its weight's address may have its state's in a table too."""
    if torch.is_tensor(parameter) and (weight := managed_block(parameter)):
        for tensor in updates.state_of(parameter, states):
            updates.keep_or_evict(tensor, weight, may_be_held=weight.address is Address.GIVEN_OUT)


def with_state_in_the_budget(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a `state_dict` whose tensors torch need not put on the GPU to load them."""
    if not any(map(managed_block, _parameters_of(optimizer))):
        return saved
    note_parameters(_parameters_of(optimizer))
    keys = (key for group in saved["param_groups"] for key in group["params"])
    # torch itself reports groups that differ in size.
    parameters = dict(zip(keys, _parameters_of(optimizer), strict=False))
    state = {
        key: _arrived(parameters[key], values) if key in parameters else values
        for key, values in saved["state"].items()
    }
    return {**saved, "state": state}


def _arrived(parameter: torch.Tensor, state: Any) -> Any:
    """Returns the state with its CPU tensors on the parameter's device."""
    if not isinstance(state, dict) or (weight := managed_block(parameter)) is None:
        return state

    def arrive(part: torch.Tensor) -> torch.Tensor:
        return _part_arrived(part, weight, may_stay_on_the_host=is_offloaded(parameter))

    def is_moved(value: Any) -> bool:
        return torch.is_tensor(value) and value.numel() > 1 and all(map(is_ordinary, parts_of(value)))

    return {
        name: with_parts_mapped(value, arrive, arrive) if is_moved(value) else value
        for name, value in state.items()
    }


def _part_arrived(part: torch.Tensor, weight: Block, *, may_stay_on_the_host: bool) -> torch.Tensor:
    if not part.is_cpu:
        return part
    if part.nbytes < LEAST_BYTES or not may_stay_on_the_host:
        return part.to(weight.store.device)
    with weight.device.lock:
        return gain_class(moves.from_the_cpu(part, weight.device, weight.budget, Role.STATE, Home("pinned")))
