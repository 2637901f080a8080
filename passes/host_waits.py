"""Places the host's waits for the copies of a scheduled graph, and merges them."""

import itertools
from collections import deque

import torch
from torch import fx

from fxpasses.analysis.aliases import storage_owners
from fxpasses.analysis.blocking import BlockingOps
from fxpasses.analysis.effects import Effect, effect_of, written_by
from fxpasses.analysis.nodes import op_name
from fxpasses.analysis.transfers import WAIT, Transfer, is_host_wait, transfer_at

from . import ops
from .editing import insert_call, replace
from .ordering import segments


def release_download_sources(graph: fx.Graph, budget: int) -> None:
    """A download holds its source until its wait, so past the budget the GPU waits for the oldest."""
    held: deque[Transfer] = deque()
    waited: dict[fx.Node | None, int] = {}
    total = 0
    for node in list(graph.nodes):
        total -= waited.pop(node, 0)
        transfer = transfer_at(node)
        if not transfer or transfer.direction != "download" or not transfer.wait:
            continue
        while held and total + transfer.nbytes > budget:
            oldest = held.popleft()
            if (wait := oldest.wait) in waited:
                total -= waited.pop(wait)
                early = insert_call(
                    ops.wait_transfer, oldest.node, oldest.source, False, before=node, like=wait
                )
                assert wait is not None
                late = (
                    insert_call(ops.wait_on_host, early, oldest.device, before=wait)
                    if is_host_wait(wait)
                    else early
                )
                replace(wait, late)
        held.append(transfer)
        waited[transfer.wait] = transfer.nbytes
        total += transfer.nbytes


def merge_download_waits(graph: fx.Graph) -> dict[torch.device, fx.Node]:
    """The host waits only for the latest download of several. Gives that one for each device."""
    landed: dict[torch.device, fx.Node] = {}
    for is_wait, nodes in itertools.groupby(
        list(graph.nodes), lambda n: op_name(n) == WAIT and is_host_wait(n)
    ):
        waits = list(nodes) if is_wait else []
        end = waits[-1].next if waits else None
        for wait in sorted(waits, key=lambda wait: wait.all_input_nodes[0], reverse=True):
            download = transfer_at(wait.all_input_nodes[0])
            assert download is not None and end is not None
            end.prepend(wait)
            if download.device in landed and download.node < landed[download.device]:
                wait.update_arg(2, False)
            else:
                landed[download.device] = download.node
    return landed


def finish_uploads(graph: fx.Graph, awaited: set[fx.Node], landed: dict[torch.device, fx.Node]) -> None:
    """The source of a blocking upload may be overwritten by the caller, or by the next barrier."""
    for segment, barrier in list(segments(graph.nodes)):
        by_device: dict[torch.device, list[Transfer]] = {}
        # By their waits, at which a copy that outgrows its budget is only just issued.
        starts = (node.all_input_nodes[0] for node in segment if op_name(node) == WAIT)
        for upload in filter(None, (transfer_at(start) for start in starts if start in awaited)):
            download, wait = landed.get(upload.device), upload.wait
            if not (barrier.op == "output" and download and wait and wait < download):
                by_device.setdefault(upload.device, []).append(upload)
        for device, uploads in by_device.items():
            sources = list(dict.fromkeys(upload.source for upload in uploads))
            insert_call(ops.finish_uploads, sources, device, before=barrier, like=uploads[-1].node)


def merge_blocking_uploads(graph: fx.Graph, transfers: list[Transfer]) -> list[Transfer]:
    """On the caller's stream: makes the blocking uploads async, with one wait for them all.

    An op with unknown effects may overwrite a source, so the uploads before it get a wait of their own.
    """
    owners = storage_owners(graph)
    written = {owners[target] for node in graph.nodes for target in written_by(node)}
    by_start = {t.node: t for t in transfers if t.direction == "upload" and t.wait}
    runs = list(segments(graph.nodes, lambda node: effect_of(node) is Effect.UNKNOWN or node.op == "output"))
    merged: list[Transfer] = []
    for run, _ in runs:
        uploads = [by_start[node] for node in run if node in by_start]
        # Inductor would pin a source that the graph computes, and then keep it to the end.
        blocking = [
            t
            for t in uploads
            if not t.non_blocking and owners[t.source].op == "placeholder" and owners[t.source] not in written
        ]
        if len(blocking) > 1:
            for upload in blocking:
                upload.node.update_arg(2, True)
            remaining = BlockingOps(graph, is_in_program_order=False) if len(runs) == 1 else None
            unfinished = {t.node for t in blocking if not (remaining and remaining.one_needs(t.node))}
            _wait_for_the_last([t for t in uploads if t.is_host_awaited or t.node in unfinished])
            merged += blocking
    return merged


def _wait_for_the_last(uploads: list[Transfer]) -> None:
    last = {upload.device: upload for upload in uploads}
    for upload in uploads:
        assert upload.wait is not None
        upload.wait.update_arg(2, upload is last[upload.device])
