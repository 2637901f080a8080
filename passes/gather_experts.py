"""The pass that has a graph read only the chosen experts of an offloaded weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from fxpasses.analysis.dialect import Fetch, Store
from fxpasses.analysis.dialect.experts import GROUPED_MATMULS, chosen_read
from fxpasses.analysis.graph.aliases import owner_of
from fxpasses.analysis.graph.nodes import Stage, op_name, value_of
from fxpasses.analysis.graph.transfers import hinted_bytes

from .infra.base import Pass
from .infra.builders import insert, replace
from .infra.remarks import Remark

# These read the experts that their offsets choose, too.
_OTHER_GROUPED = (
    *GROUPED_MATMULS,
    "aten::_scaled_grouped_mm",
    "aten::_scaled_grouped_mm_v2",
    "transformers::grouped_mm_fallback_backward",
)


@dataclass(frozen=True)
class GatherExperts(Pass):
    """Finds the reads of an offloaded weight that depend on data, and sends them through its cache.

    They are `weight[ids]`, `index_select`, `embedding`, and a grouped matmul with its offsets. Without the
    pass a grouped matmul needs every expert on the GPU, and a gather crosses the link at every step.

    >>> import torch
    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     model = fxpasses.offload(torch.nn.Embedding(64, 32).requires_grad_(False), 4096)
    ...     report = fxpasses.explain(model, torch.tensor([3, 5], device="cuda"))
    >>> [remark.message for remark in report.remarks if remark.pass_name == "gather-experts"]
    ['of these 8,192 bytes, only the chosen rows that are not on the GPU cross the link']
    """

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def may_change(self, graph: fx.Graph) -> bool:
        return bool(Fetch.all_in(graph))

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        stores = Store.all_in(graph)
        for fetch in Fetch.all_in(graph):
            writes = [store.node for store in stores if owner_of(store.weight) is owner_of(fetch.weight)]
            for reader in [user for user in fetch.node.users if hasattr(user.target, "_schema")]:
                if not any(fetch.node < write < reader for write in writes):
                    yield from self._rewrite_read(fetch, reader)
            if not fetch.node.users:
                graph.erase_node(fetch.node)

    def _rewrite_read(self, fetch: Fetch, reader: fx.Node) -> Iterator[Remark]:
        nbytes = hinted_bytes(value_of(fetch.node))
        if read := chosen_read(reader.target, reader.args, reader.kwargs, value_of):
            kind, position, operands = read
            if operands[position] is fetch.node:
                operands[position] = fetch.weight
                replace(reader, new := insert(kind(*operands, fetch.is_pinned), before=reader))
                what = "only the chosen rows that are not on the GPU cross the link"
                yield self.applied(new, f"of these {nbytes:,} bytes, {what}")
        elif op_name(reader) in _OTHER_GROUPED and value_of(fetch.node).dim() == 3:
            message = f"this form of {op_name(reader)} needs all these {nbytes:,} bytes on the GPU at once"
            yield self.declined(reader, message, "use grouped_mm(rows, stack, offs=...) or stack[ids]")
