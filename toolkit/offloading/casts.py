"""Lets a weight that is cast up and back return to its own memory, as in diffusers' layerwise casting.

That keeps weights in float8, and casts each layer for the length of its call. The cast back would otherwise
be new memory on the GPU, which would have to be downloaded and pinned.
"""

from typing import Any, NamedTuple

import torch

from fxpasses.runtime import weight_access
from fxpasses.runtime.torch_storages import is_dense, tensor_count
from fxpasses.runtime.weights import Weight, weight_in, weight_of

from .moving import storage_of
from .torch_identity import is_offloaded


class _Source(NamedTuple):
    storage: torch.UntypedStorage
    dtype: torch.dtype
    strides: tuple[int, ...]
    writes: Any


def note(tensor: torch.Tensor, cast: torch.Tensor) -> None:
    """Remembers the source of a cast that has lost nothing."""
    weight, made = weight_of(tensor), weight_of(cast) if is_offloaded(cast) else None
    if not (weight and made and weight.name and _is_exact(tensor.dtype, cast.dtype)):
        return
    if _is_whole(tensor, weight) and cast.stride() == tensor.stride():
        made.cast_from = _Source(storage_of(tensor), tensor.dtype, tensor.stride(), _writes(weight))


def undone(kind: Any, cast: Any, **options: Any) -> torch.Tensor | None:
    """The result of `_to_copy`, if that only casts back and nobody else has the source any longer."""
    made = weight_of(cast)
    if made is None or (source := made.cast_from) is None or tensor_count(source.storage):
        return None
    weight, as_it_was = weight_in(source.storage), {"dtype": source.dtype, "device": cast.device}
    as_it_was |= {"layout": torch.strided, "memory_format": torch.preserve_format, "pin_memory": False}
    asked = {name: value for name, value in options.items() if value is not None and name != "non_blocking"}
    is_back = "dtype" in asked and asked.items() <= as_it_was.items() and cast.stride() == source.strides
    if (
        not (weight and is_back and _is_whole(cast, made))
        or cast.numel() * source.dtype.itemsize != weight.nbytes
    ):
        return None
    if weight.is_captured or not weight.is_trusted:
        return None
    made.cast_from = None
    result = torch.empty(0, dtype=source.dtype, device=cast.device)
    result.set_(source.storage, 0, cast.shape, source.strides)
    if made.last_write or _writes(weight) != source.writes or not weight.budget.sees_all_writes:
        weight_access.use(made, cast.device)
        weight_access.store_(result, cast.plain.to(source.dtype))
    return kind.over(result)


def _writes(weight: Weight) -> Any:
    return weight.host.version if weight.host else weight.last_write


def _is_whole(tensor: torch.Tensor, weight: Weight) -> bool:
    return tensor.nbytes == weight.nbytes and is_dense(tensor)


def _is_exact(narrow: torch.dtype, wide: torch.dtype) -> bool:
    if not (narrow.is_floating_point and wide.is_floating_point and narrow.itemsize < wide.itemsize):
        return False
    low, high = torch.finfo(narrow), torch.finfo(wide)
    return high.eps <= low.eps and high.max >= low.max and high.tiny * high.eps <= low.tiny * low.eps
