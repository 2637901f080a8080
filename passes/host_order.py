"""Keeps what eager's copies promise the host: when it may read a result, or overwrite a source.

Before autograd the program's order is known, so each copy is marked with what it may owe. After
Inductor has dropped dead code and no-op copies, the marks are settled against what is left.
"""

from torch import fx

from fxpasses.analysis.aliases import storage_owners
from fxpasses.analysis.blocking import BlockingOps
from fxpasses.analysis.effects import written_by
from fxpasses.analysis.nodes import Stage, argument, op_name, value_of
from fxpasses.analysis.transfers import in_place_transfer_at, transfer_at

from . import ops


def mark_debts(graph: fx.Graph, lowered: list[fx.Node], stage: Stage) -> None:
    owners = storage_owners(graph)
    for node in lowered:
        # Eager is done with a pageable tensor when a copy returns, but we may pin a download's result.
        if _is_async(node) and any(_is_pageable_download(owners[n]) for n in node.all_input_nodes):
            _set(node, "non_blocking", False)
    blocking = BlockingOps(graph, is_in_program_order=stage != "post_grad")
    writes = [(owners[written], node) for node in graph.nodes for written in written_by(node)]
    first_writes, last_writes = dict(reversed(writes)), dict(writes)
    # Eager's stream would fill these; here the host does, from a downloaded temporary.
    last_fills = {
        owners[written]: user
        for user in sorted(user for node in filter(_is_async, lowered) for user in node.users)
        for written in written_by(user)
        if op_name(user).endswith("copy_") and not value_of(written).is_cuda
    }
    for node in filter(_is_async, lowered):
        source = owners[_source(node)]
        is_upload = not value_of(_source(node)).is_cuda
        if is_upload and (source.op.startswith("call_") or first_writes.get(source, node) < node):
            node.update_kwarg("is_private", True)
        must_land = blocking.may_follow(node) or (
            node.target is ops.transfer and argument(node, 4, "awaited")
        )
        overwrites = last_writes if must_land else last_fills
        if is_upload and overwrites.get(source, node) > node:
            # The host overwrites the source, and nothing orders that after a wait.
            _set(node, "non_blocking", False)
        elif must_land:
            _set(node, "awaited", True)


def settle_debts(graph: fx.Graph) -> None:
    """For a post-grad graph."""
    copies = [node for node in graph.nodes if _is_marked(node)]
    if not copies:
        return
    owners = storage_owners(graph)
    for node in copies:
        # Inductor has dropped the copy that the program made of an input, which its caller may overwrite.
        if node.kwargs.get("is_private") and owners[_source(node)].op == "placeholder":
            _set(node, "non_blocking", False)
    blocking = BlockingOps(graph, is_in_program_order=False)
    for node in filter(blocking.one_needs, copies):
        _set(node, "awaited", False)


def _is_async(node: fx.Node) -> bool:
    copy = transfer_at(node) or in_place_transfer_at(node)
    return copy is not None and copy.non_blocking


def _is_marked(node: fx.Node) -> bool:
    return (node.target is ops.transfer or in_place_transfer_at(node) is not None) and _is_async(node)


def _source(node: fx.Node) -> fx.Node:
    copy = transfer_at(node) or in_place_transfer_at(node)
    assert copy is not None
    return copy.source


def _is_pageable_download(node: fx.Node) -> bool:
    copy = transfer_at(node)
    is_blocking_download = copy is not None and copy.direction == "download" and not copy.non_blocking
    return is_blocking_download and not argument(node, 3, "pin", False)


def _set(node: fx.Node, flag: str, value: bool) -> None:
    if flag in node.kwargs:
        node.update_kwarg(flag, value)
    else:
        node.update_arg([formal.name for formal in node.target._schema.arguments].index(flag), value)  # type: ignore[union-attr]
