"""Recognises the many ways of writing a copy between the host and a GPU."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from fxpasses.analysis.torch_internals import FakeTensor

from .nodes import op_name, tensor_of

Kind = Literal["move", "pin", "copy_", "copy"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("to", "cuda", "cpu", "type", "type_as", "as_tensor", "asarray"), "move"),
    **dict.fromkeys(("aten::to", "aten::_to_copy", "aten::type_as", "prims::device_put"), "move"),
    **dict.fromkeys(("pin_memory", "aten::pin_memory", "aten::_pin_memory"), "pin"),
    **dict.fromkeys(("copy_", "aten::copy_"), "copy_"),
    "aten::copy": "copy",
}


@dataclass(frozen=True)
class Spelling:
    node: fx.Node
    kind: Kind
    source: fx.Node
    source_value: torch.Tensor
    result_value: torch.Tensor
    non_blocking: bool

    @property
    def is_plain(self) -> bool:
        """False for sparse and nested tensors and for subclasses, which have copy rules of their own."""
        values = (self.source_value, self.result_value)
        return all(type(v) is FakeTensor and v.layout == torch.strided and not v.is_nested for v in values)

    @property
    def is_of_an_offloaded_weight(self) -> bool:
        """Autograd makes a plain copy of that."""
        return getattr(self.source_value, "is_offloaded", False)


def spelling_at(node: fx.Node) -> Spelling | None:
    """None also for a `.to` that stays on its device, which may return its input."""
    kind = _KINDS.get(op_name(node))
    if kind is None or (result := tensor_of(node)) is None:
        return None
    operands = [operand for operand in (*node.args, *node.kwargs.values()) if tensor_of(operand) is not None]
    position = 1 if kind in ("copy_", "copy") else 0
    if len(operands) <= position:
        return None
    source = operands[position]
    assert isinstance(source, fx.Node)
    source_value = tensor_of(source)
    assert source_value is not None
    if kind != "pin" and source_value.device == result.device:
        return None
    # In every overload, non_blocking is the first flag.
    first_flag = next((arg for arg in node.args if isinstance(arg, bool)), False)
    return Spelling(
        node, kind, source, source_value, result, bool(node.kwargs.get("non_blocking", first_flag))
    )
