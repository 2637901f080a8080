"""The pass that places offloaded weights' uploads and releases, and the downloads of their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.cost.fusion import can_fuse
from fxpasses.analysis.dialect import Fetch, HostGradient, ReleaseWeights
from fxpasses.analysis.dialect.weights import UNKNOWN
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of, written_by
from fxpasses.analysis.graph.nodes import Stage, is_a_number, op_name, stage_of, tensors_of, value_of
from fxpasses.analysis.graph.transfers import hinted_bytes
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.analysis.torch_internals import size_hint

from .infra.base import Pass
from .infra.builders import insert, reorder
from .infra.ordering import HELD_IN_PLACE, Sequencer, segments
from .infra.remarks import Remark


@dataclass(frozen=True)
class ScheduleWeights(Pass):
    """Asks for each weight of an offloaded model just before its reader, and releases it right after.

    The graph then holds one upload at a time, and the rest of the window is free for the next ones, which the
    copy stream makes while the kernels run. In training, each gradient leaves for the host once it exists.

    >>> import torch
    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(3)))
    ...     _ = fxpasses.offload(model.requires_grad_(False), 8192)
    ...     report = fxpasses.explain(model, torch.ones(2, 32, device="cuda"))
    >>> sum(remark.pass_name == "schedule-weights" for remark in report.remarks)
    3
    """

    stages: ClassVar[tuple[Stage, ...]] = ("pre_grad", "post_grad")

    def may_change(self, graph: fx.Graph) -> bool:
        if stage_of(graph) == "pre_grad":
            return bool(_trained_offloaded_weights(graph))
        return bool(Fetch.all_in(graph)) and not ReleaseWeights.all_in(graph)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if uses_streams(graph):
            message = "the graph switches streams, so its weights are fetched where Inductor puts them"
            yield self.declined(graph.output_node(), message, "switch streams outside the compiled function")
        elif stage == "pre_grad":
            for weight in _trained_offloaded_weights(graph):
                yield self.applied(_mark_gradient(weight), "this weight's gradient leaves during backward")
        else:
            yield from self._schedule(graph)

    def _schedule(self, graph: fx.Graph) -> Iterator[Remark]:
        fetches = [node for node in graph.nodes if node.target is Fetch.op]
        for node in fetches:
            Fetch.of(node).update(after=None)
        _fetch_late(graph)
        owners, last_readers = storage_owners(graph), dict[fx.Node, fx.Node]()
        for node in graph.nodes:
            last_readers.update({owners[operand]: node for operand in node.all_input_nodes})
        for node in filter(last_readers.__contains__, fetches):
            reader, nbytes = last_readers[node], hinted_bytes(value_of(node))
            if reader.op != "output" and reader.next.target is not ReleaseWeights.op:
                insert(ReleaseWeights(value_of(node).device), before=reader.next, like=reader)
            if Fetch.of(node).access == UNKNOWN:
                message = (
                    f"{op_name(reader)} reads these {nbytes:,} bytes in place, since it may write to them"
                )
                yield self.declined(node, message, "give it weight.clone() if it reads them as a matmul does")
            else:
                yield self.applied(node, f"these {nbytes:,} bytes are fetched just before their reader")


def _trained_offloaded_weights(graph: fx.Graph) -> list[fx.Node]:
    """Of Dynamo's graph, and not yet marked."""
    if not torch.is_grad_enabled():
        return []
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if getattr(value := node.meta.get("example_value"), "is_offloaded", False)
        and value.requires_grad
        and value.is_leaf
        and node.users
        and not any(HostGradient.match(user) or node in written_by(user) for user in node.users)
    ]


def _mark_gradient(weight: fx.Node) -> fx.Node:
    users = list(weight.users)
    marked = insert(HostGradient(weight), before=min(users), like=min(users), value=value_of(weight))
    for user in users:
        user.replace_input_with(weight, marked)
    return marked


def _fetch_late(graph: fx.Graph) -> None:
    """Inductor's reordering puts an op's first operand before all the work that its second one needs."""
    order = []
    for segment, barrier in segments(graph.nodes):
        sequencer, weights = Sequencer(segment), set[fx.Node]()
        for node in segment:
            operands = [operand for operand in node.all_input_nodes if not is_a_number(operand)]
            is_of_weights = operands and weights.issuperset(operands) and effect_of(node) is Effect.NONE
            if node.target is Fetch.op or is_of_weights:
                weights.add(node)
                continue
            sequencer.place(node)
            # Or one fused kernel could need the weights of many layers at once.
            if can_fuse(node) and any(each in weights and _is_a_matrix(each) for each in operands):
                node.meta[HELD_IN_PLACE] = True
        for node in segment:
            sequencer.place(node)
        order += [*sequencer.order, barrier]
    reorder(graph, order)


def _is_a_matrix(node: fx.Node) -> bool:
    return any(sum(size_hint(size) > 1 for size in tensor.shape) > 1 for tensor in tensors_of(node))
