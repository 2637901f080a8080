"""CUDA's autocast, for tensors that torch takes for CPU ones.

torch says which ops have a rule. Its own rules cast only CUDA tensors, so they are stated again here, under
a dispatch key that no device in use has. A test holds them against the simulated card's.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from fxpasses.card.torch_memory import map_values, values_in

from .streams import open_machine

_KEY = DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_IN_LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_IN_THE_WIDEST_TYPE = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""
# All the others run in float32. These do so by their `dtype`, and so leave one that is given alone.
_BY_THEIR_DTYPE = """
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum
"""


@contextmanager
def cuda_autocast() -> Iterator[None]:
    _rules()
    keys = DispatchKeySet(_KEY)
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    with torch._C._ForceDispatchKeyGuard(included | keys, excluded - keys):
        yield


@functools.cache
def _rules() -> list[torch.library.Library]:
    others, aten = (torch.library.Library(namespace, "IMPL", _KEY.name) for namespace in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            aten.impl(rest, _casting(getattr(getattr(torch.ops.aten, packet), overload or "default")))
    return [others, aten]


def _casting(op: Any) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]

    def cast_and_run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)), torch._C.DisableTorchFunction():
            dtype = _dtype_for(op._opname, dict(zip(names, args, strict=False)) | kwargs)
            args, kwargs = map_values(
                torch.Tensor, lambda t: t.to(dtype) if dtype and _is_eligible(t) else t, (args, kwargs)
            )
            return op(*args, **kwargs)

    return cast_and_run


def _dtype_for(name: str, arguments: dict[str, Any]) -> torch.dtype | None:
    if not torch.is_autocast_enabled("cuda") or (name in _BY_THEIR_DTYPE.split() and arguments.get("dtype")):
        return None
    if name == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy is unsafe to autocast: use binary_cross_entropy_with_logits")
    lower = torch.get_autocast_dtype("cuda")
    if name in _IN_THE_WIDEST_TYPE.split():
        dtypes = {tensor.dtype for tensor in values_in(torch.Tensor, arguments) if _is_eligible(tensor)}
        return torch.float32 if torch.float32 in dtypes else lower
    return lower if name in _IN_LOWER_PRECISION.split() else torch.float32


def _is_eligible(tensor: torch.Tensor) -> bool:
    machine = open_machine()
    is_on_a_gpu = machine is not None and machine.device_of(tensor) is not None
    return is_on_a_gpu and tensor.is_floating_point() and tensor.dtype != torch.float64
