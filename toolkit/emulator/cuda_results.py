"""The ops whose CUDA kernels give other shapes than their CPU ones, or compute in another precision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses.card.torch_memory import map_values, values_in

aten = torch.ops.aten
SUMMED_IN_FLOAT32 = {
    op.default
    for op in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward)
}


def in_float32(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On a CPU with no 16-bit arithmetic, this is also dozens of times faster."""
    dtypes = {tensor.dtype for tensor in values_in(torch.Tensor, args)}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return op(*args, **kwargs)
    (dtype,) = dtypes
    results = op(*map_values(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return map_values(torch.Tensor, lambda result: result.to(dtype), results)


def _embedding_bag(args: Sequence[Any], results: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    (_, indices, offsets), (output, bag_of_index, bag_sizes, largest) = args[:3], results
    if len(bag_of_index) != len(indices):
        bag_of_index = (
            torch.searchsorted(offsets, torch.arange(len(indices)), right=True).to(offsets.dtype) - 1
        )
    bag_sizes = torch.cat([bag_sizes, bag_sizes.new_zeros(len(offsets) - len(bag_sizes))])
    return output, bag_of_index, bag_sizes, largest if largest.dim() == 2 else largest.new_empty(0)


# Inductor's code asserts CUDA's shapes.
AS_ON_CUDA: dict[str, Callable[[Sequence[Any], Any], Any]] = {"_embedding_bag": _embedding_bag}
