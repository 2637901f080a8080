"""`Streamed`: keys or values in host memory, as an uncompiled layer of attention gets them.

torch's own attention takes them a group of heads at a time. Any other known reader gets an upload.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from fxpasses.analysis.dialect.weights import UNKNOWN
from fxpasses.analysis.torch_internals import OpOverload
from fxpasses.runtime import host_tensors
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import device_of

from .known_ops import NOTHING
from .operands import map_values, values_in
from .torch_dispatch import decomposed, facts_of
from .torch_identity import plain_alias

# A group's keys take about this share of the GPU.
_GROUP_SHARE = 1 / 64


def streamed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(Streamed)


class Streamed(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return super().__torch_function__(function, types, args, kwargs)
        is_by_heads = function is scaled_dot_product_attention and _can_go_by_heads(args, kwargs)
        args, kwargs = map_values(Streamed, plain_alias, (args, kwargs))
        if is_by_heads:
            return _by_heads(*args, **kwargs)
        with _Uploading():
            result = function(*args, **kwargs)
        return map_values(torch.Tensor, _streamed_if_on_the_host, result)


def _streamed_if_on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    return streamed(tensor) if host_tensors.is_on_the_host(tensor) else tensor


class _Uploading(TorchDispatchMode):
    """Gives an upload to each op that is known only to read a tensor in host memory."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        with self:
            if (result := decomposed(op, args, kwargs)) is not NotImplemented:
                return result
        facts = facts_of(op)
        if not (facts.is_view or op._schema.is_mutable) and facts.access not in (NOTHING, UNKNOWN):
            args, kwargs = map_values(torch.Tensor, _uploaded, (args, kwargs))
        return op(*args, **kwargs)


def _uploaded(tensor: torch.Tensor) -> torch.Tensor:
    if not host_tensors.is_on_the_host(tensor):
        return tensor
    return giving_way.retrying(lambda: host_tensors.on_the_gpu(tensor), None, device_of(tensor.device))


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
