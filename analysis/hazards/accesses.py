"""The memory that one node reads and writes."""

import operator
from typing import NamedTuple

import torch
from torch import fx

from fxpasses.analysis.cuda_rules import reads_values
from fxpasses.analysis.dialect import (
    FinishUploads,
    KeepAlive,
    Start,
    StreamBoundary,
    Wait,
    WaitIfPinned,
    WaitOnHost,
)
from fxpasses.analysis.graph.aliases import viewed_by
from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import op_name, tensor_of, tensors_of, unwrapped, value_of
from fxpasses.analysis.graph.transfers import writes_back_a_transfer
from fxpasses.analysis.graph.user_streams import is_record
from fxpasses.analysis.torch_internals import without_guards

_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_LIKE_ANOTHER = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
# They keep their operands alive, and touch no element.
_HOLD_ONLY = {view.op for view in (Wait, WaitOnHost, FinishUploads, WaitIfPinned, KeepAlive, StreamBoundary)}


class Access(NamedTuple):
    # The node whose storage is touched, and the part of it.
    node: fx.Node
    view: torch.Tensor
    is_write: bool


def only_allocates(node: fx.Node) -> bool:
    return op_name(node).removeprefix("aten::") in _UNWRITTEN


def data_operands(node: fx.Node) -> list[fx.Node]:
    """Not one that only lends its shape, type or device: a compiled graph neither reads nor holds it."""
    name = op_name(node).removeprefix("aten::")
    if name.endswith("_like") or name.startswith("new_"):
        return node.all_input_nodes[1:]
    return node.all_input_nodes[:1] if name in _LIKE_ANOTHER else node.all_input_nodes


def accesses_of(node: fx.Node) -> list[Access]:
    name = op_name(node)
    if (
        not name
        or node.target in _HOLD_ONLY
        or is_record(node)
        or unwrapped(node) is not node
        or only_allocates(node)
        or writes_back_a_transfer(node)
    ):
        return []
    written, results = written_by(node), tensors_of(node)
    if (start := Start.match(node)) and start.into:
        written = [start.into]
    is_alias = viewed_by(node) is not None
    is_unpacking = node.target is operator.getitem and tensor_of(node.args[0]) is None
    asks_metadata = not results and value_of(node) is not None and not reads_values(name)
    if not written and (is_alias or is_unpacking or asks_metadata):
        return []
    read = [operand for operand in data_operands(node) if operand not in written]
    return [
        *(Access(operand, view, False) for operand in read for view in tensors_of(operand)),
        *(Access(target, view, True) for target in written for view in _written_views(node, target)),
        *(Access(made, view, True) for made in _results(node) if not is_alias for view in tensors_of(made)),
    ]


def _results(node: fx.Node) -> list[fx.Node]:
    is_tuple = tensor_of(node) is None
    return [user for user in node.users if user.target is operator.getitem] if is_tuple else [node]


def _written_views(node: fx.Node, target: fx.Node) -> list[torch.Tensor]:
    views = tensors_of(target)
    if node.target is operator.setitem:
        index = node.args[1]
        parts = index if isinstance(index, tuple) else (index,)
        bounds = [b for p in parts for b in ((p.start, p.stop, p.step) if isinstance(p, slice) else (p,))]
        if all(type(bound) in (int, type(None), type(...)) for bound in bounds):
            with without_guards(views):  # tracing this very statement has added those that it needs
                return [views[0].detach()[index]]  # type: ignore[index]
    return views
