"""Which async copies eager would have finished by the end of the graph.

A blocking copy or an `.item()` makes the host wait for all earlier work on its stream, and the
program or its caller may rely on that.
"""

import torch
from torch import fx

from .effects import written_by
from .layout import traced_layout
from .nodes import ancestors, op_name, tensor_of
from .spellings import Spelling, spelling_at
from .torch_internals import tree_leaves
from .transfers import in_place_transfer_at, transfer_at

READS_DEVICE_VALUES = {"item", "nonzero", "aten::_local_scalar_dense", "aten::nonzero"}


def blocks_the_host(node: fx.Node) -> bool:
    if spelling := spelling_at(node):
        crosses = spelling.source_value.is_cpu != spelling.result_value.is_cpu
        return crosses and not spelling.non_blocking and not _is_made_on_the_device(spelling)
    if copy := transfer_at(node) or in_place_transfer_at(node):
        return not copy.non_blocking
    source = tensor_of(node.args[0]) if op_name(node) in READS_DEVICE_VALUES and node.args else None
    return source is not None and source.is_cuda


def blocks_in_eager(node: fx.Node) -> bool:
    """Also `d[0] = h`, `d[h]`, `d[mask]` and their like, which make a blocking copy of their own."""
    if not _is_indexing(node):
        return blocks_the_host(node)
    target, *assigned = (t for t in map(tensor_of, (node.args[0], *node.args[2:])) if t is not None)
    # A 0-d host tensor passes as a scalar, and a host mask goes up without a wait.
    if any(value.is_cuda != target.is_cuda and (value.dim() or value.is_cuda) for value in assigned):
        return True
    indices = _index_tensors(node) if target.is_cuda else []
    if op_name(node) == "getitem" and any(index.is_cuda and index.dtype == torch.bool for index in indices):
        return True
    return any(index.is_cpu and index.dim() and index.dtype != torch.bool for index in indices)


def ends_with_a_kernel(node: fx.Node, source: torch.Tensor | None, target: torch.Tensor) -> bool:
    """Whether a blocking op queues the kernel that writes `target`, on a GPU, only after its wait."""
    if source is None or (_is_indexing(node) and _index_tensors(node)):
        return True
    uploaded, filled = traced_layout(source), traced_layout(target)
    if uploaded is None or filled is None or filled.contiguous is not False:
        return False
    return not (source.dtype == target.dtype and uploaded.strides == filled.strides and filled.dense)


def _is_indexing(node: fx.Node) -> bool:
    return op_name(node) in ("setitem", "getitem") and tensor_of(node.args[0]) is not None


def _index_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [index for index in map(tensor_of, tree_leaves(node.args[1])) if index is not None]


def _is_made_on_the_device(spelling: Spelling) -> bool:
    """Inductor turns the upload of a constant or of a factory's result into no copy at all."""
    if "example_value" in spelling.node.meta or spelling.result_value.is_cpu:
        return False
    return not any(n.op == "placeholder" and tensor_of(n) is not None for n in ancestors([spelling.source]))


class BlockingOps:
    def __init__(self, graph: fx.Graph, *, is_in_program_order: bool) -> None:
        bits = {node: 1 << index for index, node in enumerate(filter(blocks_in_eager, graph.nodes))}
        self._all = sum(bits.values())
        # A blocking op whose result nobody uses is deleted, and then waits for nothing.
        live = (
            ancestors(node for node in graph.nodes if node.op == "output" or written_by(node)) if bits else ()
        )
        self._feed_one = ancestors(node for node in bits if node in live and blocks_the_host(node))
        self._known_earlier: dict[fx.Node, int] = {}
        mask = 0
        for node in graph.nodes:
            mask = bits.get(node, 0) | (mask if is_in_program_order else 0)
            for argument in node.all_input_nodes:
                mask |= self._known_earlier[argument]
            self._known_earlier[node] = mask

    def may_follow(self, node: fx.Node) -> bool:
        """Once the program's order is lost, this holds for each blocking op that the node does not need."""
        return self._known_earlier[node] != self._all

    def one_needs(self, node: fx.Node) -> bool:
        """Then no order of the graph can put that blocking op first."""
        return node in self._feed_one
