"""What tracing recorded about a graph and its nodes."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import fx

from fxpasses.analysis.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    device_of,
    has_pytree_signature,
    tree_leaves,
)

Stage = Literal["pre_grad", "joint", "post_grad"]
STAGES: tuple[Stage, ...] = ("pre_grad", "joint", "post_grad")


def graph_of(graph: fx.Graph | fx.GraphModule) -> fx.Graph:
    if not isinstance(graph, (fx.Graph, fx.GraphModule)):
        raise TypeError(f"expected an fx.Graph or GraphModule, not a {type(graph).__name__}")
    return graph.graph if isinstance(graph, fx.GraphModule) else graph


def stage_of(graph: fx.Graph) -> Stage:
    if not any("val" in node.meta for node in graph.nodes) or any(
        "example_value" in node.meta for node in graph.nodes
    ):
        return "pre_grad"
    return "joint" if is_backward(graph) and has_pytree_signature(graph) else "post_grad"


def is_backward(graph: fx.Graph) -> bool:
    """True also for a joint graph."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def value_of(node: Any) -> Any:
    """A node's fake result. Anything else, such as a constant argument, stands for itself."""
    if not isinstance(node, fx.Node):
        return node
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def tensor_of(node: Any) -> torch.Tensor | None:
    value = value_of(node)
    return value if isinstance(value, torch.Tensor) else None


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (list, tuple, dict)):
        return []
    leaves = tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_a_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), (*torch.types.py_sym_types, int, float))


def is_on_gpu(node: fx.Node) -> bool:
    if isinstance(value := value_of(node), torch.Tensor):
        return device_of(value).type == "cuda"
    return any(device_of(tensor).type == "cuda" for tensor in tensors_of(node))


def gpus_of(node: fx.Node) -> list[torch.device]:
    """Those of its operands and its results."""
    devices = (device_of(tensor) for each in (*node.all_input_nodes, node) for tensor in tensors_of(each))
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


def first_call(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def op_name(node: fx.Node) -> str:
    """ "aten::add" for any overload of an operator, else the bare name of the function or method."""
    target = node.target
    if isinstance(target, OpOverload):
        return target._overloadpacket._qualified_op_name
    if node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(target, OpOverloadPacket):
        return target._qualified_op_name
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def unwrapped(node: fx.Node) -> fx.Node:
    """The call inside a `control_deps`, with which torch keeps a stream call in place; else the node."""
    if op_name(node) != "control_deps":
        return node
    body = getattr(node.graph.owning_module, node.args[1].target)  # type: ignore[union-attr,arg-type]
    return next(inner for inner in body.graph.nodes if inner.op == "call_function")


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def ancestors(nodes: Iterable[fx.Node], *, only_if_read: bool = False) -> set[fx.Node]:
    """The nodes themselves and all that they are computed from.

    With `only_if_read`, not what a functional `copy` replaces: Inductor drops the work that made that.
    """
    found = set(nodes)
    unvisited = list(found)
    while unvisited:
        user = unvisited.pop()
        is_replaced = only_if_read and user.target is torch.ops.aten.copy.default
        operands = user.all_input_nodes[-1:] if is_replaced else user.all_input_nodes
        new = [node for node in operands if node not in found]
        found.update(new)
        unvisited += new
    return found


def computed_from_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose values depend on a tensor input."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_input = node.op == "placeholder" and tensor_of(node) is not None
        if is_input or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
