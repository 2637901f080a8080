"""Copies a batch's containers, each with its own type and attributes, and maps what they hold."""

import copy
import dataclasses
from collections import OrderedDict, UserString, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from types import MappingProxyType
from typing import Any

import torch

from fxpasses.batches import attributes_of, has_own_to, slot_names

Function = Callable[[Any], Any]
_BUILT_IN = (OrderedDict, defaultdict, dict, list, deque, set, tuple, frozenset)
_OF_PLAIN_VALUES = (str, bytes, bytearray, memoryview, range, UserString)


def is_container(value: Any) -> bool:
    if isinstance(value, (*_BUILT_IN, Mapping)):
        return True
    if isinstance(value, Sequence):
        return not isinstance(value, _OF_PLAIN_VALUES) and bool(attributes_of(value))
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


class Copier:
    """Copies the containers of one batch. A container that holds itself gives a copy that holds itself."""

    def __init__(self) -> None:
        # By the original's id.
        self._being_filled: dict[int, Any] = {}

    def private(self, value: Any) -> Any:
        """A copy that shares only leaves, so that changing it in place leaves the loader's own as it is."""
        if isinstance(value, _BUILT_IN):
            return self.mapped(value, self.private)
        if is_container(value) or (has_own_to(value) and not isinstance(value, torch.Tensor)):
            return self._filled(value, lambda: copy.copy(value), self._map_attributes, self.private)
        return value

    def mapped(self, value: Any, function: Function) -> Any:
        """A copy of the container that holds `function(part)` in the place of each part."""
        if isinstance(value, (tuple, frozenset)):
            return _frozen_with(value, function)
        if isinstance(value, MappingProxyType):
            return MappingProxyType({key: function(part) for key, part in value.items()})
        if isinstance(value, _BUILT_IN):
            return self._filled(value, lambda: _empty_like(value), _fill_built_in, function)
        if isinstance(value, (MutableMapping, MutableSequence)):
            return self._filled(value, lambda: Copier().private(value), _set_items, function)
        return self._filled(value, lambda: copy.copy(value), self._map_attributes, function)

    def _filled(
        self, value: Any, make: Callable[[], Any], fill: Callable[..., None], function: Function
    ) -> Any:
        if id(value) in self._being_filled:
            return self._being_filled[id(value)]
        own = self._being_filled[id(value)] = make()
        if own is not value:
            fill(own, value, function)
        return self._being_filled.pop(id(value))

    @staticmethod
    def _map_attributes(own: Any, value: Any, function: Function) -> None:
        for name, part in attributes_of(own).items():
            _set_attribute(own, name, function(part))


def _set_attribute(own: Any, name: str, part: Any) -> None:
    if name in slot_names(type(own)):
        object.__setattr__(own, name, part)
    else:
        vars(own)[name] = part


def _base_of(value: Any) -> Any:
    return next(base for base in _BUILT_IN if isinstance(value, base))


def _frozen_with(value: Any, function: Function) -> Any:
    base = _base_of(value)
    parts = list(base.__iter__(value))
    mapped = [function(part) for part in parts]
    if all(new is old for new, old in zip(mapped, parts, strict=True)):
        return value
    if hasattr(type(value), "n_fields"):  # such as the result of torch.max
        return type(value)(mapped)
    own = base.__new__(type(value), mapped)
    _copy_attributes(own, value, parts, mapped)
    return own


def _empty_like(value: Any) -> Any:
    """A subclass's constructor may take anything, and its methods may refuse changes, so none is called."""
    own = _base_of(value).__new__(type(value))
    if isinstance(value, defaultdict):
        defaultdict.__init__(own, value.default_factory)
    elif isinstance(value, deque):
        deque.__init__(own, (), value.maxlen)
    return own


def _fill_built_in(own: Any, value: Any, function: Function) -> None:
    base = _base_of(value)
    parts = list(base.values(value) if isinstance(value, dict) else base.__iter__(value))
    mapped = [function(part) for part in parts]
    if isinstance(value, dict):
        for key, part in zip(base.keys(value), mapped, strict=True):
            base.__setitem__(own, key, part)
    else:
        (set.update if base is set else base.extend)(own, mapped)
    if type(value) is not base:
        _copy_attributes(own, value, parts, mapped)


def _copy_attributes(own: Any, value: Any, parts: list[Any], mapped: list[Any]) -> None:
    """An attribute that is also an item, as in transformers' `ModelOutput`, stays that item."""
    if getattr(value, "__dict__", None) is value:
        object.__setattr__(own, "__dict__", own)
        return
    by_id = dict(zip(map(id, parts), mapped, strict=True))
    for name, part in attributes_of(value).items():
        is_its_item = isinstance(value, dict) and name in value and dict.__getitem__(value, name) is part
        _set_attribute(own, name, dict.__getitem__(own, name) if is_its_item else by_id.get(id(part), part))


def _set_items(own: Any, value: Any, function: Function) -> None:
    for key, part in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
        own[key] = function(part)
