"""Small graph edits that keep the metadata right."""

from collections.abc import Iterable
from typing import Any

from torch import fx

from fxpasses.analysis.nodes import value_of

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


def insert_call(
    target: Any, *args: Any, before: fx.Node, like: fx.Node | None = None, **kwargs: Any
) -> fx.Node:
    """Adds a call that stands for the same line of the user's code as `like`, or else as `before`."""
    like = like or before
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    if target._schema.returns:
        key = "example_value" if any("example_value" in n.meta for n in node.all_input_nodes) else "val"
        node.meta[key] = fake_result(target, *fx.node.map_arg((args, kwargs), value_of))
    return node


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def reorder(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    output = graph.output_node()
    for node in nodes:
        if node is not output:
            output.prepend(node)
