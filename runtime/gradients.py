"""Takes gradients to host memory and adds to them there, for eager and compiled code alike."""

from typing import Any

import torch

from . import weight_access
from .lanes import LANE_COUNT, slices
from .pool import pool_of
from .streams import is_capturing
from .torch_storages import at_the_end_of_backward
from .weights import Budget, weight_of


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
    # Clipping would otherwise have to upload it for this.
    norm = (
        (budget.wanted_norm, gradient.stride(), budget.wanted_norm(gradient)) if budget.wanted_norm else None
    )
    copy = weight_access.downloaded(gradient, budget, is_beside=True)
    weight: Any = weight_of(copy)
    weight.norm, weight.is_a_gradient = norm, True
    return copy


def accumulate(total: torch.Tensor, gradient: torch.Tensor, budget: Budget) -> None:
    """`total += gradient`, for two contiguous tensors, beside the rest of backward."""
    pool, caller = pool_of(total.device), torch.accelerator.current_stream(total.device.index)
    for weight in filter(None, map(weight_of, (total, gradient))):
        weight_access.use(weight, total.device)
    with pool.lock:
        lanes = pool.lanes(caller)
        for part in slices(total.numel(), budget.workspace_share // (2 * LANE_COUNT * total.itemsize)):
            with lanes.piece() as piece:
                target = total.view(-1)[part]
                piece.store(target, piece.load(target).add_(piece.load(gradient.view(-1)[part])))
        assert lanes.end
        pool.downloads(caller).hold(gradient, lanes.end, budget.workspace_share)
    at_the_end_of_backward(pool.finish_downloads)
