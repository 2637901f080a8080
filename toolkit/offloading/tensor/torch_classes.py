"""Makes the offloaded twin of any class of tensor that keeps its values in its own storage.

The twin inherits from the class and from `OffloadedTensor`, and has the class's name. So the class's methods
still come first, and a library knows its weight by `isinstance` and by name.
"""

import functools
from typing import Any

import torch
from torch import nn

from .torch_identity import CLASS_RULES, is_traced, plain_aliases
from .torch_tensor import OffloadedTensor, hidden_from_dynamo, inner_alias


@functools.cache
def offloaded_class(kind: Any) -> type | None:
    """Returns None for a class with a dispatch of its own, and for one that allows no subclass."""
    if kind in (torch.Tensor, nn.Parameter):
        return OffloadedTensor
    has_a_dispatch = kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]
    if has_a_dispatch or issubclass(kind, nn.parameter.UninitializedTensorMixin):  # type: ignore[attr-defined]
        return None

    def unflatten(*arguments: Any) -> torch.Tensor:
        tensor = OffloadedTensor.__tensor_unflatten__(*arguments)
        tensor.__class__ = offloaded_class(kind)  # type: ignore[arg-type]
        return tensor

    members = {
        "__tensor_unflatten__": staticmethod(unflatten),
        "__module__": kind.__module__,
        "__torch_function__": _torch_function_of(kind),
        "plain_class": kind,
        "plain": property(_plain),
    }
    try:
        return _metaclass(type(kind))(kind.__name__, (kind, OffloadedTensor), members)  # type: ignore[arg-type]
    except TypeError:
        return None


@hidden_from_dynamo
def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if is_traced(tensor):
        return vars(tensor)["plain"]
    if tensor not in plain_aliases:
        plain_aliases[tensor] = inner_alias(tensor)
    return plain_aliases[tensor]


@functools.cache
def _metaclass(base: type) -> type:
    """`type(weight)(data)` makes one of the plain class, which turns into a twin if the data is offloaded."""
    return type(
        base.__name__, (base,), {"__call__": lambda twin, *args, **kwargs: twin.plain_class(*args, **kwargs)}
    )


def _torch_function_of(kind: Any) -> Any:
    if kind.__torch_function__ is torch._C._disabled_torch_function_impl:
        return kind.__torch_function__

    def as_the_plain_class(twin: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain_types = tuple(getattr(each, "plain_class", each) for each in types)
        return kind.__torch_function__(function, plain_types, args, kwargs)

    return classmethod(as_the_plain_class)


CLASS_RULES.append(lambda tensor: offloaded_class(type(tensor)))
