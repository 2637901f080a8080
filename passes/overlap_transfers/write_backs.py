"""Turns `host_input.copy_(d)` into a start and a wait, so that it can run beside the next uploads.

Each keeps its place among the uploads' waits. If a call passes inputs that share memory, the run-time
ops see that, and make the copies in that order.
"""

import operator
from typing import NamedTuple

import torch
from torch import fx

from fxpasses.analysis.dialect import KeepAlive, Start, TransferInto, Wait, WaitOnHost
from fxpasses.analysis.graph.aliases import is_view, reinplaced_into, storage_owners
from fxpasses.analysis.graph.nodes import tensor_of, tensors_of, value_of
from fxpasses.analysis.graph.transfers import writes_back_a_transfer
from fxpasses.analysis.shapes.layout import traced_layout
from fxpasses.analysis.shapes.strides import compiled_layout
from fxpasses.passes.infra.builders import insert


class WriteBack(NamedTuple):
    """The three nodes in which AOTAutograd spells the copy."""

    copy: TransferInto
    result: fx.Node
    epilogue: fx.Node


def write_backs_in(graph: fx.Graph) -> list[WriteBack]:
    """All of the graph's in-place copies or none, since the host's waits for them rest on their order."""
    copies = list(filter(None, map(TransferInto.match, graph.nodes)))
    found = list(filter(None, map(_write_back_at, copies)))
    if not found or len(found) < len(copies) or WaitOnHost.all_in(graph):
        return []
    return found if _only_copies_touch_the_like(graph, found) else []


def split(write_back: WriteBack, is_awaited: bool) -> None:
    copy, host = write_back.copy, torch.device("cpu")
    start = insert(Start(copy.source, host, copy.non_blocking, False, into=copy.target), before=copy.node)
    insert(Wait(start, copy.source, on_host=is_awaited), before=copy.node)
    for node in (write_back.epilogue, *copy.node.users, copy.node):
        node.graph.erase_node(node)


def protect_sources(graph: fx.Graph) -> None:
    """Inductor takes a wait with no reader for an unused view, and would write to its source before it."""
    owners = storage_owners(graph)
    overwritten = {owners[base] for base in map(reinplaced_into, graph.nodes) if base}
    for wait in Wait.all_in(graph):
        if not wait.node.users and owners[wait.source] in overwritten:
            insert(KeepAlive(wait.source), before=wait.node.next, like=wait.node)


def _write_back_at(copy: TransferInto) -> WriteBack | None:
    items = [user for user in copy.node.users if user.target is operator.getitem and user.users]
    is_whole = not any(
        name.startswith("_target_") and name != "_target_base_index" for name in copy.node.kwargs
    )
    if copy.target.op != "placeholder" or not is_whole or len(items) != 1 or len(items[0].users) != 1:
        return None
    (epilogue,) = items[0].users
    if not writes_back_a_transfer(epilogue) or epilogue.users or not _is_one_download(copy):
        return None
    return WriteBack(copy, items[0], epilogue)


def _is_one_download(copy: TransferInto) -> bool:
    target, source = value_of(copy.target), value_of(copy.source)
    ours, theirs = traced_layout(target), traced_layout(source)
    if not (target.is_cpu and target.dtype == source.dtype and ours and theirs and ours.dense):
        return False
    return (ours.sizes, ours.strides) == (theirs.sizes, theirs.strides)


def _only_copies_touch_the_like(graph: fx.Graph, write_backs: list[WriteBack]) -> bool:
    """Any host input of a target's dtype may share its memory, and only our copies check for that."""
    dtypes = {value_of(each.copy.target).dtype for each in write_backs}
    ours = {node for each in write_backs for node in (each.copy.node, each.epilogue)}
    owners = storage_owners(graph)
    for node in graph.nodes:
        tensor = tensor_of(node)
        if (
            tensor is None
            or not tensor.is_cpu
            or tensor.dtype not in dtypes
            or owners[node].op != "placeholder"
        ):
            continue
        for user in node.users:
            is_upload = (
                user.target in (Start.op, Wait.op) and (layout := compiled_layout(node)) and layout.dense
            )
            asks_a_size = (
                isinstance(value_of(user), torch.SymInt) and not tensors_of(user) and len(user.args) > 1
            )
            if not (user in ours or is_upload or is_view(user) or asks_a_size):
                return False
    return True
