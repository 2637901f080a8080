"""Splits each transfer of a post-grad graph into a start and a wait, and decides who waits."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from fxpasses.analysis.blocking import BlockingOps, in_place_transfer_at
from fxpasses.analysis.nodes import argument, op_name, tensor_of, value_of
from fxpasses.analysis.transfers import WAITS, transfer_at

from . import ops
from .editing import insert_call, reorder, replace
from .ordering import with_late_waits


def split_transfers(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    blocking, from_inputs = BlockingOps(graph), _computed_from_inputs(graph)
    has_late_waits = False
    for node in list(graph.nodes):
        if node.target is ops.transfer and (transfer := transfer_at(node)):
            source, device, non_blocking, pin, awaited = node.args
            is_download = transfer.direction == "download"
            if not is_download and not pin and source not in from_inputs:
                # Inductor makes a constant on the GPU, and copies nothing.
                put = insert_call(
                    torch.ops.prims.device_put.default, source, device, non_blocking, before=node
                )
                replace(node, put)
                continue
            is_read = is_download and any(user.op != "output" for user in node.users)
            on_host = bool(non_blocking and (awaited or is_read or blocking.may_cover(node)))
            start = insert_call(ops.start_transfer, source, device, non_blocking, pin, False, 0, before=node)
            wait = insert_call(ops.wait_transfer, start, source, on_host, before=node)
            replace(node, wait)
        elif wait := _wait_after_in_place(node, blocking):  # type: ignore[assignment]
            on_host = True
        else:
            continue
        if on_host:
            has_late_waits = True
            yield wait, "the host waits for this copy only where it must"
    if has_late_waits:
        reorder(graph, with_late_waits(graph))


def _wait_after_in_place(node: fx.Node, blocking: BlockingOps) -> fx.Node | None:
    copy = in_place_transfer_at(node)
    result = next((user for user in node.users if user.target is operator.getitem and user.args[1]), None)
    if copy is None or result is None or not copy.non_blocking:
        return None
    if any(op_name(user) in WAITS for user in result.users):
        return None
    readers = [user for user in result.users if not _passes_on(user, result)]
    if not (readers and not value_of(result).is_cuda) and not blocking.may_cover(node):
        return None
    wait = insert_call(ops.wait_on_host, result, copy.device, before=result.next, like=node)
    for reader in readers:
        reader.replace_input_with(result, wait)
    return wait


def _passes_on(user: fx.Node, result: fx.Node) -> bool:
    """Whether a use reads no element, once Inductor has made the copy in place again."""
    is_write_back = op_name(user) == "aten::copy_" and argument(user, 1, "src") is result
    return user.op == "output" or is_write_back or in_place_transfer_at(user) is not None


def _computed_from_inputs(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_input = node.op == "placeholder" and tensor_of(node) is not None
        if is_input or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
