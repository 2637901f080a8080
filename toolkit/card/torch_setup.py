"""Puts the card's kernels in place of torch's CUDA ones, when the program first uses CUDA."""

import ctypes
import functools
import os
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch._ops import OpOverload

from . import torch_cudnn, torch_nccl, torch_op_values, torch_other_layouts, torch_trace
from .environment import current_mode

# These allocate or describe memory, and must act at once.
_NOT_KERNELS = {
    "_cudnn_rnn_flatten_weight",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# These launch kernels from code that is registered for all devices.
_FOR_ALL_DEVICES = {
    "aten::copy_",
    "aten::conj_physical_",
    "aten::ldexp.out",
    "aten::ldexp.Tensor",
    "aten::ldexp_",
}


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def fit_torch(module: ModuleType) -> None:
    torch_cudnn.switch_off()
    torch_nccl.stand_in()
    if torch_trace.IS_ON:
        torch.cuda._lazy_call(torch_trace.start)
    torch.cuda._lazy_call(_replace_aten)


def fit_torchvision(module: ModuleType) -> None:
    torch.cuda._lazy_call(lambda: _replace_kernels("torchvision"))


def _replace_aten() -> None:
    with warnings.catch_warnings(action="ignore"):
        torch_cudnn.register_stand_ins(_library("aten"))
    others = {each: torch_other_layouts.kernel_for(*each) for each in torch_other_layouts.launching_ops()}
    _replace_kernels("aten")
    with warnings.catch_warnings(action="ignore"):
        for (op, key), kernel in others.items() if current_mode() == "computing" else ():
            _library("aten").impl(op, kernel, key, with_keyset=True, allow_override=True)


def _replace_kernels(namespace: str) -> None:
    size_op, is_timing = (
        ctypes.PyDLL(os.environ["FXPASSES_CARD_TIMED_OPS"]).card_time_op,
        current_mode() == "timing",
    )
    for op in _cuda_ops(namespace):
        size_op(namespace.encode(), op._schema.name.encode(), op._schema.overload_name.encode(), is_timing)
    if is_timing:
        if namespace == "aten":
            size_op(b"aten", b"aten::_local_scalar_dense", b"", is_timing)
        return
    # torch warns of each kernel that is replaced.
    with warnings.catch_warnings(action="ignore"):
        for op in _cuda_ops(namespace):
            _library(namespace).impl(
                op, torch_op_values.kernel_for(op), "CUDA", with_keyset=True, allow_override=True
            )


def _cuda_ops(namespace: str) -> Iterator[OpOverload]:
    for name in sorted({*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_FOR_ALL_DEVICES}):
        owner, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if owner == namespace and packet not in _NOT_KERNELS:
            op = getattr(getattr(getattr(torch.ops, owner), packet), overload or "default")
            if not op.is_view:
                yield op
