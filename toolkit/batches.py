"""Finds the tensors in a nested batch, and records them on a stream."""

import copyreg
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch

from fxpasses.analysis.graph.user_streams import has_streams

Batch = TypeVar("Batch")

_CODE = (type, ModuleType, FunctionType, MethodType, torch.nn.Module)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def record_stream(batch: Batch, stream: torch.Stream | None = None) -> Batch:
    """Records each device tensor in a nested batch on `stream`, and gives the batch back.

    Args:
        batch: Any nesting of containers and objects. Tensors on the host or on another device are skipped.
        stream: The stream that will read them. By default, the current stream of each tensor's device.

    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     batch = {"ids": [torch.ones(2, device="cuda")], "lengths": torch.ones(2), "name": "a"}
    ...     record_stream(batch, torch.cuda.Stream()) is batch
    True
    """
    if stream is not None and not isinstance(stream, torch.Stream):
        raise TypeError(f"expected a stream or None, not a {type(stream).__name__}")
    for tensor in filter(has_streams, tensors_in(batch)):
        reader = stream or torch.accelerator.current_stream(tensor.device)
        if reader.device == tensor.device:
            tensor.record_stream(reader)
    return batch


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """Each plain tensor once, from any nesting of containers and objects."""
    unvisited, seen = [batch], {}
    while unvisited:
        value = unvisited.pop()
        if id(value) not in seen:
            seen[id(value)] = value  # held, so that its id is not given to another
            parts = _parts_of(value)
            if isinstance(value, torch.Tensor) and not parts:
                yield value
            unvisited += parts


def _parts_of(value: Any) -> list[Any]:
    if type(value) is torch.Tensor and value.layout is torch.strided:
        return []
    if isinstance(value, torch.Tensor):
        if hasattr(value, "__tensor_flatten__"):
            return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        return [getattr(value, name)() for name in _SPARSE_PARTS.get(value.layout, ())]
    if isinstance(value, _CODE):
        return []
    # A batch class's own `record_stream` would raise on its host tensors, so its attributes are read.
    attributes = attributes_of(value).values()
    if isinstance(value, Mapping):
        return [*value.values(), *(attributes if has_own_to(value) else ())]
    return [*(value if isinstance(value, (list, tuple, set, frozenset, deque)) else ()), *attributes]


def has_own_to(value: Any) -> bool:
    """Whether it is a batch that moves itself, as a TensorDict does."""
    # A mapping may answer for any attribute with an item, or with a KeyError.
    owner = type(value) if isinstance(value, Mapping) else value
    return not isinstance(value, _CODE) and callable(getattr(owner, "to", None))


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, with no call of the class's own `__getattr__`."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name in slot_names(type(value)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def slot_names(kind: type) -> list[str]:
    return copyreg._slotnames(kind) if hasattr(kind, "__slots__") else []  # type: ignore[attr-defined]
