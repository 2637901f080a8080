"""Carries a stream program's order from before autograd to Inductor, which is then held to it.

Between the two, torch moves work across the program's stream calls, drops some of those calls, and
writes mutated inputs back after the last of them. So each node is stamped with its position
among the stream calls, and the post-grad graph is sorted by that again.
"""

import hashlib
import itertools
from collections import defaultdict

import torch
from torch import fx

from fxpasses.analysis.dialect import (
    KeepAlive,
    RecordStream,
    StreamBoundary,
    StreamPlan,
    Sync,
    handles,
)
from fxpasses.analysis.dialect.handles import current
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import MADE_IN_PLACE, written_by
from fxpasses.analysis.graph.nodes import (
    ancestors,
    argument,
    first_call,
    is_backward,
    op_name,
    tensor_of,
    tensors_of,
)
from fxpasses.analysis.graph.transfers import is_host_wait, is_wait
from fxpasses.analysis.graph.user_streams import (
    POSITION_NOTE,
    STREAM_NOTE,
    Streams,
    annotated_stream,
    has_streams,
)
from fxpasses.analysis.hazards.accesses import accesses_of, only_allocates
from fxpasses.analysis.hazards.races import StreamAnalysis
from fxpasses.passes import host_sync
from fxpasses.passes.infra.builders import insert, reorder
from fxpasses.passes.infra.torch_internals import (
    inductor_config,
    is_in_a_hook,
    writes_inputs_after_it_returns,
)


def has_work(graph: fx.Graph) -> bool:
    """False for the body of a `control_deps`, which Inductor also hands to its custom passes."""
    streams = Streams(graph)
    calls = [node for node in graph.nodes if op_name(node)]
    return len(calls) != 1 or streams.sync_at(calls[0]) is None


def will_run_after_autograd(pass_name: str) -> bool:
    """Never for C++ host code, which looks its stream up only once."""
    return not inductor_config.cpp_wrapper and is_in_a_hook(pass_name, ["post_grad_custom_post_pass"])


def plan_of(graph: fx.Graph) -> StreamPlan | None:
    return next(iter(StreamPlan.all_in(graph)), None)


def note_program_order(graph: fx.Graph, repair: bool) -> None:
    """From here on torch sees one stream, and our ops in place of its stream calls."""
    streams, position, layout, restated = Streams(graph), 0, [], []
    host_sync.spell_out_host_waits(graph)
    for node in list(graph.nodes):
        sync, stream = streams.sync_at(node), annotated_stream(node)
        if sync:
            position += 1
        _annotate(node, {POSITION_NOTE: position})
        move_to(node, stream)
        layout.append(stream)
        if sync:
            position += 1
            insert(Sync(sync.method, sync.target, sync.other, position), before=node)
            restated.append(node)
    for node in reversed(restated):
        if not node.users:
            graph.erase_node(node)
    _mark_boundaries(graph)
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
    insert(StreamPlan(digest, repair), before=first_call(graph))


def _run_of(node: fx.Node) -> tuple[int | None, int | str | None]:
    return node.meta.get("custom", {}).get(POSITION_NOTE), annotated_stream(node)


def _mark_boundaries(graph: fx.Graph) -> None:
    work = [
        node for node in graph.nodes if node.op.startswith("call_") and (tensors_of(node) or written_by(node))
    ]
    for run, grouped in itertools.groupby(work, _run_of):
        nodes = list(grouped)
        leaving = [
            n
            for n in nodes
            if tensor_of(n) is not None and any(u.op == "output" or _run_of(u) != run for u in n.users)
        ]
        if tensors := list(
            dict.fromkeys([*leaving, *(target for node in nodes for target in written_by(node))])
        ):
            insert(StreamBoundary(tensors), before=nodes[-1].next, like=nodes[-1])


def _stamp_replacements(graph: fx.Graph) -> None:
    """The nodes that Inductor's patterns make have no stamp, but each has a reader in its own run."""
    for node in reversed(graph.nodes):
        stamped = [user for user in node.users if _run_of(user)[0] is not None and user.op != "output"]
        if node.op == "call_function" and _run_of(node)[0] is None and stamped:
            boundaries = [user for user in stamped if user.target is StreamBoundary.op]
            position, stream = _run_of(min(boundaries or stamped, key=lambda user: _run_of(user)[0] or 0))
            _annotate(node, {POSITION_NOTE: position, STREAM_NOTE: stream})


def restore_program_order(graph: fx.Graph) -> bool:
    """True if an input cannot be written back where the program wrote to it."""
    _stamp_replacements(graph)
    # The analysis puts back what is still needed.
    in_backward = (Sync.op, RecordStream.op) if is_backward(graph) else ()
    for op in (StreamPlan.op, StreamBoundary.op, KeepAlive.op, *in_backward):
        for node in graph.find_nodes(op="call_function", target=op):
            graph.erase_node(node)
    graph.eliminate_dead_code()
    if is_backward(graph):
        _use_own_streams(graph)
        host_sync.spell_out_host_waits(graph)
        return False
    positions, late = _positions(graph)
    for write_back in late:
        move_to(write_back, None)
    reorder(graph, sorted(graph.nodes, key=positions.__getitem__))
    _shield_mutated_inputs(graph)
    return bool(late) or writes_inputs_after_it_returns(graph)


