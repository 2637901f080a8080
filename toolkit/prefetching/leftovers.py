"""Keeps what was fetched early from an iterator, for as long as the program could go on with it."""

import gc
import sys
import weakref
from collections import deque
from typing import Any

# By the iterator's id.
_queues: dict[int, deque[Any]] = {}
# Those that take no weak reference, such as `map` and those of itertools.
_held: dict[int, Any] = {}


def queue_of(iterator: Any) -> deque[Any]:
    key = id(iterator)
    if key not in _queues:
        _queues[key] = deque()
        if type(iterator).__weakrefoffset__:
            weakref.finalize(iterator, _queues.pop, key).atexit = False
        else:
            _held[key] = iterator
            if _drop_the_unreachable not in gc.callbacks:
                gc.callbacks.append(_drop_the_unreachable)
    return _queues[key]


def _drop_the_unreachable(phase: str, details: Any) -> None:
    # One reference is the table's, and one the argument's.
    for key in [key for key in list(_held) if sys.getrefcount(_held[key]) <= 2]:
        del _queues[key], _held[key]
