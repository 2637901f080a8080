"""Keeps an optimizer's loaded state beside its offloaded weights, where torch would put it on the GPU."""

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxpasses.runtime.weights import weight_of

from .moving import copied_to_the_host
from .torch_identity import is_offloaded

_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(optimizer: Optimizer) -> None:
    if optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(_with_state_beside_the_weights)


@functools.cache
def watch_optimizers_at_their_first_step() -> None:
    """For one that was made before `offload`, or unpickled."""
    register_optimizer_step_pre_hook(_at_a_step)
    register_optimizer_step_post_hook(_after_a_step)


def _after_a_step(optimizer: Optimizer, *arguments: Any) -> None:
    """An extension's optimizer writes from C++, which no cache of experts would hear of."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        for parameter in filter(is_offloaded, group["params"]):
            if (weight := weight_of(parameter)) and weight.cache and parameter.requires_grad:
                weight.cache.forget()


def _at_a_step(optimizer: Optimizer, *arguments: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _watched:
        return
    watch(optimizer)
    # A pickle holds offloaded state as CPU tensors. Other libraries' optimizers may want theirs there.
    if type(optimizer).__module__.startswith("torch.optim"):
        for parameter, state in optimizer.state.items():
            if is_offloaded(parameter):
                state.update(_beside(parameter, state, is_always=True))


def _with_state_beside_the_weights(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys = (key for group in saved["param_groups"] for key in group["params"])
    # torch itself reports groups that differ in size.
    parameters = dict(
        zip(keys, (each for group in optimizer.param_groups for each in group["params"]), strict=False)
    )
    state = {
        key: _beside(parameters[key], values) if is_offloaded(parameters.get(key)) else values
        for key, values in saved["state"].items()
    }
    return {**saved, "state": state}


def _beside(parameter: Any, state: Any, *, is_always: bool = False) -> Any:
    weight = weight_of(parameter)
    if not isinstance(state, dict) or weight is None or not (weight.host or is_always):
        return state

    def placed(value: Any) -> Any:
        if (
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout == torch.strided
            and value.numel() > 1
        ):
            return parameter.over(copied_to_the_host(value, parameter.device, weight.budget))
        return value

    return {name: placed(value) for name, value in state.items()}
