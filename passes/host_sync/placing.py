"""Places the host's waits for the copies of a post-grad graph, and merges them."""

import itertools
import operator
from collections.abc import Collection, Iterator

import torch
from torch import fx

from fxpasses.analysis.dialect import FinishUploads, Start, TransferInto, Wait, WaitOnHost
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of, written_by
from fxpasses.analysis.graph.nodes import argument, gpus_of, value_of
from fxpasses.analysis.graph.transfers import (
    Transfer,
    in_place_transfer_at,
    is_write_back,
    transfer_at,
    transfers_in,
    writes_back_a_transfer,
)
from fxpasses.analysis.hazards.blocking import BlockingOps
from fxpasses.analysis.shapes.strides import is_packed_for_a_copy
from fxpasses.passes.infra.builders import insert, reorder, replace, replacing_many
from fxpasses.passes.infra.ordering import may_change_host_memory, segments, with_late_waits

# An async upload has a strided source packed into pinned memory, which takes longer to get than less saves.
_LEAST_BYTES_TO_PIN = 2**18
_READ_LATE = "the host waits for this download only where it must"
_RELIED_ON = (
    "the host waits here for the async copies so far, which a later blocking op would finish in eager"
)


def place_waits(graph: fx.Graph, waits: dict[fx.Node, bool]) -> Iterator[tuple[fx.Node, str]]:
    """Gives each wait that it places, with the reason.

    `waits` are those of the async copies that were just split, each with whether it must land.
    """
    # What must land before the graph ends, though the host reads none of it.
    unread: dict[fx.Node, torch.device] = {}
    read = []
    for node in list(graph.nodes):
        if node in waits:
            wait = Wait.of(node)
            is_read = any(user.op != "output" for user in node.users)
            if not Start.of(wait.target).is_upload and (waits[node] or is_read):
                wait.update(on_host=True)
                read.append(node)
            elif waits[node]:
                (unread[node],) = gpus_of(wait.target)
        elif (copy := TransferInto.match(node)) and copy.non_blocking and (result := _result_of(node)):
            (device,) = gpus_of(node)
            if not value_of(result).is_cuda and _readers(result):
                read.append(_wait_on_host(result, device))
            elif copy.awaited:
                unread[result] = device
            copy.update(awaited=False)
    if read:
        reorder(graph, with_late_waits(graph))
    yield from ((node, _READ_LATE) for node in read)

    # A stream works in order, so one wait for the last copy covers them all.
    in_order_of_issue = sorted(unread, key=lambda node: node.all_input_nodes[0])
    for device, node in {unread[node]: node for node in in_order_of_issue}.items():
        if last := Wait.match(node):
            last.update(on_host=True)
        else:
            _wait_on_host(node, device)
        yield node, _RELIED_ON


def _result_of(functionalized: fx.Node) -> fx.Node | None:
    items = (user for user in functionalized.users if user.target is operator.getitem)
    return next((item for item in items if argument(item, 1, "index")), None)


def _wait_on_host(result: fx.Node, device: torch.device) -> fx.Node:
    readers = _readers(result)
    wait = insert(WaitOnHost(result, device), before=result.next, like=result.all_input_nodes[0])
    for reader in readers:
        reader.replace_input_with(result, wait)
    return wait


def _readers(result: fx.Node) -> list[fx.Node]:
    """The uses that read an element, once Inductor has made the copy in place again."""

    def passes_on(user: fx.Node) -> bool:
        is_overwrite = (copy := TransferInto.match(user)) is not None and copy.source is not result
        return (
            user.op == "output"
            or user.target is WaitOnHost.op
            or writes_back_a_transfer(user)
            or is_overwrite
        )

    return [user for user in result.users if not passes_on(user)]


def uploads_whose_wait_covers_others(graph: fx.Graph, packed: Collection[Transfer]) -> set[fx.Node]:
    """The host's wait for an upload stands for all earlier async copies, and only packed ones need none."""
    starts = {transfer.node for transfer in packed}
    others = (transfer_at(node) or in_place_transfer_at(node) for node in graph.nodes if node not in starts)
    if not any(copy and copy.non_blocking for copy in others):
        return set()
    return {t.node for t in packed if t.direction == "upload" and t.is_host_awaited}


def an_uploads_wait_may_cover_downloads(transfers: list[Transfer]) -> bool:
    """It does so for in-place ones, which need a wait of their own once they are on another stream."""
    return any(t.direction == "upload" and t.is_host_awaited for t in transfers)


