"""Spares a gradient in host memory the link, for what a training loop does between backward and the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.analysis.dialect.weights import ONCE
from fxpasses.runtime import gradients, weight_access
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import is_dense, is_in_backward
from fxpasses.runtime.weights import Weight, weight_of

from . import moving
from .torch_identity import is_offloaded, unwrapped

aten = torch.ops.aten


def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an op in `SHORTCUTS`. Gives `NotImplemented` if it must run as usual."""
    tensor = args[0][0] if isinstance(args[0], list) else args[0]
    weight = weight_of(tensor) if is_offloaded(tensor) else None
    if weight is None or not (weight.is_a_gradient and weight.is_addressable) or is_capturing(tensor.device):
        return NotImplemented
    if tensor.nbytes != weight.nbytes or not is_dense(tensor):
        return NotImplemented
    return SHORTCUTS[op](op, tensor, weight, tuple(args[1:]), kwargs)


def _call(op: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if "_foreach" in op.__name__:
        return (op([tensor], *args, **kwargs) or [None])[0]
    return op(tensor, *args, **kwargs)


@dataclass(frozen=True)
class _Norm:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, gradient: torch.Tensor) -> torch.Tensor:
        return _call(self.op, gradient, *self.args, **self.kwargs)


def _norm(op: Any, gradient: Any, weight: Weight, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Once a program has asked for a norm, each gradient has it taken before it leaves the GPU."""
    is_of_all = op is not aten.linalg_vector_norm.default or all(each is None for each in args[1:2])
    if not is_of_all or kwargs.get("dtype") or any(isinstance(each, torch.dtype) for each in args):
        return NotImplemented
    weight.budget.wanted_norm = wanted = _Norm(op, args, kwargs)
    known, weight.norm = weight.norm, None
    if (
        known is None
        or (known.taken_by, known.strides) != (wanted, gradient.stride())
        or not moving.is_watched(gradient)
    ):
        return NotImplemented
    known.value.record_stream(weight_access.use(weight, gradient.device, scales_it=True))
    return known.value if op is aten.linalg_vector_norm.default else [known.value]


@dataclass(frozen=True)
class _Scaling:
    op: Any
    scalars: tuple[torch.Tensor, ...]
    dtype: torch.dtype
    earlier: Callable[[torch.Tensor], Any] | None

    def __call__(self, memory: torch.Tensor) -> None:
        if self.earlier:
            self.earlier(memory)
        for scalar in self.scalars:
            scalar.record_stream(torch.accelerator.current_stream(memory.device.index))
        _call(self.op, memory.view(self.dtype), *self.scalars)


def _leave_for_the_update(op: Any, gradient: Any, weight: Weight, scalars: tuple[Any, ...]) -> None:
    """It uploads the gradient anyway."""
    caller = weight_access.use(weight, gradient.device, scales_it=True)
    weight.scaling = _Scaling(op, tuple(each.clone() for each in scalars), gradient.dtype, weight.scaling)
    weight.landing = caller.record_event()


def _is_a_scalar(value: Any, device: torch.device) -> bool:
    return (
        type(value) is torch.Tensor
        and value.device == device
        and value.is_floating_point()
        and not value.dim()
    )


def _scale(op: Any, gradient: Any, weight: Weight, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """By clipping's factor."""
    if not (_is_a_scalar(args[0], gradient.device) and moving.is_watched(gradient)):
        return NotImplemented
    _leave_for_the_update(op, gradient, weight, args)
    weight.norm = None
    return gradient if op is aten.mul_.Tensor else None


def _unscale(op: Any, gradient: Any, weight: Weight, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One upload serves `GradScaler`'s search for infinities, and the norm that may follow."""
    if not (all(_is_a_scalar(each, gradient.device) for each in args) and moving.is_watched(gradient)):
        return NotImplemented
    copy = weight_access.for_reading(gradient.plain, weight, ONCE).clone()
    weight_access.release_weights(gradient.device)
    _call(op, copy, *args)
    weight.norm = gradients.wanted_norm(copy, weight.budget)
    return _leave_for_the_update(op, gradient, weight, args)


def _add(op: Any, total: Any, weight: Weight, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The accumulation over micro-batches, which would hold up backward if it ran in place."""
    (gradient,) = args
    is_plain = type(gradient) is torch.Tensor or is_offloaded(gradient)
    if kwargs or not (is_plain and is_in_backward() and moving.is_watched(total)):
        return NotImplemented
    if gradient.layout != torch.strided or (gradient.shape, gradient.dtype) != (total.shape, total.dtype):
        return NotImplemented
    gradients.accumulate(total.plain, weight, unwrapped(gradient))
    return total


SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten._foreach_norm.Scalar: _norm,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_mul_.Tensor: _scale,
    aten.mul_.Tensor: _scale,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.add_.Tensor: _add,
}
