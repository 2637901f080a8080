"""Small graph edits that keep the metadata right."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.dialect import Op
from fxpasses.analysis.graph.nodes import stage_of, value_of
from fxpasses.analysis.shapes.strides import LAYOUT_KEY

from .torch_internals import fake_result

# Where a node came from, and which stream and checkpoint region it is in.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "original_aten",
    "from_node",
    "seq_nr",
    "custom",
    "recompute",
    "ac_graph_id",
    "partitioner_tag",
)

# For each graph in `replacing_many`: its results, and what has taken their place so far.
_replaced_results: dict[fx.Graph, dict[fx.Node, fx.Node | None]] = {}


def insert_call(
    target: Any, *args: Any, before: fx.Node, like: fx.Node | None = None, **kwargs: Any
) -> fx.Node:
    """Adds a call to a graph, with its fake value, and returns its node.

    Args:
        target: The op or function to call.
        args: Its arguments, which may be nodes.
        before: The node in front of which it goes.
        like: The node whose source line and stream it takes. By default, `before`.
        kwargs: Its keyword arguments.

    >>> from fxpasses.testing import capture
    >>> graph = capture(torch.sin, torch.ones(2, 3), stage="post_grad").graph
    >>> x, sine, _ = graph.nodes
    >>> insert_call(torch.ops.aten.sum.dim_IntList, x, [0], before=sine).meta["val"].shape
    torch.Size([3])
    """
    node = _insert_bare(target, args, kwargs, before, like)
    if not hasattr(target, "_schema") or target._schema.returns:
        operands, graph = node.all_input_nodes, before.graph
        is_dynamos = (
            any("example_value" in n.meta for n in operands) if operands else stage_of(graph) == "pre_grad"
        )
        fake_args, fake_kwargs = (fx.node.map_arg(each, value_of) for each in (args, kwargs))
        try:
            result = fake_result(target, fake_args, fake_kwargs, graph)
        except Exception:
            graph.erase_node(node)
            raise
        node.meta["example_value" if is_dynamos else "val"] = result
    return node


def insert(call: Op, *, before: fx.Node, like: fx.Node | None = None, value: Any = None) -> fx.Node:
    """`insert_call` for one of the dialect's ops. After autograd, a `value` spares tracing the call."""
    args, kwargs = call.arguments()
    if value is None:
        return insert_call(call.op, *args, before=before, like=like, **kwargs)
    node = _insert_bare(call.op, args, kwargs, before, like)
    node.meta["val"] = value
    return node


def _insert_bare(target: Any, args: Any, kwargs: Any, before: fx.Node, like: fx.Node | None) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    origin = (like or before).meta
    node.meta.update({key: origin[key] for key in _INHERITED if key in origin})
    return node


def insert_item(results: fx.Node, index: int, *, before: fx.Node, like: fx.Node) -> fx.Node:
    node = _insert_bare(operator.getitem, (results, index), {}, before, like)
    node.meta["val"] = value_of(results)[index]
    return node


def insert_product(a: int | fx.Node, b: int | fx.Node, *, before: fx.Node) -> int | fx.Node:
    """Of two sizes."""
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator.mul, (a, b))
    node.meta["val"] = value_of(a) * value_of(b)
    return node


def set_value(node: fx.Node, value: Any) -> None:
    """For an ATen node whose operands have changed."""
    node.meta["val"] = value
    for stale in ("eager_input_vals", "tensor_meta", LAYOUT_KEY):
        node.meta.pop(stale, None)


class SizeNodes:
    """Gives a tensor's size as an argument for an op: an int, an input of the graph, or a new node."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self._inputs = {value.node.expr: n for n in inputs if isinstance(value := value_of(n), torch.SymInt)}

    def of(self, tensor: fx.Node, dim: int, *, before: fx.Node) -> int | fx.Node:
        size = value_of(tensor).shape[dim]
        if isinstance(size, int):
            return size
        known = self._inputs.get(size.node.expr)
        return known or insert_call(torch.ops.aten.sym_size.int, tensor, dim, before=before)


def replace(old: fx.Node, new: fx.Node) -> None:
    results = _replaced_results.get(old.graph)
    if results is None:
        old.replace_all_uses_with(new)
    else:
        old.replace_all_uses_with(new, lambda user: user.op != "output")
        if old.users or old in results:
            old.args, old.kwargs, results[old] = (), {}, new
            results.setdefault(new, None)
            return
    old.graph.erase_node(old)


@contextmanager
def replacing_many(graph: fx.Graph) -> Iterator[None]:
    """Changing one of a graph's results takes time for each of them, so `replace` leaves that to the end.

    Until then a replaced result stays in the graph with no arguments, and its successor is not returned.
    """
    results = _replaced_results[graph] = {}

    def final(node: fx.Node) -> fx.Node:
        return final(successor) if (successor := results.get(node)) else node

    try:
        yield
    finally:
        del _replaced_results[graph]
    output = graph.output_node()
    output.args = fx.node.map_arg(output.args, final)
    for old in filter(results.get, results):
        graph.erase_node(old)


def take_over(old: fx.Node, new: fx.Node) -> None:
    """For a node that makes the very tensor that `old` made. Dynamo's views know it by its fake storage."""
    if "example_value" in old.meta:
        new.meta["example_value"] = old.meta["example_value"]
    replace(old, new)


def reorder(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    """The inputs stay first and in their order, which is the order of the caller's arguments."""
    output = graph.output_node()
    for node in nodes:
        if node.op not in ("placeholder", "output"):
            output.prepend(node)