def no_upload_is_awaited(graph: fx.Graph) -> bool:
    """Then neither the graph nor its caller may overwrite the source of one."""
    uploads = (transfer for transfer in transfers_in(graph) if transfer.direction == "upload")
    is_in_place = any(map(TransferInto.match, graph.nodes))
    return not is_in_place and all(upload.non_blocking and not upload.is_host_awaited for upload in uploads)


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
            if t.nbytes >= _LEAST_BYTES_TO_PIN or not is_packed_for_a_copy(t.source)
        ]
        if len(blocking) > 1:
            for upload in blocking:
                Start.of(upload.node).update(non_blocking=True)
            remaining = BlockingOps(graph, is_in_program_order=False) if len(runs) == 1 else None
            unfinished = {t.node for t in blocking if not (remaining and remaining.one_needs(t.node))}
            awaited = [t for t in uploads if t.is_host_awaited or t.node in unfinished]
            last = {upload.device: upload for upload in awaited}
            for upload in awaited:
                _wait_of(upload).update(on_host=upload is last[upload.device])
            merged += blocking
    return merged


def _wait_of(transfer: Transfer) -> Wait:
    assert transfer.wait is not None
    return Wait.of(transfer.wait)


class OverlappedCopies:
    """Makes copies async, and once the graph has its new order, has the host wait where eager did."""

    def __init__(self, graph: fx.Graph, transfers: list[Transfer]) -> None:
        self._graph = graph
        # The uploads that the host must still see finished.
        self._awaited: set[fx.Node] = set()
        for transfer in transfers:
            is_awaited = not transfer.non_blocking or transfer.is_host_awaited
            is_download = transfer.direction == "download"
            is_pageable = is_download and not (
                transfer.non_blocking or transfer.pin or is_write_back(transfer.node)
            )
            Start.of(transfer.node).update(non_blocking=True, pageable=is_pageable)
            _wait_of(transfer).update(on_host=is_awaited and is_download)
            if is_awaited and not is_download:
                self._awaited.add(transfer.node)

    @property
    def last_awaited_upload(self) -> fx.Node | None:
        return max(self._awaited, default=None)

    def place_waits(self, releases: dict[Transfer, fx.Node]) -> None:
        """`releases` has the downloads that the GPU is to wait for early, each with the place."""
        with replacing_many(self._graph):
            for download, before in releases.items():
                wait, value = _wait_of(download), value_of(download.node)
                result = insert(
                    Wait(download.node, download.source, False), before=before, like=wait.node, value=value
                )
                if wait.on_host:
                    result = insert(WaitOnHost(result, download.device), before=wait.node, value=value)
                replace(wait.node, result)
        self._finish_uploads(self._merge_download_waits())

    def _merge_download_waits(self) -> dict[torch.device, fx.Node]:
        """The host waits only for the latest pinned download of several. Gives the latest on each device."""
        landed: dict[torch.device, fx.Node] = {}
        views = [Wait.match(node) for node in self._graph.nodes]
        for is_host_wait, group in itertools.groupby(views, lambda wait: bool(wait and wait.on_host)):
            waits = list(filter(None, group)) if is_host_wait else []
            end = waits[-1].node.next if waits else None
            waits.sort(key=operator.attrgetter("target"))
            # A pageable download is only issued at its wait, so the one that is ready first goes first.
            pageable = [wait for wait in waits if Start.of(wait.target).pageable]
            pinned = [wait for wait in reversed(waits) if not Start.of(wait.target).pageable]
            for wait in (*pageable, *pinned):
                assert end is not None
                end.prepend(wait.node)
                (device,) = gpus_of(wait.target)
                if device not in landed or landed[device] < wait.target:
                    landed[device] = wait.target
                elif not Start.of(wait.target).pageable:
                    wait.update(on_host=False)
        return landed

    def _finish_uploads(self, landed: dict[torch.device, fx.Node]) -> None:
        """The source of a blocking upload may be overwritten by the caller, or by the next barrier."""
        for segment, barrier in list(segments(self._graph.nodes, may_change_host_memory)):
            by_device: dict[torch.device, list[Wait]] = {}
            # By their waits, at which a copy that outgrows its budget is only just issued.
            for wait in filter(None, map(Wait.match, segment)):
                (device,) = gpus_of(wait.target)
                is_covered = barrier.op == "output" and device in landed and wait.node < landed[device]
                if wait.target in self._awaited and not is_covered:
                    by_device.setdefault(device, []).append(wait)
            for device, waits in by_device.items():
                sources = list(dict.fromkeys(wait.source for wait in waits))
                insert(FinishUploads(sources, device), before=barrier, like=waits[-1].target)
