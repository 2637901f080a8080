"""Notes what eager's copies promise the host: when it may read a result, or overwrite a source.

Before autograd the program's order is known, so each copy is marked with what it must keep. After
Inductor has dropped dead code and no-op copies, the marks are settled against what is left.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from fxpasses.analysis.cuda_rules import needs_a_host_temporary
from fxpasses.analysis.dialect import TransferInto, UnsplitTransfer
from fxpasses.analysis.graph.aliases import reinplaced_into, storage_owners, viewed_by
from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import Stage, op_name, value_of
from fxpasses.analysis.graph.spellings import Spelling
from fxpasses.analysis.graph.transfers import Transfer, transfer_at
from fxpasses.analysis.hazards.accesses import accesses_of
from fxpasses.analysis.hazards.blocking import BlockingOps
from fxpasses.analysis.shapes.strides import compiled_layout

from .callers_work import note_callers_work, wait_before_autograds_clones

_PRIVATE_NOTE = "fxpasses_private"
_Copy = UnsplitTransfer | TransferInto


def is_done_with_its_source(spelling: Spelling) -> bool:
    """Whether eager has read the source of an async upload on return. We cast and reorder on the GPU."""
    if not (spelling.non_blocking and spelling.result_value.is_cuda):
        return False
    layout = compiled_layout(spelling.source)
    # Any other source is packed on the host by us too.
    if not (layout and layout.dense):
        return False
    return needs_a_host_temporary(spelling.result_value, spelling.source_value, True, True) is not False


def holds_the_host_anyway(spelling: Spelling) -> bool:
    """Whether eager's async download goes through a pageable temporary, and so is a blocking one."""
    if not (spelling.non_blocking and spelling.source_value.is_cuda):
        return False
    return needs_a_host_temporary(spelling.result_value, spelling.source_value, False, True) is not False


def finish_before_return(upload: Transfer) -> None:
    """For an async upload that is about to read a caller's tensor, where the program read its own copy."""
    if ours := UnsplitTransfer.match(upload.node):
        ours.update(awaited=True)
    else:
        upload.node.args, upload.node.kwargs = (upload.source, upload.device, False), {}


def note_guarantees(graph: fx.Graph, lowered: list[fx.Node], stage: Stage) -> None:
    """`lowered` are the nodes that have just taken the place of the program's copies."""
    if stage == "pre_grad":
        note_callers_work(graph)
        _note_private_pinned_results(graph, lowered)
    if not any(map(_async_copy_at, lowered)):
        return
    owners = storage_owners(graph)
    for copy in filter(None, map(_async_copy_at, lowered)):
        # Eager is done with a pageable tensor when a copy returns, which the schedule must respect too.
        if any(_is_pageable_download(owners[operand]) for operand in copy.node.all_input_nodes):
            copy.update(non_blocking=False)
    copies = list(filter(None, map(_async_copy_at, lowered)))
    blocking = BlockingOps(graph, is_in_program_order=stage != "post_grad")
    writes = [(owners[written], node) for node in graph.nodes for written in written_by(node)]
    first_writes, last_writes = dict(reversed(writes)), dict(writes)
    # Eager's stream would fill these; here the host does, from a downloaded temporary.
    last_fills = {
        owners[written]: user
        for user in sorted(user for copy in copies for user in copy.node.users)
        for written in written_by(user)
        if op_name(user).endswith("copy_") and not value_of(written).is_cuda
    }
    for copy in copies:
        node, source = copy.node, owners[copy.source]
        is_upload = not value_of(copy.source).is_cuda
        if is_upload and (source.op.startswith("call_") or first_writes.get(source, node) < node):
            copy.update(is_private=True, is_of_a_written_input=not source.op.startswith("call_"))
        must_land = copy.awaited or blocking.may_follow(node)
        overwrites = last_writes if must_land else last_fills
        if is_upload and overwrites.get(source, node) > node:
            # The host overwrites the source, and nothing orders that after a wait.
            copy.update(non_blocking=False)
        elif must_land:
            copy.update(awaited=True)


