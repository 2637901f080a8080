"""How Inductor lowers the check ops."""

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops as kernel_ops

from . import definitions as ops

aten = torch.ops.aten


@lowering.register_lowering(ops.raise_if, type_promotion_kind=None)
def _raise_if(fails: Any, message: str) -> Any:
    return ir.TensorBox.create(ir.FallbackKernel.create(ops.raise_if, fails, message))


@lowering.register_lowering(ops.checked, type_promotion_kind=None)
def _checked(value: Any, fails: Any, message: str) -> Any:
    if value.get_device().type == "cpu":
        # Adding the flag, which is zero, keeps each reader of the value after the check.
        return lowering.lowerings[aten.add.Tensor](
            value, _raise_if(lowering.lowerings[aten.any.default](fails), message)
        )
    load_value, load_failure = value.make_loader(), lowering.expand(fails, value.get_size()).make_loader()

    def assert_and_load(index: Any) -> Any:
        kernel_ops.device_assert_async(kernel_ops.logical_not(load_failure(index)), message)
        return load_value(index)

    # Not realized, so it becomes part of the kernel that reads the value.
    return ir.Pointwise.create(
        device=value.get_device(), dtype=value.get_dtype(), inner_fn=assert_and_load, ranges=value.get_size()
    )
