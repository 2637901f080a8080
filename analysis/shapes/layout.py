"""One tensor's symbolic sizes and strides, and what can be proved of them."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from fxpasses.analysis.torch_internals import expression_of, hint_of

from .prover import Verdict, all_of, verdict_in

ALIGNMENT = 16
FACTS = ("contiguous", "channels_last", "dense", "non_overlapping", "aligned")
_CHANNELS_LAST_ORDERS = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}

# True if any of its parts is. A part is a bool where no symbol is involved.
Clause = list[Any]


@dataclass(frozen=True)
class Layout:
    """A tensor's symbolic sizes and strides, and the facts that follow from them.

    Each fact is True or False for every size the graph admits, or None where that is not proved.

    Attributes:
        sizes: As sympy expressions.
        strides: Those of tracing, in elements.
        offset: The storage offset, likewise.
        itemsize: The bytes of one element.
        doubt: Why eager's strides may differ from these, or None if they cannot.
    """

    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr
    itemsize: int
    doubt: str | None = None
    _shape_env: Any = field(default=None, repr=False)

    @property
    def numel(self) -> sympy.Expr:
        return sympy.Mul(*self.sizes)

    @functools.cached_property
    def contiguous(self) -> Verdict:
        return self._verdict(self._clauses("contiguous"))

    @functools.cached_property
    def channels_last(self) -> Verdict:
        return len(self.sizes) in _CHANNELS_LAST_ORDERS and self._verdict(self._clauses("channels_last"))

    @functools.cached_property
    def dense(self) -> Verdict:
        """Its elements fill one range of memory, each once, in some order of the dimensions."""
        if self.contiguous or self._verdict(self._clauses("dense")):
            return True
        has_gaps = self._is_filled and self._verdict([[_is(self._span, "!=", self.numel)]])
        return False if has_gaps or self._is_static or self.non_overlapping is False else None

    @functools.cached_property
    def non_overlapping(self) -> Verdict:
        """No two of its elements share an address."""
        if self.contiguous or self._verdict(self._clauses("non_overlapping")):
            return True
        steps = [step for size, step in self._dims if self._verdict([[_is(size, ">", 1)]])]
        collisions = [_is(a, "==", b) for a, b in itertools.combinations([0, *steps], 2)]
        is_crowded = _is(self._span, "<", self.numel)
        return False if self._is_filled and self._verdict([[is_crowded, *collisions]]) else None

    @functools.cached_property
    def aligned(self) -> Verdict:
        """Its first element is a multiple of 16 bytes into its storage."""
        return self._verdict(self._clauses("aligned"))

    def viewable_as(self, shape: Sequence[Any]) -> Verdict:
        """Whether `view(shape)` needs no copy. Each size is an int, a SymInt or a sympy expression."""
        same_count, *seams = self._clauses(shape)
        verdict = self._verdict([same_count])
        for clause, (inner, outer) in zip(seams, itertools.pairwise(self._long_dims), strict=True):
            seam = self._verdict([clause])
            # A dimension of size 1 has no seam with its neighbours.
            if seam is False and not self._verdict(
                [[_is(self.sizes[dim], ">", 1)] for dim in (inner, outer)]
            ):
                seam = None
            verdict = all_of([verdict, seam])
        return verdict

    def would_settle(self, fact: str | Sequence[Any]) -> str | None:
        """What would make an unknown fact true; None if it is known. A shape stands for `viewable_as`."""
        if isinstance(fact, str) and fact not in FACTS:
            raise ValueError(f"unknown fact {fact!r}; the valid ones are {', '.join(FACTS)}, or a shape")
        if (getattr(self, fact) if isinstance(fact, str) else self.viewable_as(fact)) is not None:
            return None
        if self.doubt:
            return f"a .contiguous() after {self.doubt}"
        unproved = (clause for clause in self._clauses(fact) if not self._verdict([clause]))
        # The parts of a clause come in the order of their likelihood.
        wanted: list[Any] = [
            next((part for part in c if self._verdict([[part]]) is None), None) for c in unproved
        ]
        if None in wanted:
            return "a .contiguous(), since its dimensions interleave"
        return " and ".join(dict.fromkeys(f"{part.lhs} {part.rel_op} {part.rhs}" for part in wanted))

    def holds(self, left: Any, relation: str, right: Any) -> bool:
        """Whether a relation between two terms in this tensor's symbols is proved."""
        return bool(self._verdict([[_is(left, relation, right)]]))

    def is_aligned_step(self, elements: Any) -> bool:
        return self.holds(self._misalignment(elements), "==", 0)

    @functools.cached_property
    def memory_order(self) -> list[int]:
        """From innermost to outermost at the example sizes: only a guess, for a proof to try."""
        if self.contiguous:
            return list(range(len(self.sizes)))[::-1]
        example = [
            (hint_of(step, self._shape_env), hint_of(size, self._shape_env)) for size, step in self._dims
        ]
        return sorted(range(len(self.sizes))[::-1], key=example.__getitem__)

    def view_steps(self, shape: Sequence[Any]) -> list[int | None] | None:
        """For each size of a view, the dimension whose stride it takes, or None where it adds one more
        stride to a run. None if no one answer holds for all sizes.
        """
        sizes, dims = [*map(expression_of, shape)], self._long_dims
        steps: list[int | None] = [None] * len(sizes)
        if not (dims and sizes and self.viewable_as(shape)):
            return None
        steps[-1] = dims[0]
        for inner, outer in itertools.pairwise(dims):
            if not self._verdict([[self._merges(inner, outer), *self._empties]]):
                count = math.prod(self.sizes[inner:])
                cuts = (
                    k for k in range(len(sizes) - 1) if self.holds(math.prod(sizes[k + 1 :]), "==", count)
                )
                if (cut := next(cuts, None)) is None:
                    return None
                steps[cut] = outer
        return steps

    def _clauses(self, fact: str | Sequence[Any]) -> list[Clause]:
        """Together they imply the fact."""
        if not isinstance(fact, str):
            return list(self._view_clauses([*map(expression_of, fact)]))
        if fact == "aligned":
            return [[_is(self._misalignment(self.offset), "==", 0)]]
        if fact == "contiguous":
            order: Sequence[int] = range(len(self.sizes))[::-1]
        else:
            order = _CHANNELS_LAST_ORDERS[len(self.sizes)] if fact == "channels_last" else self.memory_order
        # torch takes an empty tensor to be contiguous, but not to be channels-last.
        empties = [] if fact == "channels_last" else self._empties
        clauses, span, count = [], 1, 1
        for size, step in (self._dims[dim] for dim in order):
            fits = _is(step, ">=", span) if fact == "non_overlapping" else _is(step, "==", count)
            clauses.append([fits, _is(size, "==", 1), *empties])
            span, count = span + (size - 1) * step, count * size
        return clauses

    def _view_clauses(self, sizes: list[sympy.Expr]) -> Iterator[Clause]:
        yield [_is(math.prod(sizes), "==", self.numel)]
        for inner, outer in itertools.pairwise(self._long_dims):
            count = math.prod(self.sizes[inner:])
            cuts = (_is(math.prod(sizes[k:]), "==", count) for k in range(len(sizes) + 1))
            yield [self._merges(inner, outer), *cuts, *self._empties]

    def _merges(self, inner: int, outer: int) -> Any:
        return _is(self.strides[outer], "==", self.sizes[inner] * self.strides[inner])

    def _misalignment(self, elements: Any) -> Any:
        period = max(ALIGNMENT // self.itemsize, 1)
        return (
            elements % period
            if sympy.sympify(elements).is_Integer
            else sympy.Mod(elements, period, evaluate=False)
        )

    def _verdict(self, clauses: list[Clause]) -> Verdict:
        if self.doubt:
            return None
        open_parts = (
            [part for part in c if part is not False] for c in clauses if not any(p is True for p in c)
        )
        return all_of(bool(parts) and verdict_in(self._shape_env, sympy.Or(*parts)) for parts in open_parts)

    @functools.cached_property
    def _dims(self) -> list[tuple[sympy.Expr, sympy.Expr]]:
        return list(zip(self.sizes, self.strides, strict=True))

    @functools.cached_property
    def _long_dims(self) -> list[int]:
        """From last to first, without those of size 1."""
        return [dim for dim in range(len(self.sizes))[::-1] if not self.holds(self.sizes[dim], "==", 1)]

    @functools.cached_property
    def _empties(self) -> Clause:
        return [_is(size, "==", 0) for size in self.sizes if not self.holds(size, ">", 0)]

    @property
    def _is_filled(self) -> bool:
        return not self._empties

    @property
    def _is_static(self) -> bool:
        return not self.doubt and all(number.is_Integer for number in (*self.sizes, *self.strides))

    @property
    def _span(self) -> sympy.Expr:
        return 1 + sum((size - 1) * step for size, step in self._dims)


def traced_layout(tensor: Any) -> Layout | None:
    """As tracing has it, which is what compiled code is held to. None for all but a strided tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    rank, itemsize = tensor.dim(), tensor.element_size()
    shape_env = next((number.node.shape_env for number in numbers if isinstance(number, torch.SymInt)), None)
    if shape_env is None:
        return _static_layout(numbers, rank, itemsize)
    return _layout([*map(expression_of, numbers)], rank, itemsize, shape_env)


@functools.lru_cache(maxsize=4096)
def _static_layout(numbers: tuple[int, ...], rank: int, itemsize: int) -> Layout:
    return _layout([*map(sympy.Integer, numbers)], rank, itemsize, None)


def _layout(terms: list[sympy.Expr], rank: int, itemsize: int, shape_env: Any) -> Layout:
    return Layout(tuple(terms[:rank]), tuple(terms[rank:-1]), terms[-1], itemsize, None, shape_env)


def _is(left: Any, relation: str, right: Any) -> Any:
    left, right = sympy.sympify(left), sympy.sympify(right)
    if left == right or (left.is_Integer and right.is_Integer):
        return bool(sympy.Rel(left - right, 0, relation))
    return sympy.Rel(left, right, relation, evaluate=False)
