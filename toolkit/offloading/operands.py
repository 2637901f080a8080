"""Finds the tensors among an op's arguments. torch's pytrees would cost several times as much at each op."""

import functools
from collections.abc import Callable
from typing import Any

from fxpasses.analysis.torch_internals import OpOverload


def map_values(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to each value of that kind, in any nesting of lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_values(kind, function, member) for member in value])
    if isinstance(value, dict):
        return {name: map_values(kind, function, member) for name, member in value.items()}
    return value


def values_in(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_values(kind, found.append, value)
    return found


@functools.cache
def written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that the op's schema says it writes."""
    formals = enumerate(op._schema.arguments)
    return tuple((at, each.name) for at, each in formals if each.alias_info and each.alias_info.is_write)
