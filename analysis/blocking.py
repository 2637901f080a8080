"""Which async copies eager would have finished by the end of the graph.

A blocking copy or an `.item()` makes the host wait for all earlier work on its stream, and the
caller may rely on that. A post-grad graph no longer has the program's order, so a blocking op
counts as later than a copy unless the copy depends on it.
"""

from typing import NamedTuple

import torch
from torch import fx

from .nodes import ancestors, op_name, tensor_of, tensors_of
from .transfers import transfer_at

_READS_DEVICE_VALUES = {"aten::_local_scalar_dense", "aten::nonzero"}


class InPlaceTransfer(NamedTuple):
    non_blocking: bool
    device: torch.device


def in_place_transfer_at(node: fx.Node) -> InPlaceTransfer | None:
    """Matches `transfer_` in the functional wrapper that AOTAutograd puts around it."""
    wrapped = node.args[0] if op_name(node).startswith("auto_functionalized") else None
    if str(wrapped) != "fxpasses.transfer_.default":
        return None
    tensors = (tensor for argument in node.all_input_nodes for tensor in tensors_of(argument))
    return InPlaceTransfer(bool(node.kwargs["non_blocking"]), next(t.device for t in tensors if t.is_cuda))


def blocks_the_host(node: fx.Node) -> bool:
    if copy := transfer_at(node) or in_place_transfer_at(node):
        return not copy.non_blocking
    source = tensor_of(node.args[0]) if op_name(node) in _READS_DEVICE_VALUES else None
    return source is not None and source.is_cuda


class BlockingOps:
    def __init__(self, graph: fx.Graph) -> None:
        bits = {node: 1 << index for index, node in enumerate(filter(blocks_the_host, graph.nodes))}
        self._all = sum(bits.values())
        self._feed_one = ancestors(bits)
        self._depended_on: dict[fx.Node, int] = {}
        for node in graph.nodes:
            mask = bits.get(node, 0)
            for argument in node.all_input_nodes:
                mask |= self._depended_on[argument]
            self._depended_on[node] = mask

    def may_cover(self, node: fx.Node) -> bool:
        """Whether eager may have finished this copy at a blocking op that does not depend on it."""
        return node not in self._feed_one and self._depended_on[node] != self._all
