"""Which nodes share memory."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import fx

from fxpasses.analysis.torch_internals import OpOverload, device_of, storage_key

from .effects import MADE_IN_PLACE, Effect, effect_of, written_by
from .nodes import argument, op_name, tensor_of, tensors_of, unwrapped
from .transfers import writes_back_a_transfer

_UNDECLARED_VIEWS = {"aten::_unsafe_view", "inductor::_reinterpret_tensor"}


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The argument whose memory the node's result shares, as a view or by returning it."""
    if node.op == "output":  # its fake value is that of the graph's results
        return None
    first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
    if node.target is operator.getitem and first is not None and tensor_of(first) is None:
        if unwrapped(first) is not first:
            position = argument(node, 1, "index")
            return argument(first, 1 + position, "") if position else None
        return viewed_by(first)
    if isinstance(node.target, OpOverload) and "example_value" not in node.meta:
        # Rewrites leave the fake storages of an ATen graph stale, so the schema decides.
        return next(iter(written_by(node)), first) if _returns_an_alias(node.target) else None
    storages = {storage_key(tensor) for tensor in tensors_of(node)} - {None}
    for operand in node.all_input_nodes if storages else ():
        if (tensor := tensor_of(operand)) is not None and storage_key(tensor) in storages:
            return operand
    return None


@functools.cache
def _returns_an_alias(op: OpOverload) -> bool:
    returns = op._schema.returns
    return op._schema.name in _UNDECLARED_VIEWS or bool(returns and returns[0].alias_info)


def is_view(node: fx.Node) -> bool:
    """Whether the node touches no element."""
    return viewed_by(node) is not None and not written_by(node)


def view_chain(node: fx.Node) -> list[fx.Node]:
    """The node, what it views, and so on to the node that has the memory."""
    chain = [node]
    while (viewed := viewed_by(chain[-1])) is not None:
        chain.append(viewed)
    return chain


def owner_of(node: fx.Node) -> fx.Node:
    """For one node of a graph that is changing. Unlike `storage_owners`, it keeps aliased inputs apart."""
    return view_chain(node)[-1]


def reinplaced_into(node: fx.Node) -> fx.Node | None:
    """The value whose memory Inductor may take for this one, by making a functional op write in place."""
    is_item = node.target is operator.getitem
    maker = node.all_input_nodes[0] if is_item else node
    if tensor_of(node) is None or not op_name(maker).endswith(MADE_IN_PLACE):
        return None
    if bases := maker.kwargs.get("_all_bases"):
        assert isinstance(bases, (list, tuple))
        # Those come last among the results.
        position = argument(node, 1, "index") - len(maker.meta["val"])
        return bases[position] if -position <= len(bases) else None
    if is_item and isinstance(key := argument(node, 1, "index"), str):
        return maker.kwargs["kwargs"][key]  # type: ignore[index,call-overload,return-value]
    return maker.all_input_nodes[0]


def storage_owners(graph: fx.Graph, *, once_reinplaced: bool = False) -> dict[fx.Node, fx.Node]:
    """For each node, the one that allocated its memory or brought it into the graph."""
    owners: dict[fx.Node, fx.Node] = {}
    inputs: dict[int | None, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "placeholder" and (tensor := tensor_of(node)) is not None:
            key = storage_key(tensor)
            owners[node] = node if key is None else inputs.setdefault(key, node)
        else:
            viewed = viewed_by(node) or (reinplaced_into(node) if once_reinplaced else None)
            owners[node] = node if viewed is None else owners[viewed]
    return owners


def inputs_that_may_alias_a_written_one(
    graph: fx.Graph, is_static: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """Of an ATen graph. Nothing guards that inputs stay apart, so a later call may pass views of one tensor.

    Two static inputs, such as parameters and buffers, stay where they are. AOTAutograd itself refuses
    written aliases of different dtypes.
    """
    inputs = {node: t for node in graph.find_nodes(op="placeholder") if (t := tensor_of(node)) is not None}
    write_backs = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = (node.all_input_nodes[0] for node in write_backs if not writes_back_a_transfer(node))
    written = defaultdict(list)
    for target in filter(inputs.__contains__, targets):
        written[device_of(inputs[target]), inputs[target].dtype].append(target)
    return {
        node
        for node, tensor in inputs.items()
        for others in [written.get((device_of(tensor), tensor.dtype), [])]
        if any(other is not node and not (is_static(node) and is_static(other)) for other in others)
    }


def possibly_written(graph: fx.Graph, owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    """The owners of the storages that an ATen graph writes to, or that Inductor may have it write to."""
    written: set[fx.Node] = set()
    for node in graph.nodes:
        if effect_of(node) in (Effect.MUTATES, Effect.UNKNOWN):
            written.update(owners[operand] for operand in node.all_input_nodes)
        elif op_name(node).endswith(MADE_IN_PLACE):
            written.add(owners[node.all_input_nodes[0]])
    return written
