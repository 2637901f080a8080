"""The uses of a weight that `fxpasses.offload` keeps on the host."""

import torch

from .op import Op, Tensor, Viewed, Written


def _fake_fetch(weight: torch.Tensor, device: torch.device, for_backward: bool) -> torch.Tensor:
    return weight.new_empty_strided(weight.shape, weight.stride(), device=device)


def _fake_rows(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return indices.new_empty((*indices.shape, *table.shape[1:]), dtype=table.dtype)


class Fetch(Op, name="fetch", returns="Tensor", fake=_fake_fetch):
    """A weight, or a view of one, on the GPU. Its upload may have begun in an earlier graph."""

    weight: Tensor
    device: torch.device
    # It only tells calls apart: merged with forward's, backward's would keep the weight on the GPU.
    for_backward: bool


class FetchRows(Op, name="fetch_rows", returns="Tensor", fake=_fake_rows):
    """An embedding lookup by indices on the GPU, in a table on the host."""

    table: Tensor
    indices: Tensor


class Store(Op, name="store_"):
    """Overwrites a weight, and drops what was uploaded of it ahead of its use."""

    weight: Written
    value: Tensor


class HostGradient(Op, name="host_gradient", returns="Tensor", fake=None, is_traced_by_autograd=True):
    """The weight itself, whose gradient backward then downloads. Autograd traces through it."""

    weight: Viewed
