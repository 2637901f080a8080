"""The bytes and FLOPs of a Triton kernel's launch, from its arguments and its source."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .driver import quick

# As `Arithmetic` in native/kernel_size.h.
_HALF, _TF32, _FLOAT = range(3)
MOST_SIZES_KEPT = 4096


class KernelSize(NamedTuple):
    nbytes: float
    flops: float
    arithmetic: int
    # For each tensor: its position among the arguments, and the bytes of its loads and of its stores.
    accesses: tuple[tuple[int, float, float], ...]


_users_sizes: dict[Any, KernelSize] = {}


def size_of(source: str, arguments: dict[str, Any], flops: float = 0) -> KernelSize:
    """Each tensor counts once for its loads and once for its stores, up to what the launch can reach.

    Inductor passes whole buffers, such as a table or a concatenation, to kernels that touch a part.
    """
    counts = [value for name, value in arguments.items() if re.fullmatch(r"(\w|r\d_)numel", name)]
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    accesses = []
    for name, tensor in tensors.items():
        calls = re.findall(rf"tl\.(load|store|atomic_\w+)\((?:tl\.\w+\()?{name}\b", source)
        loads, stores = len(calls) - calls.count("store"), len(calls) - calls.count("load")
        reached = [n and (n * math.prod(counts) if counts else math.inf) for n in (loads, stores)]
        # A pointer that is not used directly is taken to be read once.
        loaded, stored = (min(n, _distinct_elements(tensor)) for n in (reached if calls else (math.inf, 0)))
        accesses.append(([*arguments].index(name), loaded * tensor.itemsize, stored * tensor.itemsize))
    if any(tensor.itemsize <= 2 and tensor.is_floating_point() for tensor in tensors.values()):
        arithmetic = _HALF
    else:
        arithmetic = _TF32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else _FLOAT
    return KernelSize(sum(loaded + stored for _, loaded, stored in accesses), flops, arithmetic, (*accesses,))


def announce(size: KernelSize, arguments: Sequence[Any]) -> None:
    """Tells the card of the next launch, and of how much of its memory is the host's."""
    start, up, down = time.perf_counter(), 0.0, 0.0
    for position, loaded, stored in size.accesses:
        if quick.card_is_host_memory(torch.Tensor.data_ptr(arguments[position])):
            up, down = up + loaded, down + stored
    quick.card_size_next_kernel(size.nbytes, size.flops, size.arithmetic, up, down)
    quick.card_refund(time.perf_counter() - start)


def announce_users(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """For `function[grid](*args, **kwargs)`. This is on the host's measured time, so sizes are kept."""
    start, values = time.perf_counter(), [*args, *kwargs.values()]
    key = function.src, *[_size_key(value) for value in values], *kwargs
    if (size := _users_sizes.get(key)) is None:
        size = size_of(function.src, dict(zip(function.arg_names, args, strict=False)) | kwargs)
        if len(_users_sizes) < MOST_SIZES_KEPT:
            _users_sizes[key] = size
    quick.card_refund(time.perf_counter() - start)
    announce(size, values)


def _size_key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return value if type(value) is int else None


def _distinct_elements(tensor: torch.Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
