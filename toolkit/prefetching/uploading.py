"""Uploads one nested batch on the current stream, with its small tensors packed together."""

import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxpasses.analysis.cuda_rules import ASYNC_PAGEABLE_BYTES
from fxpasses.runtime import packing

_LEAST_TO_PACK = 8


def uploaded(batch: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
    """`tensors` are all those in the batch. The batch itself stays as it is."""
    return _Upload(tensors, device).moved(batch)


class _Upload(TorchFunctionMode):
    """As a mode, it answers the `Tensor.to` calls of a batch's own `to`, which knows what stays behind."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._device = device
        # By the id of the source, which is held so that no other tensor gets its id.
        self._results: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        small = defaultdict(list)
        for tensor in tensors:
            if _is_plain(tensor) and tensor.nbytes <= ASYNC_PAGEABLE_BYTES and tensor.is_contiguous():
                small[tensor.dtype].append(tensor)
        for group in small.values():
            if len(group) >= _LEAST_TO_PACK and not group[0].is_complex():
                self._results.update(
                    zip(map(id, group), zip(group, _packed(group, device), strict=True), strict=True)
                )

    def moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if callable(value) or isinstance(value, (str, bytes)):
            return value
        if callable(getattr(value, "to", None)):
            # Some change themselves, and some of those return nothing.
            own = copy.copy(value)
            with self:
                result = own.to(self._device)
            return own if result is None else result
        return _with_parts_mapped(value, self.moved)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and any(map(self._is_our_device, (*args[1:], kwargs.get("device")))):
            args = (self._tensor(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _is_our_device(self, value: Any) -> bool:
        return isinstance(value, torch.device) and value == self._device

    def _tensor(self, source: torch.Tensor) -> torch.Tensor:
        if id(source) not in self._results:
            self._results[id(source)] = source, source.to(self._device, non_blocking=True)
        return self._results[id(source)][1]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not (tensor.requires_grad or tensor.is_quantized)


def _packed(group: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    flat, counts = [tensor.view(-1) for tensor in group], [len(group)]
    buffer = packing.pack(flat, counts, device, are_ready=True).to(device, non_blocking=True)
    dtype = str(group[0].dtype).removeprefix("torch.")
    views = packing.unpack(buffer, list(map(len, flat)), counts, [dtype], [False])
    # `data` has a version of its own, so that a write to one does not fail autograd's check of another.
    return [view.as_strided(t.shape, t.stride()).data for view, t in zip(views, group, strict=True)]


def _with_parts_mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Anything that is no container or dataclass stays on the host as it is."""
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: function(part) for key, part in value.items()})
        return mapping
    if isinstance(value, Mapping):
        return type(value)({key: function(part) for key, part in value.items()})  # type: ignore[call-arg]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(function, value))
    if isinstance(value, deque):
        return deque(map(function, value), value.maxlen)
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value)([function(part) for part in value])
    if dataclasses.is_dataclass(value):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(instance, field.name, function(getattr(value, field.name)))
        return instance
    return value
