"""Sends the gradient of each weight in host memory there too, beside the rest of backward."""

from typing import Any

import torch

from fxpasses.runtime import weight_access
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.weights import weight_of

from .torch_identity import is_offloaded


def park_gradients_of(parameter: torch.Tensor) -> None:
    """Also for a frozen one, which may be unfrozen later."""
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
    gradient = parameter.grad
    if not is_offloaded(parameter) or gradient is None or gradient.requires_grad:
        return
    weight = weight_of(parameter)
    if vars(parameter).get("_given_gradient") or weight is None or is_capturing(parameter.device):
        return
    if is_offloaded(gradient) and weight_of(gradient) is None:
        replacement = gradient.plain  # from a compiled backward, for a weight that is resident
    elif weight.host and type(gradient) is torch.Tensor and gradient.layout == torch.strided:
        replacement = parameter.over(weight_access.park_gradient(gradient, parameter.plain))
    else:
        return
    torch.Tensor.grad.__set__(parameter, replacement)  # type: ignore[union-attr]
