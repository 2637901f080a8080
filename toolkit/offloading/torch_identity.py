"""Gives a tensor other memory or another class, while it stays the same object with the same hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxpasses.runtime.weights import weight_of

from .gguf_weights import gguf_class, is_gguf

_BASE: Any = torch._C.TensorBase
# The attributes that an offloaded tensor has of its own.
OWN_ATTRIBUTES = ("plain", "_is_parameter", "_given_gradient")


def is_offloaded(tensor: Any) -> bool:
    return getattr(tensor, "is_offloaded", False)


def unwrapped(tensor: Any) -> torch.Tensor:
    return tensor.plain if is_offloaded(tensor) else tensor


def tracking_versions() -> Any:
    """Within `__torch_dispatch__`, a view would otherwise get a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A `torch.Tensor` with the same memory and the same version counter."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), tracking_versions():
        return _BASE.detach(tensor)


@contextmanager
def making_data_for(tensor: torch.Tensor) -> Iterator[None]:
    """New tensors are inference tensors only if this one is."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def track(tensor: Any) -> None:
    """Lets a move of its storage find an offloaded tensor.

    A parameter is found through its model, since `swap_tensors` refuses one with a weak reference.
    """
    if not tensor._is_param and (weight := weight_of(tensor)):
        weight.views[id(tensor)] = tensor


def untrack(tensor: torch.Tensor) -> None:
    if weight := weight_of(tensor):
        weight.views.pop(id(tensor), None)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, and nothing else."""
    untrack(tensor)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        _BASE.data.__set__(tensor, data)
        if is_offloaded(tensor) and "plain" in vars(tensor):
            _BASE.data.__set__(vars(tensor)["plain"], data)
    if is_offloaded(tensor):
        track(tensor)


def can_change_class(tensor: torch.Tensor) -> bool:
    """Not while C++ holds it, as DDP does. The accumulator in an autograd graph is allowed for."""
    return tensor.is_leaf and tensor._use_count() <= 1 + tensor.requires_grad


def change_class(tensor: Any, kind: type, data: torch.Tensor) -> None:
    """Makes a leaf a `kind` that holds `data`. For `torch.Tensor`, a parameter becomes an `nn.Parameter`."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if is_gguf(tensor):
        kind = gguf_class(kind, tensor)
    kind = nn.Parameter if kind is torch.Tensor and is_parameter else kind
    untrack(tensor)
    for name in OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)
    with making_data_for(tensor), torch._C.DisableTorchFunction():
        old: Any = torch.Tensor._make_subclass(kind, plain_alias(tensor), tensor.requires_grad)
        _hand_over_gradient(tensor, old)
        torch._C._swap_tensor_impl(tensor, old)
        tensor.__class__, old.__class__ = kind, type(tensor)
        # The object keeps its tables of hooks, but autograd must hear of them again.
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)
    if is_offloaded(tensor):
        tensor._is_param = is_parameter
    set_data(tensor, data)
    if old._use_count() > 1:
        set_data(old, data)
        if old.requires_grad:
            _forward_gradients(old, tensor)


def _hand_over_gradient(source: torch.Tensor, target: torch.Tensor) -> None:
    gradient = _BASE.grad.__get__(source)
    if source.grad_dtype != target.grad_dtype:  # type: ignore[attr-defined]
        target.grad_dtype = source.grad_dtype  # type: ignore[attr-defined]
    _BASE.grad.__set__(source, None)
    _BASE.grad.__set__(target, gradient)


def _forward_gradients(old: torch.Tensor, tensor: torch.Tensor) -> None:
    """A graph that was recorded before the change still accumulates into what the tensor was."""

    def forward(old: torch.Tensor) -> None:
        gradient, old.grad = old.grad, None
        if gradient is not None:
            tensor.grad = gradient if tensor.grad is None else tensor.grad.add_(gradient)

    old.register_post_accumulate_grad_hook(forward)


def set_gradient(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    """Unlike an assignment, this does not count as the program's own."""
    _BASE.grad.__set__(parameter, gradient)
