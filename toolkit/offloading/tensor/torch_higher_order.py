"""Lets offloaded weights into `torch.cond`, FlexAttention, a compiled Triton kernel and their like.

torch wants a rule for each pair of such an op and a tensor subclass.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap, utils
from torch._subclasses.functional_tensor import FunctionalTensor

from fxpasses.analysis.dialect import Fetch, Store
from fxpasses.analysis.dialect.weights import REPEATED
from fxpasses.runtime import access
from fxpasses.runtime.torch_storages import is_in_backward, untraced, without_modes

from .operands import map_values, values_in
from .torch_identity import is_offloaded
from .torch_traced import is_tracing


def add_rules(kind: type) -> None:
    for op in torch._ops._higher_order_ops.values():
        op.py_impl(kind)(functools.partial(_run_on_uploads, kind, op))
        if FunctionalTensor not in op.python_key_table:
            # Or torch would give up at an earlier operand, before it comes to ours.
            op.py_impl(FunctionalTensor)(lambda *args, **kwargs: NotImplemented)


def mend_older_torch(kind: Any) -> None:
    """torch 2.11 misses a subclass among a Triton kernel's arguments, and refuses one that `cond` reads."""
    if torch.__version__ >= "2.16":
        return
    launch = triton_kernel_wrap.triton_kernel_wrapper_mutation
    dispatch, collect = launch.dispatch, utils._collect_fake_inputs

    def dispatch_or_upload(key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key == torch._C.DispatchKey.Python and values_in(kind, kwargs):
            return _run_on_uploads(kind, launch, *args, **kwargs)
        return dispatch(key, *args, **kwargs)

    def fake_of(operand: Any) -> Any:
        node = operand.node if isinstance(operand, fx.Proxy) else operand
        value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
        return [value.plain] if isinstance(value, kind) else collect([operand])

    launch.dispatch = dispatch_or_upload  # type: ignore[method-assign,assignment]
    utils._collect_fake_inputs = lambda inputs: [fake for each in inputs for fake in fake_of(each)]


def with_samples(generate_ttir: Any, kernel: Any, kwargs: dict[str, Any], *args: Any, **options: Any) -> Any:
    """Stands in for the function with which torch finds out what a Triton kernel writes."""
    if any(map(is_offloaded, values_in(torch.Tensor, kwargs))):
        with untraced(), without_modes():
            kwargs = map_values(
                torch.Tensor, lambda each: torch.empty(2, dtype=each.dtype, device="cpu"), kwargs
            )
    return generate_ttir(kernel, kwargs, *args, **options)


def _run_on_uploads(kind: type, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    weights = {id(weight): weight for weight in values_in(kind, (args, kwargs))}
    is_traced = is_tracing(weights.values())

    def fetch(weight: Any) -> torch.Tensor:
        if is_traced:
            return Fetch.op(weight.plain, REPEATED, is_in_backward(), None, weight.can_be_captured)
        return access.fetch(weight.plain)

    copies = {key: fetch(weight) for key, weight in weights.items()}
    plain_args, plain_kwargs = map_values(kind, lambda weight: copies[id(weight)], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op is triton_kernel_wrap.triton_kernel_wrapper_mutation:
        call = (kwargs[name] for name in _KERNEL_ARGUMENTS)
        for name in triton_kernel_wrap.get_mutated_tensors(*call):
            if isinstance(weight := kwargs["kwargs"][name], kind):
                Store.op(weight.plain, copies[id(weight)])  # type: ignore[attr-defined]
    return result


_KERNEL_ARGUMENTS = "kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata"
