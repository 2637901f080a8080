"""Wraps the functions of a library that the program has imported. fxpasses imports none for that itself."""

import functools
import sys
from collections.abc import Callable
from typing import Any

_MARK = "_is_wrapped_by_fxpasses"


def wrap(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the library's own function first. A release that lacks the function is left alone.

    `path` is a function's name, or a class's and its method's.
    """
    owner, _, name = path.rpartition(".")
    holder = getattr(sys.modules.get(module), owner, None) if owner else sys.modules.get(module)
    if holder is None or (original := getattr(holder, name, None)) is None or hasattr(original, _MARK):
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(wrapped, _MARK, True)
    setattr(holder, name, wrapped)
