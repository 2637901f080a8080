"""Gives a tensor our class, while it stays the same object with the same hooks and place in autograd."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._guards import CompileContext, TracingContext
from torch.optim.optimizer import _foreach_supported_types
from torch.utils.weak import WeakIdKeyDictionary

from fxpasses.runtime import torch_structs

BASE: Any = torch._C.TensorBase
# The attributes that an offloaded tensor has of its own.
OWN_ATTRIBUTES = ("plain", "_is_param")
# Each gives the offloaded class that stands for a tensor's own, or None if it does not know that. The
# first answer counts.
CLASS_RULES: list[Callable[[torch.Tensor], type | None]] = []
# The `plain` of a library's own classes, which pass their `__dict__` to a constructor, or pickle it.
plain_aliases: Any = WeakIdKeyDictionary()


def is_offloaded(tensor: Any) -> bool:
    return getattr(tensor, "is_offloaded", False)


def plain_class_of(tensor: Any) -> type:
    """Returns the class that the tensor has when it is not offloaded."""
    if not is_offloaded(tensor):
        return type(tensor)
    return getattr(tensor, "plain_class", nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor)


def is_traced(tensor: Any) -> bool:
    """Whether an offloaded tensor is a tracer's stand-in, which has no memory."""
    return "_traced_traits" in vars(tensor)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it can be offloaded. A sparse one, or one with a dispatch of its own, lives on the GPU."""
    is_known = is_offloaded(tensor) or any(rule(tensor) for rule in CLASS_RULES)
    is_strided = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_known and is_strided and tensor.is_leaf


def suits_foreach(tensor: torch.Tensor) -> bool:
    """Whether torch's optimizers choose their `foreach` kernels for a tensor of its class."""
    return type(tensor) in _foreach_supported_types


def tracking_versions() -> Any:
    """Within `__torch_dispatch__`, a view would otherwise get a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def past_our_class() -> Any:
    """Runs the block's ops on offloaded tensors as on plain ones."""
    return torch._C._DisableTorchDispatch()


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a `torch.Tensor` with the same storage and the same version counter."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), tracking_versions():
        return BASE.detach(tensor)


def unwrapped(tensor: Any) -> torch.Tensor:
    """Returns a plain alias of an offloaded tensor, and any other as it is."""
    if not is_offloaded(tensor):
        return tensor
    return tensor.plain if is_traced(tensor) else plain_alias(tensor)


@contextmanager
def making_data_for(tensor: torch.Tensor) -> Iterator[None]:
    """New tensors are inference tensors only if this one is."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, and nothing else."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        BASE.data.__set__(tensor, data)
    # A graph that has saved the old one for backward keeps the old values.
    forget_plain(tensor)


def forget_plain(tensor: torch.Tensor) -> None:
    """Drops the alias that compiled graphs get, for a tensor whose layout or memory changes."""
    vars(tensor).pop("plain", None)
    plain_aliases.pop(tensor, None)


def gain_class(tensor: Any) -> Any:
    """Makes the tensor an offloaded one, and returns it. A graph that holds it is not disturbed."""
    if not is_offloaded(tensor) and torch_structs.are_known():
        kind = next(filter(None, (rule(tensor) for rule in CLASS_RULES)))
        if isinstance(tensor, nn.Parameter) and not issubclass(kind, nn.Parameter):
            tensor._is_param = True
        tensor.__class__ = kind
        torch_structs.set_python_dispatch(tensor, True)
    return tensor


def lose_class(tensor: Any) -> None:
    """Makes an offloaded tensor the plain one that it was."""
    if is_offloaded(tensor):
        torch_structs.set_python_dispatch(tensor, False)
        tensor.__class__ = plain_class_of(tensor)
        forget_plain(tensor)
        vars(tensor).pop("_is_param", None)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchanges all but the Python objects, and leaves the first its hooks. No graph may hold either."""
    torch._C._swap_tensor_impl(first, second)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(first, name)) is not None and first.requires_grad:
            setattr(first, name, hooks)


class _Comparing(threading.local):
    is_on = False


_comparing = _Comparing()


@contextmanager
def only_comparing_addresses() -> Iterator[None]:
    """For code that is known to take addresses only to tell tensors apart, as savers do."""
    was_on, _comparing.is_on = _comparing.is_on, True
    try:
        yield
    finally:
        _comparing.is_on = was_on


def is_compiling_here() -> bool:
    return CompileContext.try_get() is not None or TracingContext.try_get() is not None


def is_only_comparing_addresses() -> bool:
    """A compiler looks at real tensors only to describe them."""
    return _comparing.is_on or is_compiling_here()
