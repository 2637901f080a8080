"""Symbolic sizes and strides, and what can be proved of the layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from .nodes import value_of
from .prover import Verdict, all_of, any_of, statically_known

LAYOUT_KEY = "fxpasses_layout"
_CHANNELS_LAST_ORDERS = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


@dataclass(frozen=True)
class Layout:
    """Each fact is True or False for every size the graph admits, or None where that is not proved."""

    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr
    contiguous: Verdict
    channels_last: Verdict
    # Its elements fill one range of memory, each once, in some order of the dimensions.
    dense: Verdict


class Layouts:
    """Answers for the tensors of one graph. Most share a few layouts, so each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Layout] = {}

    def of_node(self, node: fx.Node) -> Layout | tuple[Layout | None, ...] | None:
        value = value_of(node)
        return tuple(map(self.of, value)) if isinstance(value, (list, tuple)) else self.of(value)

    def of(self, tensor: Any) -> Layout | None:
        """None for anything but a strided tensor."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return None
        sizes, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        key = (tuple(map(_expression, sizes)), tuple(map(_expression, strides)), _expression(offset))
        if key not in self._known:
            channels_last = _CHANNELS_LAST_ORDERS.get(len(sizes))
            is_empty = any_of(statically_known(size == 0) for size in sizes)
            contiguous = any_of([is_empty, _packed_in_order(sizes, strides, range(len(sizes))[::-1])])
            self._known[key] = Layout(
                *key,
                contiguous=contiguous,
                channels_last=_packed_in_order(sizes, strides, channels_last) if channels_last else False,
                dense=contiguous or _dense(sizes, strides, is_empty),
            )
        return self._known[key]


def layout_of(node: fx.Node) -> Layout | None:
    """The layout of a tensor node: the one that `PropagateStrides` left on it, else worked out now."""
    layout = node.meta.get(LAYOUT_KEY)
    return layout if isinstance(layout, Layout) else Layouts().of(value_of(node))


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _equal(a: Any, b: Any) -> Verdict:
    return _expression(a) == _expression(b) or statically_known(a == b)


def _packed_in_order(sizes: Sequence[Any], strides: Sequence[Any], innermost_first: Sequence[int]) -> Verdict:
    def verdicts() -> Iterator[Verdict]:
        expected = 1
        for dim in innermost_first:
            # torch writes contiguous strides with max(size, 1), which differs only for an empty tensor.
            fits = _equal(_without_empty_guards(strides[dim]), expected)
            yield fits or any_of([fits, statically_known(sizes[dim] == 1)])
            expected = expected * sizes[dim]

    return all_of(verdicts())


def _without_empty_guards(stride: Any) -> Any:
    if not isinstance(stride, torch.SymInt) or stride.node.shape_env is None:
        return stride
    expression = stride.node.expr.replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
        lambda part: next(arg for arg in part.args if arg != 1),
    )
    if expression == stride.node.expr:
        return stride
    return stride.node.shape_env.create_symintnode(expression, hint=None)


def _dense(sizes: Sequence[Any], strides: Sequence[Any], is_empty: Verdict) -> Verdict:
    _, next_fits = _placed(sizes, strides)
    if not next_fits:
        return True
    return _refute_dense(sizes, strides, next_fits) if is_empty is False else None


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the tensor is proved dense."""
    layout = Layouts().of(tensor)
    if layout is None or layout.contiguous:
        return list(range(tensor.dim())) if layout else None
    placed, next_fits = _placed(tensor.shape, tensor.stride())
    return (
        None if next_fits else [*(dim for dim in range(tensor.dim()) if dim not in placed), *reversed(placed)]
    )


def _placed(sizes: Sequence[Any], strides: Sequence[Any]) -> tuple[list[int], dict[int, Verdict]]:
    """The dimensions that pack, innermost first, and for each one left whether it could come next."""
    unplaced = [dim for dim, size in enumerate(sizes) if not statically_known(size == 1)]
    placed: list[int] = []
    expected = 1
    while unplaced:
        verdicts = {dim: _equal(_without_empty_guards(strides[dim]), expected) for dim in unplaced}
        dim = next((dim for dim, verdict in verdicts.items() if verdict), None)
        if dim is None:
            return placed, verdicts
        unplaced.remove(dim)
        placed.append(dim)
        expected = expected * sizes[dim]
    return placed, {}


def _refute_dense(sizes: Sequence[Any], strides: Sequence[Any], next_fits: dict[int, Verdict]) -> Verdict:
    must_be_placed = any(statically_known(sizes[dim] > 1) for dim in next_fits)
    if must_be_placed and any_of(next_fits.values()) is False:
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return False if statically_known(span == math.prod(sizes)) is False else None
