"""The private parts of torch through which the virtual GPU sees tensors and ops."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from fxpasses.card.torch_cpu_kernels import compute
from fxpasses.card.torch_cuda_only import FORMULAS
from fxpasses.card.torch_memory import map_values

__all__ = ["OpOverload", "TorchDispatchMode"]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_USUAL_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
_functorch = torch._C._functorch

next_autograd_number = torch._C._autograd._get_sequence_nr
parse_to_arguments = torch._C._nn._parse_to
without_function_modes = torch._C.DisableTorchFunction


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The same object for every view. None for sparse and other tensors that have no storage."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with without_function_modes():
        return torch.Tensor.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def is_faking(types: Any) -> bool:
    """Fake tensors, as in a captured graph, have no memory and name their devices themselves."""
    return FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def default_device_for(function: Any) -> torch.device | None:
    """That of `set_default_device` or `with torch.device`, whose mode goes beneath all others."""
    if function not in _device_constructors():
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), None)


def overrides_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


@contextmanager
def unobserved() -> Iterator[None]:
    with without_function_modes(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def pushed(*modes: TorchFunctionMode | TorchDispatchMode) -> Iterator[None]:
    """Enters modes on this thread alone: `with mode` also sets flags for the whole process."""
    for mode in modes:
        if isinstance(mode, TorchFunctionMode):
            torch._C._push_on_torch_function_stack(mode)
        else:
            torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        for mode in modes:
            _pop(mode)


@contextmanager
def popped(*modes: TorchFunctionMode | TorchDispatchMode) -> Iterator[None]:
    """Leaves those of the modes that are on, from wherever they lie in their stacks."""
    function_modes = [_pop_function_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    dispatch_modes = [_pop_dispatch_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]
    try:
        with pushed(*(mode for mode in (*function_modes, *dispatch_modes) if mode not in modes)):
            yield
    finally:
        for mode in function_modes:
            torch._C._push_on_torch_function_stack(mode)
        for mode in dispatch_modes:
            torch._C._push_on_torch_dispatch_stack(mode)


def _pop_function_mode() -> Any:
    return torch._C._pop_torch_function_stack()


def _pop_dispatch_mode() -> Any:
    return torch._C._pop_torch_dispatch_stack(None)


def _pop(mode: TorchFunctionMode | TorchDispatchMode) -> None:
    _pop_function_mode() if isinstance(mode, TorchFunctionMode) else _pop_dispatch_mode()


@contextmanager
def observed(function_mode: TorchFunctionMode, dispatch_mode: TorchDispatchMode) -> Iterator[None]:
    """Has each mode on exactly once, whichever handler is running."""
    modes = (function_mode, dispatch_mode)
    with popped(*modes), pushed(*modes), torch._C._EnableTorchFunction():
        yield


def cuda_only_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The simulated card's formula for an op that the CPU lacks, such as fused attention."""
    if op.name() not in FORMULAS or torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return None

    def like(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
        # Some formulas use autograd, which is off in the midst of a call.
        unwatched = mock.patch.object(
            torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward
        )
        with torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS), unwatched:
            arguments = map_values(torch.Tensor, torch.Tensor.detach, arguments)
            layouts = op(**map_values(torch.Tensor, lambda tensor: like(tensor, "meta"), arguments))
            results = map_values(torch.Tensor, lambda tensor: like(tensor, "cpu"), layouts)
            compute(op, arguments, None, results)
        return results

    return run


def inner_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel of an op that is made of other torch calls, which are then the ones to watch."""
    if op.namespace != "aten":
        for key in ("CUDA", "CompositeExplicitAutograd"):
            if f"{op.namespace}/{op.name().partition('::')[2]}/{key}" in torch.library._impls:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return functools.partial(torch.library.get_kernel(op, "CUDA").call_boxed, keys)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if torch._C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE):
        return None if has_kernel(op.name(), torch._C.DispatchKey.CPU) else functools.partial(_decompose, op)
    return None


def _decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():
        return op._op_dk(_COMPOSITE, *args, **kwargs)
