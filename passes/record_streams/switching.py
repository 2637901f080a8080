"""Has the graph switch streams itself, in a way that Inductor cannot undo."""

import operator
from collections import defaultdict

import torch
from torch import fx

from fxpasses.analysis.dialect import (
    EnterStream,
    KeepAlive,
    LeaveStream,
    RecordStream,
    Start,
    Sync,
    Wait,
    WaitOnHost,
)
from fxpasses.analysis.dialect.handles import current
from fxpasses.analysis.graph.aliases import is_view, storage_owners
from fxpasses.analysis.graph.effects import STREAM_CALLS
from fxpasses.analysis.graph.nodes import argument, op_name, tensor_of
from fxpasses.analysis.graph.user_streams import POSITION_NOTE, Streams, has_streams
from fxpasses.passes.infra.builders import insert, insert_call

from .program_order import move_to, touched


def switch_streams(graph: fx.Graph) -> fx.Node | None:
    """Replaces the annotations by ops, and gives the first node on a side stream."""
    _keep_casts_apart(graph)
    streams, entered, first = Streams(graph), None, None
    for node in list(graph.nodes):
        device = _device_of_its_stream(node)
        handle = streams.handle_at(node, device) if device else None
        handle = None if device and handle == current(device) else handle
        needs_the_callers = node.op == "output" or node.target in (Sync.op, RecordStream.op)
        if (device or needs_the_callers) and handle != entered:
            if entered:
                insert(LeaveStream(), before=node)
            if entered := handle:
                insert(EnterStream(handle), before=node)
                first = first or node
    _take_views_beside_their_readers(graph)
    for node in graph.nodes:
        move_to(node, None)
        node.meta["custom"].pop(POSITION_NOTE, None)
    return first


def _device_of_its_stream(node: fx.Node) -> torch.device | None:
    if wait := WaitOnHost.match(node):
        # Its tensor is on the host, yet it waits for the stream that is current.
        return wait.device
    return next((tensor.device for tensor in touched(node) if has_streams(tensor)), None)


def _keep_casts_apart(graph: fx.Graph) -> None:
    """After our last hook, torch 2.16 merges equal casts of one tensor, whatever their streams."""
    owners, by_source = storage_owners(graph), defaultdict(list)
    for cast in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        by_source[owners[argument(cast, 0, "a")]].append(cast)
    for cast in (cast for casts in by_source.values() if len(casts) > 1 for cast in casts):
        if op_name(cast.all_input_nodes[0]) != "aten::alias":
            cast.update_arg(0, insert_call(torch.ops.aten.alias.default, argument(cast, 0, "a"), before=cast))


def _take_views_beside_their_readers(graph: fx.Graph) -> None:
    """Inductor may copy a view where it stands, and no wait, hold or record of ours covers that copy."""
    calls_before, calls = {}, 0
    for node in graph.nodes:
        calls_before[node] = calls
        if node.target in STREAM_CALLS:
            calls += 1
    for view in filter(_is_aten_view, reversed(list(graph.nodes))):
        again = {calls_before[view]: view}
        for reader in sorted(view.users):
            # A result is recorded under its own name, and so is any copy of it.
            if reader.op == "output" or reader.target in (KeepAlive.op, RecordStream.op):
                continue
            if wait := Wait.match(reader):
                wait.update(source=Start.of(wait.target).source)
                continue
            if (place := calls_before[reader]) not in again:
                with graph.inserting_before(reader):
                    again[place] = graph.node_copy(view)
                calls_before[again[place]] = place
            reader.replace_input_with(view, again[place])
        if not view.users:
            graph.erase_node(view)


def _is_aten_view(node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return tensor_of(node) is not None and op_name(maker).startswith("aten::") and is_view(node)
