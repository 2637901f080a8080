"""`Streamed`: keys or values in host memory, as an uncompiled layer of attention gets them.

torch's own attention takes them a group of heads at a time. Any other reader gets an upload.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from fxpasses.runtime import host_tensors
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import device_of

from .operands import map_values, values_in
from .torch_identity import plain_alias

# A group's keys take about this share of the GPU.
_GROUP_SHARE = 1 / 64
_VIEWS = ("__getitem__", "transpose", "permute", "unsqueeze", "expand", "narrow", "view")
_UPDATES = {f"__i{each}__" for each in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
# These need the tensor itself, or only its layout.
_IN_PLACE = (
    "__get__",
    "__setitem__",
    "size",
    "stride",
    "dim",
    "numel",
    "__len__",
    "data_ptr",
    "untyped_storage",
    "is_contiguous",
)


def streamed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(Streamed)


class Streamed(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if torch.compiler.is_compiling():
            return super().__torch_function__(function, types, args, kwargs)
        if function is scaled_dot_product_attention and _can_go_by_heads(args, kwargs):
            return _by_heads(*map_values(Streamed, plain_alias, args), **kwargs)
        is_a_write = (name.endswith("_") and not name.endswith("__")) or name in _UPDATES or "out" in kwargs
        read = plain_alias if name in _VIEWS or name in _IN_PLACE or is_a_write else _uploaded
        result = function(*map_values(Streamed, read, args), **map_values(Streamed, read, kwargs))
        return streamed(result) if name in _VIEWS and host_tensors.is_on_the_host(result) else result


def _uploaded(tensor: torch.Tensor) -> torch.Tensor:
    plain = plain_alias(tensor)
    return giving_way.retrying(lambda: host_tensors.on_the_gpu(plain), None, device_of(plain.device))


def _can_go_by_heads(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if len(args) != 3 or kwargs.get("dropout_p") or values_in(Streamed, kwargs):
        return False
    query, key, value = args
    return (
        all(each.dim() == 4 for each in args)
        and key.shape[1] == value.shape[1]
        and not query.shape[1] % key.shape[1]
    )


def _by_heads(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> torch.Tensor:
    heads, device = key.shape[1], device_of(key.device)
    at_once = max(int(_GROUP_SHARE * device.driver.capacity(key.device) * heads / max(key.nbytes, 1)), 1)
    has_heads = attn_mask is not None and attn_mask.dim() > 2 and attn_mask.shape[-3] > 1
    results, shared = [], query.shape[1] // heads
    for start in range(0, heads, at_once):
        own, queries = slice(start, start + at_once), slice(start * shared, (start + at_once) * shared)
        mask = attn_mask[..., queries, :, :] if has_heads else attn_mask
        group = _uploaded(key[:, own]), _uploaded(value[:, own])
        results.append(scaled_dot_product_attention(query[:, queries], *group, mask, **options))
        del group
    return torch.cat(results, 1)
