"""Makes backward raise if a weight that it uploads again has changed since forward.

Autograd's version counter misses a write through NumPy, through `.data` or from another process.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.dialect import RaiseIf
from fxpasses.analysis.graph.nodes import value_of
from fxpasses.passes.infra.builders import insert, insert_call
from fxpasses.passes.infra.torch_internals import keep_in_backward, save_from_forward

aten, prims = torch.ops.aten, torch.ops.prims
_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}
_MESSAGE = (
    "a parameter or buffer on the host has changed between forward and backward, which uploads it again to "
    "save GPU memory. Change it after backward, or switch off the pass repeat-uploads"
)


def can_be_summed(upload: fx.Node) -> bool:
    value = value_of(upload)
    return not value.is_complex() and all(isinstance(size, int) for size in value.shape)


def raise_if_changed(repeats: dict[fx.Node, fx.Node]) -> None:
    """`repeats` gives backward's upload for each of forward's. The host waits once, at backward's end."""
    output = next(iter(repeats)).graph.output_node()

    def in_backward(op: Any, *args: Any, before: fx.Node = output, **kwargs: Any) -> fx.Node:
        keep_in_backward(node := insert_call(op, *args, before=before, **kwargs))
        return node

    changes = []
    for first, second in repeats.items():
        save_from_forward(
            expected := _checksum(first, functools.partial(insert_call, before=first.next, like=first))
        )
        found = _checksum(second, functools.partial(in_backward, before=second.next))
        changes.append(in_backward(aten.ne.Tensor, expected, found))
    has_changed = functools.reduce(functools.partial(in_backward, aten.logical_or.default), changes)
    keep_in_backward(insert(RaiseIf(has_changed, _MESSAGE), before=output))


def _checksum(tensor: fx.Node, call: Callable[..., fx.Node]) -> fx.Node:
    """Sums the elements' bits, each weighted by its place, so that rows which trade places show too."""
    value = value_of(tensor)
    if value.dtype.is_floating_point:
        tensor = call(aten.view.dtype, tensor, _INTEGERS[value.itemsize])
    tensor = call(prims.convert_element_type.default, tensor, torch.int64)
    options = {"dtype": torch.int64, "device": value.device, "requires_grad": False}
    odd_numbers = call(prims.iota.default, value.numel(), start=1, step=2, **options)
    factors = call(aten.view.default, odd_numbers, list(value.shape))
    return call(aten.sum.default, call(aten.mul.Tensor, tensor, factors))
