"""`PackedWeight`: looks like the weight that a library would have expanded, and holds only its packed parts.

Each op that reads it expands what it needs by the library's routine, so the values are the library's. The
parts are offloaded as any weights are. A write, an unknown op or a request for the address **unpacks** it for
good: the same object becomes a plain or an offloaded tensor.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import Unsupported

from fxpasses.analysis.dialect import FetchRows
from fxpasses.analysis.dialect.experts import GROUPED_MATMULS, chosen_read, rows_of
from fxpasses.runtime import torch_structs
from fxpasses.runtime.block import block_of
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import span_of, storage_of

from . import copies, recipes, torch_dispatch, torch_traced
from .known_ops import NOTHING
from .operands import map_values, values_in, written_arguments
from .recipes import Recipe
from .torch_identity import BASE, gain_class, is_offloaded, past_our_class, plain_alias, set_data
from .torch_tensor import hidden_from_dynamo

aten = torch.ops.aten
_NO_ADDRESS = (
    "this weight is kept packed, so it has no address that native code could use. Pass its clone(), or call "
    "its data_ptr() first"
)
_OWN_ATTRIBUTES = ("_packing", "_is_param")
# A grouped matmul expands so much of a stack at once. The routines' temporaries are a few times that.
_EXPANDED_AT_ONCE = 2**27
_is_being_loaded: ContextVar[bool] = ContextVar("fxpasses_is_being_loaded", default=False)


@dataclasses.dataclass
class _Packing:
    """What a packed weight shares with its views. With no recipe, its one part is the values."""

    recipe: Recipe | None
    parts: Sequence[torch.Tensor]
    # Of the whole weight.
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_by_rows(self) -> bool:
        return self.recipe is not None and self.recipe.is_by_rows

    @property
    def row_bytes(self) -> int:
        return self.stride[0] * self.dtype.itemsize

    def expanded(self, parts: Sequence[torch.Tensor], after: torch.Tensor | None = None) -> torch.Tensor:
        """Runs the recipe on uploads of these parts. In a graph, they are uploaded `after` that tensor."""
        if self.recipe is None:
            return parts[0]
        if torch_traced.is_tracing():
            return self.recipe(*(torch_traced.fetched(each, after) for each in parts))
        return torch_dispatch.reading(self.recipe, parts)

    def wrapped(self, *layout: Any, dtype: torch.dtype | None = None) -> "PackedWeight":
        weight = torch.Tensor._make_wrapper_subclass(  # type: ignore[misc]
            PackedWeight,
            *(layout or (self.shape, self.stride, 0)),
            dtype=dtype or self.dtype,
            device=self.parts[0].device,
        )
        weight._packing = self
        if not torch_traced.is_tracing():
            torch_structs.refuse_address(storage_of(weight), _NO_ADDRESS)
            # As any storage, it keeps the weight's memory alive.
            vars(storage_of(weight))["packing"] = self
        return weight


class PackedWeight(torch.Tensor):
    _packing: _Packing

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a weight's replacement with `type(weight)(data)`, and mean a parameter."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    # To a compiler it is a wrapper of `part0`, `part1` and so on.

    def __getattr__(self, name: str) -> Any:
        if not (name.startswith("part") and name[4:].isdigit() and int(name[4:]) < len(self._packing.parts)):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return self._packing.parts[int(name[4:])]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packing = self._packing
        whole = packing.recipe, packing.shape, packing.stride, packing.dtype
        return [f"part{at}" for at in range(len(packing.parts))], (*whole, self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, shape: Any, stride: Any) -> Any:
        recipe, *whole, offset, dtype = context
        return _Packing(recipe, list(inner.values()), *whole).wrapped(shape, stride, offset, dtype=dtype)

    def _stable_hash_for_caching(self) -> str:
        parts = [
            each._stable_hash_for_caching() if is_offloaded(each) else f"{each.shape} {each.dtype}"  # type: ignore[attr-defined]
            for each in self._packing.parts
        ]
        return f"{self.__tensor_flatten__()} {self.shape} {self.stride()} {self.requires_grad} {parts}"

    # What follows reaches a tensor without the dispatcher.

    @property  # type: ignore[override]
    @hidden_from_dynamo
    def data(self) -> torch.Tensor:
        return BASE.data.__get__(self)

    @data.setter
    @hidden_from_dynamo
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, PackedWeight):
            set_data(self, value)
            self._packing = value._packing
        else:
            _become(self, value)

    def data_ptr(self) -> int:
        return unpack(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return storage_of(self) if torch_traced.is_describing() else unpack(self).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return unpack(self).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return (self.detach().clone() if force or self.is_cuda else unpack(self)).numpy(force=force)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"PackedWeight(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if (packing := memo.get(id(self._packing))) is None:
            parts = copy.deepcopy(self._packing.parts, memo)
            packing = memo[id(self._packing)] = dataclasses.replace(self._packing, parts=parts)
        twin = packing.wrapped(self.shape, self.stride(), self.storage_offset(), dtype=self.dtype)
        vars(twin).update({name: each for name, each in vars(self).items() if name != "_packing"})
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved expanded and on the CPU, so that the file loads without fxpasses."""
        values = _values(self).cpu().requires_grad_(self.requires_grad)
        saved = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return saved.__reduce_ex__(protocol)


