"""Copies of a graph's inputs, at the example's sizes or at others that its guards admit."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import sympy
import torch

from fxpasses.analysis.torch_internals import expression_of, shape_env_of, storage_key

Sizes = dict[sympy.Symbol, Any]

_GROWTHS = (lambda n: n + 1, lambda n: 2 * n, lambda n: 3 * n + 2, lambda n: 4 * n)
_OTHER_SHAPES = 2


def other_sizes(examples: Sequence[Any]) -> Iterator[Sizes]:
    """Sizes only grow, so that indices in the inputs stay in range."""
    shape_env = shape_env_of(*examples)
    symbols = sorted(
        {s for example in examples for term in _terms(example) for s in term.free_symbols}, key=str
    )
    if not shape_env:
        return
    hints = dict(shape_env.backed_var_to_val)
    symbols = [symbol for symbol in symbols if symbol in hints]

    def admitted(sizes: Sizes) -> bool:
        claims = (shape_env.replace(guard.expr).xreplace(sizes) for guard in shape_env.guards)
        return all(sizes[s] in shape_env.var_to_range[s] for s in symbols) and all(c == True for c in claims)  # noqa: E712

    seen = [hints]
    for grow in _GROWTHS:
        sizes = hints
        for group in (symbols, *([symbol] for symbol in symbols)):
            trial = sizes | {symbol: grow(hints[symbol]) for symbol in group}
            sizes = trial if admitted(trial) else sizes
        if sizes not in seen and len(seen) <= _OTHER_SHAPES:
            seen.append(sizes)
            yield sizes


def copies_of(values: Sequence[Any], examples: Sequence[Any] = (), sizes: Sizes | None = None) -> list[Any]:
    """They keep their layouts, devices, pinning and shared storage. A larger one repeats its values."""

    def numbers(index: int) -> list[int]:
        terms = _terms(examples[index] if sizes else values[index])
        return [int(term.xreplace(sizes or {})) for term in terms]

    layouts = {index: numbers(index) for index, value in enumerate(values) if _is_plain(value)}
    lengths: dict[int | None, int] = {}
    for index, (offset, *rest) in layouts.items():
        value = values[index]
        last = offset + sum(max(size - 1, 0) * step for size, step in zip(rest[::2], rest[1::2], strict=True))
        key = storage_key(value)
        lengths[key] = max(lengths.get(key, 0), (last + 1) * value.itemsize)
    storages: dict[int | None, torch.Tensor] = {}

    def copy(index: int, value: Any) -> Any:
        if index not in layouts:
            if getattr(value, "is_offloaded", False):
                return deepcopy(value)  # a clone could be a plain tensor
            if isinstance(value, torch.Tensor):
                return value.detach().clone().requires_grad_(value.requires_grad)
            return numbers(index)[0] if sizes and isinstance(examples[index], torch.SymInt) else value
        key, (offset, *rest) = storage_key(value), layouts[index]
        if key not in storages:
            storages[key] = _repeated(value.detach(), lengths[key])
        view = storages[key].view(value.dtype).as_strided(rest[::2], rest[1::2], offset)
        return view.detach().requires_grad_(value.requires_grad)

    return [copy(index, value) for index, value in enumerate(values)]


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_nested and value.numel() > 0


def _terms(value: Any) -> list[sympy.Expr]:
    """A tensor's offset, then each size with its stride."""
    if isinstance(value, torch.SymInt):
        return [expression_of(value)]
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return []
    pairs = zip(value.shape, value.stride(), strict=True)
    return [expression_of(n) for n in (value.storage_offset(), *(n for pair in pairs for n in pair))]


def _repeated(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    """The bytes of the whole storage, to a length that any dtype divides."""
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    length = -(-nbytes // 16) * 16
    copy = whole.view(torch.uint8).repeat(-(-length // whole.nbytes))[:length].clone()
    return copy.pin_memory() if tensor.is_cpu and tensor.is_pinned() else copy
