"""Takes gradients to host memory and adds to them there, for eager and compiled code alike."""

import torch

from fxpasses.analysis.dialect.weights import ONCE

from . import weight_access
from .streams import is_capturing
from .torch_storages import bytes_of, is_in_backward
from .weights import Budget, Norm, Weight, weight_of


def park_gradient(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A copy of the weight's gradient, in host memory unless the budget has room for it."""
    known = weight_of(weight)
    if known is None or not gradient.numel() or is_capturing(weight.device):
        return gradient.clone()
    if known.budget.has_room_for(gradient.nbytes):
        known.budget.keep(copy := gradient.clone())
        return copy
    return parked(gradient, known.budget)


def parked(gradient: torch.Tensor, budget: Budget) -> torch.Tensor:
    """A copy in host memory, whose download runs beside the rest of backward."""
    if gradient.untyped_storage().nbytes() != gradient.nbytes:
        gradient = gradient.clone()
    norm = wanted_norm(gradient, budget)
    copy = weight_access.downloaded(gradient, budget, is_beside=is_in_backward())
    weight = weight_of(copy)
    assert weight
    weight.norm, weight.is_a_gradient = norm, True
    return copy


def accumulate(total: torch.Tensor, weight: Weight, gradient: torch.Tensor) -> None:
    """`total += gradient` in backward, for a parked `total`. Both copies run beside the kernels."""
    operands = [
        weight_access.for_reading(each, known, ONCE) if (known := weight_of(each)) else each
        for each in (total, gradient)
    ]
    result = torch.add(*operands, out=torch.empty_like(total))
    del operands
    weight_access.release_weights(total.device)
    weight.norm = wanted_norm(result, weight.budget)
    weight_access.download_beside(weight, bytes_of(result.untyped_storage(), total.device))


def wanted_norm(gradient: torch.Tensor, budget: Budget) -> Norm | None:
    """The norm that the program is likely to ask for, which would otherwise cost an upload."""
    take = budget.wanted_norm
    return None if take is None else Norm(take, gradient.stride(), take(gradient))
