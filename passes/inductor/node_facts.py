"""What the lowerings ask about the node that they lower. A graph no longer changes by then."""

from weakref import WeakKeyDictionary

from torch import fx

from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import op_name, value_of
from fxpasses.analysis.shapes.layout import traced_layout

# For each graph, the nodes whose memory it writes to, and those whose memory it returns.
_overwritten: WeakKeyDictionary[fx.Graph, set[str]] = WeakKeyDictionary()
_returned: WeakKeyDictionary[fx.Graph, set[str]] = WeakKeyDictionary()
_USERS_KERNEL = "triton_kernel_wrapper_mutation"


def is_dense(node: fx.Node) -> bool:
    return bool((layout := traced_layout(value_of(node))) and layout.dense)


def is_returned(node: fx.Node) -> bool:
    if node.graph not in _returned:
        owners = storage_owners(node.graph)
        results = {owners[result] for result in node.graph.output_node().all_input_nodes}
        _returned[node.graph] = {each.name for each, owner in owners.items() if owner in results}
    return node.name in _returned[node.graph]


def is_overwritten(node: fx.Node) -> bool:
    if node.graph not in _overwritten:
        _overwritten[node.graph] = _names_of_overwritten(node.graph)
    return node.name in _overwritten[node.graph]


def _names_of_overwritten(graph: fx.Graph) -> set[str]:
    """Narrower than `possibly_written`: a weight that a custom op only reads must still be freed."""
    owners = storage_owners(graph)
    written = {
        owners[target]
        for node in graph.nodes
        for target in (node.all_input_nodes if op_name(node) == _USERS_KERNEL else written_by(node))
    }
    return {node.name for node in graph.nodes if owners[node] in written}
