"""Sends the gradient of each offloaded weight to the host, beside the rest of backward."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from fxpasses.analysis.dialect import HostGradient, UnsplitTransfer
from fxpasses.analysis.dialect.op import library

from . import torch_downloads as downloads
from .torch_tensor import OffloadedTensor

# Gradients under the first size wait for each other, until they reach the second.
_SMALL_BYTES, _MERGED_BYTES = 2**18, 2**22

# The weights whose small gradients wait, by their type and device.
_waiting: dict[tuple[torch.dtype, torch.device], dict[torch.Tensor, int]] = defaultdict(dict)


def send_gradient_to_the_host(weight: torch.Tensor) -> None:
    """A hook for after accumulation. Later steps of an accumulation add to the gradient where it is."""
    if (gradient := _plain_gradient(weight)) is None:
        return
    if gradient.nbytes >= _SMALL_BYTES or not gradient.is_contiguous():
        weight.grad = OffloadedTensor(downloads.start(gradient), gradient.device)
        return
    waiting = _waiting[gradient.dtype, gradient.device]
    waiting[weight] = gradient.nbytes
    downloads.at_the_end_of_backward(_send_the_rest)
    if sum(waiting.values()) >= _MERGED_BYTES:
        _send_merged(waiting)


def _plain_gradient(weight: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    is_plain = type(gradient) is torch.Tensor and not (gradient.is_sparse or gradient.requires_grad)
    return gradient if is_plain else None


def _send_merged(waiting: dict[torch.Tensor, int]) -> None:
    gradients = {weight: gradient for weight in waiting if (gradient := _plain_gradient(weight)) is not None}
    waiting.clear()
    if gradients:
        merged = downloads.start(torch.cat([gradient.flatten() for gradient in gradients.values()]))
        parts = merged.split([weight.numel() for weight in gradients])
        for weight, part in zip(gradients, parts, strict=True):
            weight.grad = OffloadedTensor(part.view(weight.shape), weight.device)


def _send_the_rest() -> None:
    while _waiting:
        _send_merged(_waiting.popitem()[1])


class _WithHostGradient(torch.autograd.Function):
    """In a compiled backward, which would otherwise hold every gradient until its end."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor) -> torch.Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        on_the_host = UnsplitTransfer.op(gradient.contiguous(), torch.device("cpu"), True, False, True)
        return OffloadedTensor(on_the_host, gradient.device)


library.impl(HostGradient.name, lambda weight: _WithHostGradient.apply(weight), "CompositeImplicitAutograd")


@functools.cache
def keep_loaded_state_on_the_host() -> None:
    """`Optimizer.load_state_dict` moves state to its weight's device, and has no hook that all share."""
    place = Optimizer._process_value_according_to_param_policy

    def place_beside(weight: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(weight, OffloadedTensor) and value.dim() and value.layout == torch.strided:
            value = OffloadedTensor(value.to("cpu", copy=True), weight.gpu)
        return place(weight, value, *args, **kwargs)

    Optimizer._process_value_according_to_param_policy = staticmethod(place_beside)  # type: ignore[assignment]
