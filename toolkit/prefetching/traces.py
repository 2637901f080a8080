"""Tells whether fetching a batch leaves a trace that the program could notice.

Only a loader whose fetches leave none can be asked early. Any other is asked when a plain loop would ask.
"""

import enum
import functools
import gc
import inspect
import io
import multiprocessing.queues
import numbers
import pathlib
import queue
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fxpasses.batches import attributes_of, has_own_to

from .containers import is_container
from .torch_data_loaders import attributes_in_this_process, is_data_loader

# A position is kept near the loader. What lies deeper, or in a longer container, is data.
_MOST_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 6, 64, 4096
_PLAIN = (str, bytes, numbers.Number, np.number, np.bool_, type(None), enum.Enum, range, pathlib.PurePath)
_CONSTANT = (*_PLAIN, type, ModuleType, FunctionType, torch.dtype, torch.device, np.dtype)
_CONTAINERS = (list, tuple, set, frozenset, deque)
# These go on from where they were, and do not show where that is.
_HIDDEN = (Iterator, io.IOBase, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
_LIBRARIES = ("torch", "torchdata", "numpy", "builtins", "collections", "typing")


class HiddenStateError(Exception):
    """The loader reads from something whose position cannot be seen."""


def random_state() -> tuple[Any, ...]:
    """Of the global generators on the host, from which the loop may draw too."""
    return _state_of(torch.default_generator), random.getstate(), _state_of(np.random.mtrand._rand)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state()
        return state[1].tobytes(), state[2:]
    return generator.getstate() if isinstance(generator, random.Random) else generator.bit_generator.state


def own_state(loader: Any) -> list[Any]:
    """What the loader's attributes hold, and the variables that its code names. It is only for comparing."""
    state: list[Any] = []
    unvisited, seen = deque([(loader, 0)]), {}
    while unvisited and len(state) < _MOST_OBJECTS:
        value, depth = unvisited.popleft()
        if isinstance(value, _HIDDEN) and value is not loader:
            raise HiddenStateError
        state.append(_summary(value))
        if id(value) not in seen and depth < _MOST_DEPTH:
            seen[id(value)] = value
            unvisited += ((part, depth + 1) for part in _parts(value))
    return state


def _summary(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), value.tobytes() if value.size <= _MOST_ITEMS else None
    if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
        return None if isinstance(value, random.SystemRandom) else _state_of(value)
    return id(value), len(value) if isinstance(value, (*_CONTAINERS, dict)) else None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (*_PLAIN, torch.Tensor, np.ndarray, type, ModuleType)):
        return []
    if isinstance(value, FunctionType):
        return _variables_of(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    items = dict.values(value) if isinstance(value, dict) else value if type(value) in _CONTAINERS else ()
    attributes = attributes_in_this_process(value) if is_data_loader(value) else attributes_of(value)
    methods = (getattr(type(value), name, None) for name in ("__iter__", "__next__", "__getitem__"))
    return [*(items if len(items) <= _MOST_ITEMS else ()), *attributes.values(), *filter(None, methods)]


def _variables_of(function: FunctionType) -> list[Any]:
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return []
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    cells = (part for cell in function.__closure__ or () for part in gc.get_referents(cell))
    return [value for value in (*cells, *named) if not isinstance(value, (type, ModuleType, type(None)))]


def is_one_pass(loader: Any) -> bool:
    """Whether it is an iterator that no `iter` starts again, as a generator is."""
    own_iter = getattr(type(loader), "__iter__", None)
    is_torchs = getattr(own_iter, "__module__", "").startswith("torch.utils.data")
    return isinstance(loader, Iterator) and (is_torchs or not inspect.isfunction(own_iter))


def reads_a_resumable_loader(iterator: Any, depth: int = _MOST_DEPTH) -> bool:
    """Whether it is or wraps a loader with a `state_dict`, which a checkpoint would find too far on."""
    kind = type(iterator)
    if hasattr(kind, "state_dict") and hasattr(kind, "__iter__"):
        return not isinstance(iterator, torch.nn.Module)
    if not (depth and isinstance(iterator, (Iterator, tuple))):
        return False
    parts = gc.get_referents(iterator)
    # Python 3.11 gives a generator's variables through its frame.
    frame = getattr(iterator, "gi_frame", None)
    parts += frame.f_locals.values() if frame else ()
    return any(reads_a_resumable_loader(part, depth - 1) for part in parts[:_MOST_ITEMS])


def holds_what_may_be_refilled(batch: Any) -> bool:
    """Whether an uploaded batch still holds something of the loader's that can change, such as an array."""
    unvisited, seen = [batch], {}
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen or isinstance(value, _CONSTANT):
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                return True
        elif is_container(value) or has_own_to(value):
            is_built_in = isinstance(value, (*_CONTAINERS, dict, MappingProxyType))
            items = (value.values() if isinstance(value, Mapping) else value) if is_built_in else ()
            unvisited += [*items, *attributes_of(value).values()]
        elif type(value).__hash__ in (None, object.__hash__):  # what hashes by its value cannot change
            return True
    return False
