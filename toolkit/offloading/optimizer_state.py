"""Hooks on optimizers, which keep their state in the budget when it is made, loaded and stepped.

`kind` is always the class of offloaded tensors, which itself calls on this module.
"""

import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxpasses.runtime import weight_access
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.weights import LEAST_BYTES, Budget, weight_of

from . import moving, updates
from .inventory import is_ordinary
from .known_optimizers import rule_of
from .torch_identity import is_offloaded
from .torch_subclasses import parts_of, with_parts_mapped
from .updates import budget_of


def watch(optimizer: Optimizer, parameters: Iterable[torch.Tensor], kind: Any) -> None:
    """For an optimizer that has these parameters, or is about to."""
    budgets = {budget for parameter in parameters if (budget := budget_of(parameter))}
    for budget in budgets:
        updates.plan_for_training(budget)
    if budgets and not _is_watched(optimizer):
        optimizer.register_load_state_dict_pre_hook(functools.partial(_with_state_in_the_budget, kind))
        # A pickle holds offloaded state as CPU tensors. Other libraries' optimizers may want theirs there.
        if type(optimizer).__module__.startswith("torch.optim") or rule_of(optimizer):
            for parameter, state in optimizer.state.items():
                if torch.is_tensor(parameter) and budget_of(parameter):
                    state.update(_arrived(kind, parameter, state))


def _is_watched(optimizer: Optimizer) -> bool:
    hooks = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", {})
    return any(getattr(hook, "func", None) is _with_state_in_the_budget for hook in hooks.values())


def watch_those_made_before(kind: Any) -> None:
    """One of them may load its state before its first step."""
    classes = [Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    for optimizer in gc.get_referrers(*classes):
        if type(optimizer) in classes and "_optimizer_load_state_dict_pre_hooks" in vars(optimizer):
            watch(optimizer, _parameters_of(optimizer), kind)


@functools.cache
def watch_steps(kind: Any) -> None:
    register_optimizer_step_pre_hook(functools.partial(_before_a_step, kind))
    register_optimizer_step_post_hook(functools.partial(_after_a_step, kind))


def _parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in vars(optimizer).get("param_groups", ()) for each in group["params"])


def _before_a_step(kind: Any, optimizer: Optimizer, *arguments: Any) -> None:
    if torch.compiler.is_compiling() or not any(map(budget_of, _parameters_of(optimizer))):
        return
    if not _is_watched(optimizer):
        watch(optimizer, _parameters_of(optimizer), kind)
    # As the last hook, since the program's own may change the gradients. torch has yet to go through these.
    optimizer.register_step_pre_hook(hook := _Step(kind))
    hooks = optimizer._optimizer_step_pre_hooks
    for key in [key for key, other in hooks.items() if isinstance(other, _Step) and other is not hook]:
        del hooks[key]


class _Step:
    """Takes the step of an optimizer that we know, and leaves torch one with no weights."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __call__(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        managed = [each for each in _parameters_of(optimizer) if budget_of(each)]
        if not managed or is_capturing(managed[0].device):
            return None
        if (rule := rule_of(optimizer)) is None:
            # An extension's step takes addresses in C++, where no fence holds it.
            for parameter in managed:
                for tensor in updates.tensors_of(parameter, optimizer):
                    if weight := weight_of(tensor):
                        weight_access.use(weight, tensor.device)
            return None
        with torch.no_grad():
            # With no weights, this only calls the closure.
            loss = rule.step(updates.stand_in_for(optimizer), *args[1:], **kwargs)
        # The pieces need version counters, to tell what the step has written.
        with torch.inference_mode(False), torch.no_grad():
            updates.step(optimizer, rule, self._kind)
        return (updates.stand_in_for(optimizer), lambda: loss), {}


def _after_a_step(kind: Any, optimizer: Optimizer, *arguments: Any) -> None:
    if torch.compiler.is_compiling():
        return
    is_known = rule_of(optimizer) is not None
    for parameter in _parameters_of(optimizer):
        weight = weight_of(parameter) if is_offloaded(parameter) else None
        # An extension's optimizer writes from C++, which no cache of experts would hear of.
        if weight and weight.cache and parameter.requires_grad:
            weight.cache.forget()
        if not is_known and (budget := budget_of(parameter)) and not is_capturing(parameter.device):
            for tensor in updates.state_of(parameter, optimizer):
                moving.keep_or_move(tensor, budget, kind)


def _with_state_in_the_budget(kind: Any, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys = (key for group in saved["param_groups"] for key in group["params"])
    # torch itself reports groups that differ in size.
    parameters = dict(zip(keys, _parameters_of(optimizer), strict=False))
    state = {
        key: _arrived(kind, parameters[key], values) if key in parameters else values
        for key, values in saved["state"].items()
    }
    return {**saved, "state": state}


def _arrived(kind: Any, parameter: torch.Tensor, state: Any) -> Any:
    """The state with its CPU tensors on the parameter's device, where torch would put them all on the GPU."""
    budget = budget_of(parameter)
    if not isinstance(state, dict) or budget is None:
        return state

    def arrive(part: torch.Tensor) -> torch.Tensor:
        return _part_arrived(kind, part, parameter, budget)

    def is_moved(value: Any) -> bool:
        return torch.is_tensor(value) and value.numel() > 1 and all(map(is_ordinary, parts_of(value)))

    return {
        name: with_parts_mapped(value, arrive, arrive) if is_moved(value) else value
        for name, value in state.items()
    }


def _part_arrived(kind: Any, part: torch.Tensor, parameter: torch.Tensor, budget: Budget) -> torch.Tensor:
    if not part.is_cpu:
        return part
    if part.nbytes >= LEAST_BYTES and is_offloaded(parameter):
        return kind.over(moving.copied_to_the_host(part, parameter.device, budget))
    return part.to(parameter.device)
