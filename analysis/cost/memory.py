"""The modelled memory of a graph, besides its inputs."""

from collections import Counter
from collections.abc import Callable

from torch import fx

from fxpasses.analysis.dialect import Join, Pack, Start
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.nodes import is_on_gpu, op_name, tensor_of
from fxpasses.analysis.graph.transfers import hinted_bytes, transfer_at

from .fusion import can_fuse, fused_kernels


def device_bytes(graph: fx.Graph) -> dict[fx.Node, int]:
    """What the graph holds on the GPU while each node runs."""
    stored = fused_kernels(graph)
    return _held(graph, lambda node: is_on_gpu(node) and (node in stored or not can_fuse(node)))


def peak_bytes(graph: fx.Graph) -> int:
    return max(device_bytes(graph).values(), default=0)


def peak_pinned_bytes(graph: fx.Graph) -> int:
    return max(_held(graph, _pins).values(), default=0)


def _pins(node: fx.Node) -> bool:
    if transfer := transfer_at(node):
        start = Start.match(node)
        is_async_download = transfer.direction == "download" and transfer.non_blocking
        return transfer.pin or (is_async_download and not (start and start.pageable))
    is_staging = node.target in (Pack.op, Join.op) and not is_on_gpu(node)
    return is_staging or op_name(node).endswith("pin_memory") or bool(node.kwargs.get("pin_memory"))


def _held(graph: fx.Graph, allocates: Callable[[fx.Node], bool]) -> dict[fx.Node, int]:
    owners = storage_owners(graph)
    last_uses = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    freed: Counter[fx.Node] = Counter()
    held, total = {}, 0
    for node in graph.nodes:
        tensor = tensor_of(node)
        if tensor is not None and node.op == "call_function" and owners[node] is node and allocates(node):
            total += hinted_bytes(tensor)
            freed[last_uses.get(node, node)] += hinted_bytes(tensor)
        held[node] = total
        total -= freed[node]
    return held
