"""The pass that has backward upload a host weight again, where autograd would keep it on the GPU."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx

from fxpasses.analysis.cost.fusion import can_fuse
from fxpasses.analysis.dialect import Fetch, UnsplitTransfer
from fxpasses.analysis.graph.aliases import is_view, storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of, written_by
from fxpasses.analysis.graph.nodes import (
    Stage,
    argument,
    is_a_number,
    is_backward,
    is_on_gpu,
    op_name,
    stage_of,
    value_of,
)
from fxpasses.analysis.graph.transfers import hinted_bytes, transfer_at
from fxpasses.analysis.graph.user_streams import uses_streams

from .infra.base import Pass
from .infra.builders import insert, insert_call
from .infra.remarks import Remark
from .infra.torch_internals import is_checkpointed, is_in_backward, keep_in_backward

_WEIGHT_ARGUMENTS = {
    "aten::mm": (1, "mat2"),
    "aten::bmm": (1, "mat2"),
    "aten::addmm": (2, "mat2"),
    "aten::convolution": (1, "weight"),
}


@dataclass(frozen=True)
class RepeatUploads(Pass):
    """Gives backward its own upload of each weight that a matmul or a convolution got from the host.

    Forward then saves the host's tensor, so autograd raises if that is changed before backward.

    >>> import torch
    >>> import fxpasses
    >>> def layer(x, weight): return x @ weight.to("cuda", non_blocking=True)
    >>> with fxpasses.virtual_gpu() as gpu:
    ...     x, weight = torch.ones(4, 4, device="cuda", requires_grad=True), torch.ones(4, 4).pin_memory()
    ...     fxpasses.emit(layer, x, weight)(x, weight).sum().backward()
    >>> [copy.direction for copy in gpu.copies]
    ['upload', 'upload']
    """

    stages: ClassVar[tuple[Stage, ...]] = ("pre_grad", "joint")

    def may_change(self, graph: fx.Graph) -> bool:
        return (is_backward(graph) or stage_of(graph) == "pre_grad") and bool(
            UnsplitTransfer.all_in(graph) or Fetch.all_in(graph)
        )

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if uses_streams(graph):
            return
        if stage == "pre_grad":
            _note_batches(graph)
            return
        origins = _made_of_uploads(graph)
        weights = _weights(graph, origins)
        again: dict[fx.Node, fx.Node] = {}
        for reader in filter(is_in_backward, list(graph.nodes)):
            for operand in reader.all_input_nodes:
                if operand in origins and origins[operand] <= weights:
                    reader.replace_input_with(operand, _repeated(operand, reader, origins, again))
        for upload in filter(weights.__contains__, again):
            yield self.applied(
                upload, f"backward uploads these {hinted_bytes(value_of(upload)):,} bytes again"
            )


def _note_batches(graph: fx.Graph) -> None:
    """In `parameter @ batch`, the batch has a weight's place. Only Dynamo's graph tells them apart."""
    owners, origins = storage_owners(graph), dict[fx.Node, set[fx.Node]]()

    def is_parameter(node: fx.Node) -> bool:
        return isinstance(value_of(owners[node]), torch.nn.Parameter)

    for node in graph.nodes:
        operands = [operand for operand in node.all_input_nodes if not is_a_number(operand)]
        uploads = set().union(*(origins.get(operand, ()) for operand in operands))
        if node.target is UnsplitTransfer.op and is_on_gpu(node) and not is_parameter(operands[0]):
            origins[node] = {node}
        elif uploads and all(map(origins.__contains__, operands)):
            origins[node] = uploads
        elif uploads and node.op != "output" and is_parameter(operands[0]):
            for upload in uploads:
                UnsplitTransfer.of(upload).update(is_batch=True)


def _made_of_uploads(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """Forward's uploads of unchanged inputs, and their views, casts and the like. For each, its uploads."""
    owners = storage_owners(graph)
    written = {owners[target] for node in graph.nodes for target in written_by(node)}
    origins: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        # The partitioner itself repeats what is in a checkpoint.
        if is_in_backward(node) or is_checkpointed(node):
            continue
        operands = [operand for operand in node.all_input_nodes if not is_a_number(operand)]
        is_upload = node.target is UnsplitTransfer.op and transfer_at(node) and is_on_gpu(node)
        if is_upload or node.target is Fetch.op:
            if owners[operands[0]].op == "placeholder" and not _is_written(owners[operands[0]], written):
                origins[node] = {node}
        elif operands and all(map(origins.__contains__, operands)) and _is_cheap(node):
            origins[node] = set().union(*map(origins.__getitem__, operands))
    return origins


def _is_written(host_input: fx.Node, written: set[fx.Node]) -> bool:
    return host_input in written or any(effect_of(user) is Effect.UNKNOWN for user in host_input.users)


def _is_cheap(node: fx.Node) -> bool:
    is_single = not isinstance(value_of(node), (list, tuple))
    return is_single and (is_view(node) or can_fuse(node)) and effect_of(node) is Effect.NONE


def _weights(graph: fx.Graph, origins: dict[fx.Node, set[fx.Node]]) -> set[fx.Node]:
    """Not the batch, whose buffer a caller may well fill again before backward."""
    found = {upload for uploads in origins.values() for upload in uploads if upload.target is Fetch.op}
    for call in graph.nodes:
        place = _WEIGHT_ARGUMENTS.get(op_name(call))
        if place is None or is_in_backward(call):
            continue
        uploads = origins.get(argument(call, *place), ())
        found.update(upload for upload in uploads if not _is_batch(upload))
    return found


def _is_batch(upload: fx.Node) -> bool:
    return (copy := UnsplitTransfer.match(upload)) is not None and copy.is_batch


def _repeated(
    node: fx.Node, before: fx.Node, origins: dict[fx.Node, set[fx.Node]], again: dict[fx.Node, fx.Node]
) -> fx.Node:
    if node not in origins:
        return node
    if node not in again:
        if fetch := Fetch.match(node):
            again[node] = insert(dataclasses.replace(fetch, for_backward=True, after=None), before=before)
        elif upload := UnsplitTransfer.match(node):
            # Awaited, since an optimizer on the host may write to the weight as soon as backward returns.
            repeat = dataclasses.replace(upload, non_blocking=True, awaited=True, is_repeat=True)
            again[node] = insert(repeat, before=before)
        else:
            args: Any
            kwargs: Any
            args, kwargs = fx.node.map_arg(
                (node.args, node.kwargs), lambda n: _repeated(n, before, origins, again)
            )
            again[node] = insert_call(node.target, *args, before=before, **kwargs)
        keep_in_backward(again[node])
    return again[node]
