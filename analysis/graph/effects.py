"""What an op does besides computing its result."""

import enum
import functools
import operator
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.dialect import EnterStream, LeaveStream, Sync
from fxpasses.analysis.torch_internals import HigherOrderOperator, OpOverload, device_of

from .nodes import is_a_number, op_name, tensors_of

_COLLECTIVE_NAMESPACES = {"_c10d_functional", "c10d_functional", "_dtensor"}
_TORCHS_AND_OUR_NAMESPACES = {"aten", "prims", "inductor", "fxpasses", *_COLLECTIVE_NAMESPACES}
_FUNCTIONAL_WRAPPERS = {"auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional"}
STREAM_CALLS = {Sync.op, EnterStream.op, LeaveStream.op}
_IN_PLACE_OPERATORS = {
    f"i{name}"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
} | {"setitem"}
# Functional ops that Inductor may turn into writes to their first argument.
MADE_IN_PLACE = ("scatter", "index_put", "auto_functionalized_v2", "triton_kernel_wrapper_functional")


class Effect(enum.Enum):
    NONE = enum.auto()
    # Random-number ops, collectives, assertions and pure custom ops: they keep their order among themselves.
    ORDERED = enum.auto()
    MUTATES = enum.auto()
    UNKNOWN = enum.auto()


def effect_of(node: fx.Node) -> Effect:
    """For a node of an ATen graph."""
    target = node.target
    if node.op in ("placeholder", "get_attr", "output") or target is operator.getitem:
        return Effect.NONE
    if is_functional_wrapper(node):
        return Effect.MUTATES if _devices_of(node) == {"cuda"} else Effect.UNKNOWN
    if not isinstance(target, OpOverload):
        return Effect.NONE if is_a_number(node) else Effect.UNKNOWN
    if is_custom_op(node):
        # One that touches both the host and a GPU may copy or wait, which no schema says.
        is_pure = not node.is_impure() and bool(tensors_of(node)) and len(_devices_of(node)) == 1
        return Effect.ORDERED if is_pure else Effect.UNKNOWN
    return _declared_effect(target)


@functools.cache
def _declared_effect(target: OpOverload) -> Effect:
    if target in STREAM_CALLS:
        return Effect.UNKNOWN
    if target._schema.is_mutable:
        return Effect.MUTATES
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    is_ordered = is_random or target.namespace in _COLLECTIVE_NAMESPACES or not target._schema.returns
    return Effect.ORDERED if is_ordered else Effect.NONE


def is_custom_op(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace not in _TORCHS_AND_OUR_NAMESPACES


def is_functional_wrapper(node: fx.Node) -> bool:
    """A custom op that mutates, or a user's Triton kernel. Inductor has it write in place again."""
    return isinstance(node.target, HigherOrderOperator) and op_name(node) in _FUNCTIONAL_WRAPPERS


def _devices_of(node: fx.Node) -> set[str]:
    return {device_of(tensor).type for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)}


def may_be_written_by(node: fx.Node) -> list[fx.Node]:
    """For a node whose effect is MUTATES."""
    return list(filter(tensors_of, node.all_input_nodes)) if is_functional_wrapper(node) else written_by(node)


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a node, of Dynamo's graph or of an ATen one, writes to."""
    name, written = op_name(node), [node.kwargs.get("out")]
    if isinstance(node.target, OpOverload) or "::" in name:
        target: Any = node.target
        overload = target if isinstance(target, OpOverload) else getattr(target, target.overloads()[0])
        for position, formal in _written_arguments(overload):
            is_positional = position < len(node.args) and not formal.kwarg_only
            written.append(node.args[position] if is_positional else node.kwargs.get(formal.name))
    elif _is_in_place(node, name):
        written += node.args[:1]
    if written == [None]:
        return []
    found: list[fx.Node] = []
    fx.node.map_arg(written, found.append)
    return [argument for argument in found if tensors_of(argument)]


@functools.cache
def _written_arguments(op: OpOverload) -> list[tuple[int, Any]]:
    formals = enumerate(op._schema.arguments)
    return [(index, formal) for index, formal in formals if formal.alias_info and formal.alias_info.is_write]


def _is_in_place(node: fx.Node, name: str) -> bool:
    if getattr(node.target, "__module__", None) == "_operator":
        return name in _IN_PLACE_OPERATORS
    if name.startswith("__"):
        return name.strip("_") in _IN_PLACE_OPERATORS
    return name.endswith("_") or node.kwargs.get("inplace") is True
