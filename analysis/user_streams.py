"""The user's own streams and events, as Dynamo records them."""

from torch import fx

from .nodes import op_name


def uses_streams(graph: fx.Graph) -> bool:
    return any(
        "stream" in node.meta.get("custom", ()) or op_name(node).startswith("streams::")
        for node in graph.nodes
    )