def packed(recipe: Recipe, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns a tensor with the values of `recipe(*parts)`. Nobody may write to the parts from now on."""
    if not torch_structs.are_known():
        return recipe(*parts)
    with torch.no_grad():
        sample = torch_dispatch.reading(recipe, [each[:1] if recipe.is_by_rows else each for each in parts])
    shape = (len(parts[0]), *sample.shape[1:]) if recipe.is_by_rows else tuple(sample.shape)
    layout = torch.empty(shape, device="meta") if recipe.is_by_rows else sample
    return _Packing(recipe, list(parts), shape, layout.stride(), sample.dtype).wrapped()


def converted(weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Returns a whole weight as it would be there, and still packed."""
    packing = weight._packing
    if (device, dtype) == (weight.device, weight.dtype):
        return weight
    if packing.recipe is None or not _is_whole(weight):
        return _values(weight).to(device, dtype)
    recipe = packing.recipe if dtype == packing.dtype else packing.recipe.cast_to(dtype)
    parts = [each.to(device) for each in packing.parts]
    return dataclasses.replace(packing, recipe=recipe, parts=parts, dtype=dtype).wrapped()


@contextmanager
def being_loaded() -> Iterator[None]:
    """Within the block a weight stays packed when it is moved, cast, stacked or concatenated."""
    token = _is_being_loaded.set(True)
    try:
        yield
    finally:
        _is_being_loaded.reset(token)


def unpack(weight: PackedWeight) -> torch.Tensor:
    """Makes it a tensor with memory of its own, and returns it. Each of its views follows at its next use."""
    packing = weight._packing
    if packing.recipe is not None:
        if any(block.is_held_by_a_graph for block in filter(None, map(block_of, packing.parts))):
            raise RuntimeError(
                "a CUDA graph reads this weight packed, and would miss a write to it. Drop the graph first"
            )
        with torch.no_grad(), torch.inference_mode(weight.is_inference()):
            values = packing.expanded(packing.parts)
        if source := block_of(packing.parts[0]):
            copies.adopt_result(values, source)
            source.budget.outdate("a weight has been unpacked")
        packing.recipe, packing.parts = None, [values]
    with torch.no_grad():
        _become(weight, _values(weight))
    return weight


def _become(weight: Any, values: torch.Tensor) -> None:
    if source := block_of(weight._packing.parts[0]):
        source.budget.outdate("a packed weight has been replaced")
    kind = nn.Parameter if isinstance(weight, nn.Parameter) else torch.Tensor
    torch_structs.set_python_dispatch(weight, False)
    weight.__class__ = kind
    for name in _OWN_ATTRIBUTES:
        vars(weight).pop(name, None)
    set_data(weight, plain_alias(values))
    if is_offloaded(values):
        gain_class(weight)
    elif source:
        copies.adopt(weight, source.device, source.budget)


def _is_whole(weight: PackedWeight) -> bool:
    packing = weight._packing
    return (weight.shape, weight.stride(), weight.dtype) == (packing.shape, packing.stride, packing.dtype)


def _values(weight: PackedWeight, after: torch.Tensor | None = None) -> torch.Tensor:
    """Expands the rows that this view of the weight spans."""
    packing, skipped = weight._packing, 0
    parts, (start, stop) = packing.parts, span_of(weight)
    if packing.is_by_rows and weight.numel():
        first, last = start // packing.row_bytes, -(-stop // packing.row_bytes)
        if last - first < packing.shape[0]:
            parts, skipped = [each[first:last] for each in parts], first * packing.row_bytes
    values = packing.expanded(parts, after)
    if _is_whole(weight):
        return values
    flat = values.as_strided([values.numel()], [1]).view(weight.dtype)
    offset = flat.storage_offset() + (start - skipped) // weight.itemsize
    return flat.as_strided(weight.shape, weight.stride(), offset)


def _has_the_rows_of_its_parts(weight: Any) -> bool:
    """As the weight itself has, and a transpose of each of its experts."""
    if not (isinstance(weight, PackedWeight) and (packing := weight._packing).is_by_rows):
        return False
    rows = len(weight), weight.stride(0), weight.dtype, weight.storage_offset()
    return rows == (packing.shape[0], packing.stride[0], packing.dtype, 0)


def _rows(weight: PackedWeight, ids: torch.Tensor, wraps: bool) -> torch.Tensor:
    """Only these rows of the parts travel, and experts come through their cache."""
    packing, flat = weight._packing, ids.reshape(-1)
    values = packing.expanded([rows_of(each, flat, wraps) for each in packing.parts])
    values = values.as_strided((len(flat), *weight.shape[1:]), weight.stride())
    return values.unflatten(0, ids.shape) if ids.dim() else values[0]


def _multiply_experts(
    op: Any, rows: torch.Tensor, stack: PackedWeight, offsets: torch.Tensor
) -> torch.Tensor:
    """A grouped matmul that expands only the experts with rows, and only a few at a time."""
    at_once = max(_EXPANDED_AT_ONCE // stack._packing.row_bytes, 1)
    if len(rows) < min(len(stack), 2 * at_once):
        # Each row is a group of its own, so the host need not know which experts those are.
        ends = torch.arange(1, len(rows) + 1, dtype=offsets.dtype, device=offsets.device)
        ids = torch.searchsorted(offsets, ends).clamp(max=len(stack) - 1)
        experts = _rows(stack, ids, wraps=False)
        if torch_traced.is_tracing():
            # Inductor fuses this with the recipe, so the expanded weights are never stored.
            return (rows.float()[:, :, None] * experts.float()).sum(1).to(rows.dtype)
        return op(rows, experts, ends)
    if torch_traced.is_tracing() or is_capturing(rows.device):
        return op(rows, _values(stack, rows), offsets)
    bounds, products = [0, *offsets.tolist()], list[torch.Tensor]()
    chosen = [at for at, (start, stop) in enumerate(itertools.pairwise(bounds)) if stop > start] or [0]
    all_ids = torch.tensor(chosen, device=offsets.device)
    for at, ids in zip(range(0, len(chosen), at_once), all_ids.split(at_once), strict=True):
        start = bounds[chosen[at]]
        stop = bounds[chosen[at + at_once]] if at + at_once < len(chosen) else len(rows)
        products.append(op(rows[start:stop], _rows(stack, ids, wraps=False), offsets[ids] - start))
    return torch.cat(products)


def _joined(op: Any, weights: Sequence[Any], dim: int = 0) -> torch.Tensor | None:
    """For a loader that fuses a checkpoint's experts. None if they must be expanded."""
    if not all(
        isinstance(each, PackedWeight) and each._packing.recipe and _is_whole(each) for each in weights
    ):
        return None
    packings = [each._packing for each in weights]
    if op is aten.cat.default:
        counts, kinds = zip(*((len(each.parts), each.recipe) for each in packings), strict=True)
        parts = [part for each in packings for part in each.parts]
        return packed(recipes.joined(kinds, counts, dim % weights[0].dim()), parts)
    if dim or any(each.recipe != packings[0].recipe for each in packings):
        return None
    stacks = [torch.stack(parts) for parts in zip(*(each.parts for each in packings), strict=True)]
    return packed(packings[0].recipe.for_each_row(), stacks)


def _view(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def as_packed(view: Any) -> PackedWeight:
        view.__class__, view._packing = PackedWeight, args[0]._packing
        torch_structs.set_python_dispatch(view, True)
        return view

    with past_our_class():
        return map_values(torch.Tensor, as_packed, op(*args, **kwargs))


def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (result := torch_dispatch.decomposed(op, args, kwargs)) is not NotImplemented:
        return result
    facts, weights = torch_dispatch.facts_of(op), values_in(PackedWeight, (*args, *kwargs.values()))
    if facts.is_view and isinstance(args[0], PackedWeight):
        return _view(op, args, kwargs)
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(op)]
    # A write to an expansion would be lost.
    changing = weights if facts.may_write_in_secret else values_in(PackedWeight, targets)
    if changing and torch_traced.is_tracing():
        raise Unsupported(f"{facts.name} may write to a weight that is kept packed, which a graph cannot do")
    if not torch_traced.is_tracing() and (
        changing := changing or [w for w in weights if not w._packing.recipe]
    ):
        for each in changing:
            unpack(each) if isinstance(each, PackedWeight) else None
        return op(*args, **kwargs)
    if _is_being_loaded.get() and (result := _still_packed(op, args, kwargs)) is not None:
        return result
    if facts.may_choose_rows and len(weights) == 1 and _has_the_rows_of_its_parts(weights[0]):
        ours, at, operands = chosen_read(op, args, kwargs) or (None, 0, [None])
        if operands[at] is weights[0] and ours is FetchRows:
            return _rows(*operands)
        if operands[at] is weights[0] and op._schema.name in GROUPED_MATMULS:
            return _multiply_experts(op, *operands[:3])
    after = next((each for each in values_in(torch.Tensor, args) if not isinstance(each, PackedWeight)), None)
    read: Callable[[Any], Any] = _stand_in if facts.access == NOTHING else lambda each: _values(each, after)
    result = op(*map_values(PackedWeight, read, args), **map_values(PackedWeight, read, kwargs))
    if facts.makes_copies and not torch_traced.is_tracing() and (source := block_of(weights[0].part0)):
        return map_values(torch.Tensor, lambda each: copies.adopt_result(each, source), result)
    return result


def _stand_in(weight: PackedWeight) -> torch.Tensor:
    return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)


def _still_packed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    if op in (aten.cat.default, aten.stack.default):
        return _joined(op, *args, **kwargs)
    if op is aten._to_copy.default and _is_whole(weight := args[0]):
        moved = converted(weight, kwargs.get("device") or weight.device, kwargs.get("dtype") or weight.dtype)
        return dataclasses.replace(args[0]._packing).wrapped() if moved is weight else moved
    return None
