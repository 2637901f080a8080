"""Lets diffusers' parameter of a GGUF file's bytes be offloaded.

Its own class turns the result of every call into one of its kind, so ours cannot inherit from it. diffusers
knows such a weight by its class's name and by the members that are given here.
"""

import functools
from typing import Any

import torch

_NAME = "GGUFParameter"


def is_gguf(tensor: Any) -> bool:
    return type(tensor).__name__ == _NAME and hasattr(tensor, "as_tensor")


def gguf_class(kind: type, tensor: Any) -> type:
    """What stands for `kind`, which is `torch.Tensor` or the class of offloaded tensors, for this weight."""
    plain_class: Any = getattr(tensor, "plain_class", type(tensor))
    return plain_class if kind is torch.Tensor else _offloaded_class(kind, plain_class, tensor.quant_type)


@functools.cache
def _offloaded_class(kind: Any, plain_class: type, quant_type: Any) -> type:
    """One for each quantization, which a compiled graph then guards on and finds on its traced tensors."""

    def as_tensor(self: torch.Tensor) -> torch.Tensor:
        return self.detach()

    def unflatten(inner: dict[str, torch.Tensor], context: Any, *layout: Any) -> torch.Tensor:
        tensor = kind.__tensor_unflatten__(inner, context, *layout)
        tensor.__class__ = made
        return tensor

    members = {"plain_class": plain_class, "quant_type": quant_type, "as_tensor": as_tensor}
    made = type(_NAME, (kind,), members | {"__tensor_unflatten__": staticmethod(unflatten)})
    return made