def _shield_mutated_inputs(graph: fx.Graph) -> None:
    """Keeps Inductor from computing in a mutated input's own memory, where that would give a wrong value."""
    owners, once_reinplaced = storage_owners(graph), storage_owners(graph, once_reinplaced=True)
    for write_back in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, written = argument(write_back, 0, "self"), ancestors([write_back])
        # torch 2.11 writes into the input even what the program wrote into a clone of it.
        writes_to_a_clone = any(
            user not in written and op_name(user).endswith(MADE_IN_PLACE) for user in target.users
        )
        # Inductor takes it that nothing is read after a write-back, as in stock's order.
        first_and_last = {owners[operand] for operand in write_back.all_input_nodes}
        residents = (node for node, home in once_reinplaced.items() if home is target)
        between = (node for node in residents if owners[node] not in first_and_last)
        if writes_to_a_clone or any(user > write_back for value in between for user in value.users):
            insert(KeepAlive(target), before=write_back)
            host_sync.wait_before_copying_input(target)


def _positions(graph: fx.Graph) -> tuple[dict[fx.Node, int], list[fx.Node]]:
    owners = storage_owners(graph)
    positions: dict[fx.Node, int] = {}
    last_use: dict[fx.Node, int] = defaultdict(int)
    end, late = len(graph.nodes) * 2, []
    for node in graph.nodes:
        own = node.meta.get("custom", {}).get(POSITION_NOTE, 0)
        is_write_back = op_name(node) == "aten::copy_" and owners[node].op == "placeholder"
        if node.op == "placeholder" or is_write_back:
            own = -1
        positions[node] = max([own, *(positions[operand] for operand in node.all_input_nodes)])
        if is_write_back and last_use[owners[node]] > positions[node]:
            positions[node] = end
            late.append(node)
        elif is_write_back:
            move_to(node, annotated_stream(node.all_input_nodes[-1]))
        for operand in node.all_input_nodes if node.target is not RecordStream.op else ():
            last_use[owners[operand]] = max(last_use[owners[operand]], positions[node])
    positions[graph.output_node()] = end
    for wait in filter(is_host_wait, reversed(graph.nodes)):
        if wait.users and not any(map(has_streams, tensors_of(wait))):
            positions[wait] = min(positions[user] for user in wait.users)
    return positions, late


def _use_own_streams(graph: fx.Graph) -> None:
    """Backward is one op on the caller's stream, so any streams will do; the program's may be gone."""
    streams, used = Streams(graph), {}
    for node in graph.nodes:
        index = annotated_stream(node)
        tensor = next(filter(has_streams, touched(node)), None)
        if index is not None and tensor is not None and streams.is_side_stream(index):
            used[handle := handles.own(tensor.device, f"backward{index}")] = tensor.device
            move_to(node, handle)
        elif index is not None:
            move_to(node, None)
    for handle, device in used.items():
        insert(Sync("wait_stream", handle, current(device)), before=first_call(graph))


def join_all(graph: fx.Graph) -> None:
    """Ends the graph with its streams in step, so that whichever the caller waits for covers all its work."""
    streams, output = Streams(graph), graph.output_node()
    sides = {
        handle: current(tensor.device)
        for node in graph.nodes
        for tensor in filter(has_streams, touched(node))
        if (handle := streams.handle_at(node, tensor.device)) != current(tensor.device)
    }
    pairs = [(callers, side) for side, callers in sides.items()]
    for waiter, waited in pairs if is_backward(graph) else (*pairs, *sides.items()):
        insert(Sync("wait_stream", waiter, waited), before=output)


def hand_results_to_the_caller(graph: fx.Graph, analysis: StreamAnalysis) -> None:
    """Results include what is saved for backward, which runs on other streams."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        storage = analysis.storage_of(result)
        for tensor in filter(has_streams, tensors_of(result)):
            if storage and current(tensor.device) not in (storage.lane, *storage.recorded_on):
                insert(RecordStream(result, current(tensor.device)), before=output)


def touched(node: fx.Node) -> list[torch.Tensor]:
    """The tensors for which it matters which stream is current at the node."""
    if only_allocates(node) or is_wait(node):
        return [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    return [access.view for access in accesses_of(node)]


def move_to(node: fx.Node, stream: int | str | None) -> None:
    _annotate(node, {STREAM_NOTE: stream})
    node.meta["custom"].pop("stream", None)


def _annotate(node: fx.Node, values: dict[str, object]) -> None:
    # Nodes share one dictionary, so it is replaced and not changed.
    node.meta["custom"] = node.meta.get("custom", {}) | values
