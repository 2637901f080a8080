"""Tells whether a program itself handles a step counter that has fallen behind its stamps."""

from typing import Any

from torch import fx

from .counters import COPIES, GATHERS, Age, Counters, bare_name
from .graph.aliases import is_view
from .graph.nodes import argument, tensor_of
from .shapes.strides import is_pointwise

_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
# These leave no negative number, or tell it from the others.
_FROM_BELOW = {"clamp_min", "relu", "relu6", "threshold", "hardtanh", "maximum", "fmax", "abs", "absolute"}
_FROM_BELOW |= {"sign", "sgn", "signbit", "heaviside", "remainder", "mod", "imod", "square", "softplus"}
_FROM_ABOVE = {"clamp_max", "minimum", "fmin", "nan_to_num", "isinf", "isnan", "isfinite"}
_CLAMPS = {"clamp", "clip"}
_SHIFTS = {"add", "iadd", "sub", "isub"}


def guard_against_reset(age: Age, counters: Counters) -> fx.Node | None:
    """The node that clamps or tests the age, or that compares the stamps with the counter."""
    for node in age.node.graph.nodes:
        if (
            bare_name(node) in _COMPARISONS
            and any(_is_of_stamps(each, age, counters) for each in node.all_input_nodes)
            and any(counters.is_count_of(each, age.counter) for each in _arguments(node))
        ):
            return node
    # Each with whether it still rises with the age, and is about zero where that is.
    unvisited, derived = [(age.node, True)], {age.node}
    while unvisited:
        value, is_direct = unvisited.pop()
        for user in value.users:
            if _bounds(user, is_direct):
                return user
            if user not in derived and _follows(user, derived):
                derived.add(user)
                keeps_values = is_view(user) or bare_name(user) in COPIES | GATHERS
                is_shift = bare_name(user) in _SHIFTS and argument(user, 0, "input") is value
                unvisited.append((user, is_direct and (keeps_values or is_shift)))
    return None


def _arguments(node: fx.Node) -> list[Any]:
    return [*node.args, *node.kwargs.values()]


def _is_of_stamps(node: fx.Node, age: Age, counters: Counters) -> bool:
    while bare_name(node) in ("max", "amax") and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return counters.table_of(node) is age.stamps


def _bounds(node: fx.Node, is_direct: bool) -> bool:
    """A limit on a great age, as for eviction, does nothing about a negative one."""
    name = bare_name(node)
    if name in _CLAMPS:
        return not is_direct or argument(node, 1, "min") is not None
    if name in _COMPARISONS:
        return not (is_direct and any(type(each) in (int, float) and each > 1 for each in _arguments(node)))
    is_of_two = sum(tensor_of(each) is not None for each in _arguments(node)) == 2
    if name in _FROM_BELOW or (name == "max" and is_of_two):
        return True
    return not is_direct and (name in _FROM_ABOVE or (name == "min" and is_of_two))


def _follows(node: fx.Node, derived: set[fx.Node]) -> bool:
    """Whether its values are a function of the age alone, and not yet of weights."""
    name = bare_name(node)
    if is_view(node) or name in COPIES | GATHERS | {"min", "amin", "max", "amax"}:
        return argument(node, 0, "input") in derived
    tensors = [(each, value) for each in node.all_input_nodes if (value := tensor_of(each)) is not None]
    is_alone = all(each in derived or not value.dim() for each, value in tensors)
    return name == "where" or (is_alone and (is_pointwise(name) or name in ("truediv", "floordiv", *_SHIFTS)))
