"""The pass that takes an attention cache in host memory through attention, a group of heads at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.chunks.axes import ATTENTIONS
from fxpasses.analysis.chunks.program import obstacle_in
from fxpasses.analysis.graph.aliases import is_view
from fxpasses.analysis.graph.nodes import Stage, argument, is_backward, is_on_gpu, op_name, value_of

from .inductor.other_ways import add_ways, ways_of
from .infra.base import Pass
from .infra.remarks import Remark

# What a model does to its cache on the way to attention, besides taking views.
_ON_THE_WAY = ("aten::cat", "aten::index_put", "aten::clone", "prims::convert_element_type")


@dataclass(frozen=True)
class StreamAttention(Pass):
    """Gives a graph that attends to a cache among its inputs a second way to run, for a cache in host memory.

    That way writes only the new tokens down, and uploads one group of heads at a time. Any other call runs
    stock's code.

    >>> import fxpasses
    >>> from fxpasses.testing import capture
    >>> def attend(query, past, new):
    ...     keys = torch.cat([past, new], 2)
    ...     return (query @ keys.mT).softmax(-1), keys
    >>> with fxpasses.virtual_gpu():
    ...     inputs = [torch.ones(1, 2, length, 8, device="cuda") for length in (3, 9, 3)]
    ...     module = capture(attend, *inputs, stage="post_grad")
    >>> print(StreamAttention()(module)[0].message)
    if this cache is in host memory, it travels a group of heads at a time
    """

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def may_change(self, graph: fx.Graph) -> bool:
        is_done = (ways := ways_of(graph)) and ways.cache_inputs
        return not (is_done or is_backward(graph)) and bool(_caches_in(graph))

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if not self.may_change(graph):
            return
        if not ways_of(graph) and (obstacle := obstacle_in(graph)):
            yield self.declined(
                obstacle[0], f"{obstacle[1]}, so a cache in host memory would be read in place"
            )
            return
        caches = _caches_in(graph)
        message = "if this cache is in host memory, it travels a group of heads at a time"
        remarks = [self.applied(reader, message) for reader in dict.fromkeys(caches.values())]
        positions = tuple(at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in caches)
        add_ways(graph).cache_inputs = positions
        yield from remarks


def _caches_in(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Returns the inputs that the graph adds tokens to and then attends to, each with its reader."""
    found = {}
    for reader in graph.nodes:
        is_fused = getattr(reader.target, "overloadpacket", None) in ATTENTIONS
        names = ("key", "value") if is_fused else ("mat2",) * (reader.target is torch.ops.aten.bmm.default)
        for node in (argument(reader, at, name) for at, name in enumerate(names, 1)):
            is_updated = False
            while (
                isinstance(node, fx.Node)
                and node.all_input_nodes
                and (is_view(node) or op_name(node) in _ON_THE_WAY or _is_scaled(node))
            ):
                is_updated |= op_name(node) in _ON_THE_WAY[:2]
                node = node.all_input_nodes[0]
            if is_updated and node.op == "placeholder" and is_on_gpu(node) and value_of(node).dim() == 4:  # type: ignore[union-attr]
                found[node] = reader
    return found  # type: ignore[return-value]


def _is_scaled(node: fx.Node) -> bool:
    return op_name(node) == "aten::mul" and len(node.all_input_nodes) == 1
