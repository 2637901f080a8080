"""The reads of an offloaded weight that need only the rows which other data choose, as a router does."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .op import Op, Tensor
from .weights import fake_copy

aten = torch.ops.aten
ValueOf = Callable[[Any], torch.Tensor]
# One block of a kernel holds a value for each.
MOST_EXPERTS = 1024
# Each takes the rows, the stack and the offsets, and multiplies each expert by its own rows.
GROUPED_MATMULS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
# These, too, read only the experts that have rows, but have further operands or results.
_OTHER_GROUPED = (
    "aten::_scaled_grouped_mm",
    "aten::_scaled_grouped_mm_v2",
    "transformers::grouped_mm_fallback_backward",
)
GROUPED_OPS = (*GROUPED_MATMULS, *_OTHER_GROUPED)
_ID_TYPES = (torch.int32, torch.int64)


@functools.cache
def op_named(name: str) -> Any:
    namespace, _, bare_name = name.partition("::")
    return getattr(getattr(torch.ops, namespace), bare_name).default


def rows_of(table: torch.Tensor, ids: torch.Tensor, wraps: bool, *rest: Any) -> torch.Tensor:
    """What `FetchRows` stands for, in torch's own ops."""
    if wraps:
        return aten.index.Tensor(table, [ids])
    return torch.embedding(table, ids) if table.dim() == 2 else table.index_select(0, ids)


def _fake_products(
    rows: torch.Tensor, stack: torch.Tensor, offsets: torch.Tensor, matmul: str, is_pinned: bool
) -> torch.Tensor:
    return op_named(matmul)(rows, stack, offsets)


class FetchRows(Op, name="fetch_rows", returns="Tensor", fake=rows_of, is_capturable=True):
    """`table[ids]`: an embedding lookup, or a copy of the chosen experts."""

    table: Tensor
    ids: Tensor
    # Whether a negative id counts from the end.
    wraps: bool
    is_pinned: bool


class MultiplyExperts(Op, name="multiply_experts", returns="Tensor", fake=_fake_products, is_capturable=True):
    """A grouped matmul, which needs only the experts that have rows."""

    rows: Tensor
    stack: Tensor
    offsets: Tensor
    matmul: str
    is_pinned: bool

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.matmul not in GROUPED_MATMULS:
            yield f"matmul must be one of {GROUPED_MATMULS}"


class FetchChosen(Op, name="fetch_chosen", returns="Tensor", fake=fake_copy, is_capturable=True):
    """A copy of a whole stack, in which only the experts that have rows are sure to have their values."""

    stack: Tensor
    rows: Tensor
    offsets: Tensor
    is_pinned: bool


def grouped_operands(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], value_of: ValueOf = lambda tensor: tensor
) -> tuple[Any, Any, Any] | None:
    """The rows, the stack and the offsets of a call that multiplies each expert by its own rows."""
    if op._schema.name not in GROUPED_OPS or len(args) < 2:
        return None
    names = (argument.name for argument in op._schema.arguments)
    if (offsets := dict(zip(names, args, strict=False), **kwargs).get("offs")) is None:
        return None
    left, right, ends = map(value_of, (*args[:2], offsets))
    is_by_rows = (left.dim(), right.dim(), ends.dim()) == (2, 3, 1) and ends.dtype in _ID_TYPES
    return (args[0], args[1], offsets) if is_by_rows and left.device == right.device == ends.device else None


def chosen_read(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    value_of: ValueOf = lambda tensor: tensor,
) -> tuple[type[Op], int, list[Any]] | None:
    """Gives the op of ours that does what a call of torch's does, or None.

    With it come the position of the weight among its arguments, and those arguments but for `is_pinned`.
    The call's operands may be tensors, or nodes whose tensors `value_of` gives.
    """
    if operands := grouped_operands(op, args, kwargs, value_of):
        has_no_options = sum(value is not None for value in (*args, *kwargs.values())) == len(operands)
        is_plain = op._schema.name in GROUPED_MATMULS and has_no_options
        return (MultiplyExperts, 1, [*operands, op._schema.name]) if is_plain else None
    if op is aten.index.Tensor and len(args[1]) == 1 and args[1][0] is not None:
        # The order of the result's dimensions would follow that of the ids'.
        ids = args[1][0] if value_of(args[1][0]).dim() < 2 or value_of(args[1][0]).is_contiguous() else None
    elif op is aten.index_select.default and args[1] in (0, -value_of(args[0]).dim()):
        ids = args[2] if value_of(args[2]).dim() == 1 else None
    else:
        ids = args[1] if op is aten.embedding.default and value_of(args[0]).dim() == 2 else None
    if ids is None or value_of(args[0]).dim() < 2:
        return None
    is_valid = value_of(ids).dtype in _ID_TYPES and value_of(ids).device == value_of(args[0]).device
    return (FetchRows, 0, [args[0], ids, op is aten.index.Tensor]) if is_valid else None