def _note_private_pinned_results(graph: fx.Graph, lowered: list[fx.Node]) -> None:
    copies = (copy for node in lowered if (copy := UnsplitTransfer.match(node)) and copy.device.type == "cpu")
    pinned = [copy for copy in copies if copy.pin or copy.non_blocking]
    factories = [node for node in graph.nodes if node.kwargs.get("pin_memory")] if lowered else []
    if pinned or factories:
        owners = storage_owners(graph)
        returned = {owners[result] for result in graph.output_node().all_input_nodes}
        returned -= _copied_and_then_written(graph, owners)
        for copy in pinned:
            copy.update(is_private=copy.node not in returned)
        for factory in set(factories) - returned:
            factory.meta["custom"] = factory.meta.get("custom", {}) | {_PRIVATE_NOTE: True}


def _copied_and_then_written(graph: fx.Graph, owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    """Inductor may drop the host's copy of such a tensor, and return the tensor's old memory in its place."""
    read: set[fx.Node] = set()
    found: set[fx.Node] = set()
    for accesses in map(accesses_of, graph.nodes):
        written = {owners[access.node] for access in accesses if access.is_write}
        found |= written & read
        if all(access.view.is_cpu for access in accesses):
            read |= {owners[access.node] for access in accesses} - written
    return found


def is_private_and_pinned(node: fx.Node) -> bool:
    """Whether a value of a post-grad graph may be in pinned memory that eager's caller does not get."""
    # A functional write takes the layout or the very memory of what it overwrites, and so is pinned too.
    while base := viewed_by(node) or reinplaced_into(node) or _overwritten_by_a_copy(node):
        node = base
    if copy := UnsplitTransfer.match(node):
        return copy.is_private and copy.device.type == "cpu"
    return bool(node.kwargs.get("pin_memory") and node.meta.get("custom", {}).get(_PRIVATE_NOTE))


def _overwritten_by_a_copy(node: fx.Node) -> fx.Node | None:
    return node.all_input_nodes[0] if op_name(node) == "aten::copy" else None


def settle_guarantees(graph: fx.Graph) -> None:
    """For a post-grad graph."""
    wait_before_autograds_clones(graph)
    copies = list(filter(None, map(_async_copy_at, graph.nodes)))
    if not copies:
        return
    for copy in _uploads_that_now_read_another_input(graph, copies):
        copy.update(non_blocking=False)
    blocking = BlockingOps(graph, is_in_program_order=False)
    for copy in copies:
        if blocking.one_needs(copy.node):
            copy.update(awaited=False)


def _uploads_that_now_read_another_input(graph: fx.Graph, copies: list[_Copy]) -> Iterator[_Copy]:
    """Inductor has dropped the copy that the program made of an input, which its caller may overwrite."""
    owners, homes = storage_owners(graph), storage_owners(graph, once_reinplaced=True)
    # For each value, the inputs that end up with it. It may be computed in the memory of any that is written.
    receivers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    for write_back in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        receivers[owners[write_back.all_input_nodes[-1]]].add(owners[write_back])
    written = set().union(*receivers.values())
    for copy in (copy for copy in copies if copy.is_private and value_of(copy.source).is_cpu):
        value, home = owners[copy.source], homes[copy.source]
        is_its_own_input = copy.is_of_a_written_input and receivers[value] == {home}
        if value.op == "placeholder" or (home in written and not is_its_own_input):
            yield copy


def _async_copy_at(node: fx.Node) -> _Copy | None:
    copy = (UnsplitTransfer.match(node) if transfer_at(node) else None) or TransferInto.match(node)
    return copy if copy and copy.non_blocking else None


def _is_pageable_download(node: fx.Node) -> bool:
    copy = transfer_at(node)
    return copy is not None and copy.direction == "download" and not (copy.non_blocking or copy.pin)
