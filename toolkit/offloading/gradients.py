"""Sends each gradient that the budget has no room for to host memory, beside the rest of backward."""

from typing import Any

import torch

from fxpasses.runtime import gradients, weight_access
from fxpasses.runtime.extensions import has_torch_extension
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.weights import weight_of

from .torch_identity import is_offloaded, set_gradient
from .torch_tensor import OffloadedTensor


def park_gradients_of(parameter: torch.Tensor) -> None:
    can_be_trained = (
        parameter.is_floating_point() or parameter.is_complex()
    ) and not parameter.is_inference()
    if can_be_trained and _park not in (parameter._post_accumulate_grad_hooks or {}).values():
        was_trained = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(_park)
        parameter.requires_grad_(was_trained)


def leave_gradients_of(parameter: torch.Tensor) -> None:
    hooks = parameter._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if hook is _park]:
        del hooks[key]


def _park(parameter: Any) -> None:
    """Later steps of an accumulation add to the gradient where it is."""
    if (weight := weight_of(parameter)) is None:
        return
    budget, gradient = weight.budget, parameter.grad
    budget.note_training()
    has_later_hooks = _go_last(parameter._post_accumulate_grad_hooks)
    if gradient is None or gradient.requires_grad or gradient.layout != torch.strided:
        return
    if not (budget.is_tight or is_offloaded(parameter)) or is_capturing(parameter.device):
        return
    if type(gradient) is torch.Tensor and weight_of(gradient) is None:
        # The program may count on the very tensor that it gave being added to.
        is_given = vars(parameter).get("_given_gradient") if is_offloaded(parameter) else gradient._version
        if is_given or budget.has_room_for(gradient.nbytes):
            budget.keep(gradient)
            if is_offloaded(parameter) and not is_given:
                set_gradient(parameter, OffloadedTensor.over(gradient))
        else:
            set_gradient(parameter, OffloadedTensor.over(gradients.parked(gradient, budget)))
    if has_later_hooks and has_torch_extension() and (known := weight_of(parameter.grad)):
        weight_access.use(known, parameter.device)


def _go_last(hooks: dict[int, Any]) -> bool:
    """From the next backward on, a hook that steps an optimizer then finds the gradient on the GPU."""
    if next(reversed(hooks.values())) is _park:
        return False
    key = next(key for key, hook in hooks.items() if hook is _park)
    hooks[key] = hooks.pop(key)
    return True
