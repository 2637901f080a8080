"""Splits each transfer of a post-grad graph into a start and a wait, and decides who waits."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from fxpasses.analysis.nodes import op_name, value_of
from fxpasses.analysis.transfers import WAITS, in_place_transfer_at, transfer_at, writes_back_a_transfer

from . import ops
from .editing import insert_call, reorder, replace
from .host_order import settle_debts
from .input_snapshots import restore_snapshots
from .ordering import with_late_waits, with_overwrites_after_reads
from .torch_internals import run_before_reinplacing
from .torch_support import missing_hook

_READ_LATE = "the host waits for this download only where it must"
_RELIED_ON = (
    "the host waits here for the async copies so far, which a later blocking op would finish in eager"
)


def split_transfers(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    # Waits and in-place copies that must land before the graph ends, though the host reads none of them.
    awaited: dict[fx.Node, torch.device] = {}
    host_waits = []
    _undo_harm_of_dropped_copies(graph)
    if any(map(in_place_transfer_at, graph.nodes)):
        reorder(graph, with_overwrites_after_reads(graph))
    for node in list(graph.nodes):
        if node.target is ops.transfer and (transfer := transfer_at(node)):
            source, device, non_blocking, pin, must_land = node.args
            is_download = transfer.direction == "download"
            is_read = any(user.op != "output" for user in node.users)
            on_host = bool(non_blocking and is_download and (must_land or is_read))
            start = insert_call(ops.start_transfer, source, device, non_blocking, pin, False, 0, before=node)
            wait = insert_call(ops.wait_transfer, start, source, on_host, before=node)
            replace(node, wait)
            if on_host:
                host_waits.append(wait)
            elif non_blocking and must_land:
                awaited[wait] = transfer.device
        elif (copy := in_place_transfer_at(node)) and copy.non_blocking and (result := _result_of(node)):
            if node.kwargs["awaited"]:
                node.update_kwarg("awaited", False)
                awaited[result] = copy.device
            if not value_of(result).is_cuda and _readers(result):
                host_waits.append(_wait_on_host(result, copy.device))
                awaited.pop(result, None)
    if host_waits:
        reorder(graph, with_late_waits(graph))
    yield from ((wait, _READ_LATE) for wait in host_waits)

    # A stream works in order, so one wait for the last copy covers them all.
    for device, node in {awaited[node]: node for node in graph.nodes if node in awaited}.items():
        if op_name(node) in WAITS:
            node.update_arg(2, True)
        else:
            _wait_on_host(node, device)
        yield node, _RELIED_ON


def _undo_harm_of_dropped_copies(graph: fx.Graph) -> None:
    settle_debts(graph)
    restore_snapshots(graph)


def _result_of(functionalized: fx.Node) -> fx.Node | None:
    return next(
        (user for user in functionalized.users if user.target is operator.getitem and user.args[1]), None
    )


def _wait_on_host(result: fx.Node, device: torch.device) -> fx.Node:
    readers = _readers(result)
    wait = insert_call(ops.wait_on_host, result, device, before=result.next, like=result.all_input_nodes[0])
    for reader in readers:
        reader.replace_input_with(result, wait)
    return wait


def _readers(result: fx.Node) -> list[fx.Node]:
    """The uses that read an element, once Inductor has made the copy in place again."""

    def passes_on(user: fx.Node) -> bool:
        is_overwrite = in_place_transfer_at(user) is not None and user.kwargs["source"] is not result
        return user.op == "output" or op_name(user) in WAITS or writes_back_a_transfer(user) or is_overwrite

    return [user for user in result.users if not passes_on(user)]


# For a compile in which no pass of ours runs after autograd.
if not missing_hook():
    run_before_reinplacing(ops.transfer, _undo_harm_of_dropped_copies)
