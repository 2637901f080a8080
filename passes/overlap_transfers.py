from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.cost import DeviceProfile, is_library_call
from fxpasses.analysis.nodes import Stage, op_name
from fxpasses.analysis.timeline import Timeline
from fxpasses.analysis.transfers import START, Transfer, is_host_wait, transfer_at, transfers_in
from fxpasses.analysis.user_streams import uses_streams

from . import ops
from .base import Pass
from .editing import insert_call, reorder, replace
from .ordering import segments, with_late_waits
from .prefetching import with_early_starts
from .remarks import Remark

_PROFILE = DeviceProfile()
_WORTHWHILE_SPEEDUP = 1.02


@dataclass(frozen=True)
class OverlapTransfers(Pass):
    """Runs copies on a stream of their own, beside the matmuls that do not need them.

    At most `max_prefetch_bytes` of uploads are started ahead of their use. A graph that the cost
    model expects to gain nothing is left as it is, unless `always_overlap` is set.

    >>> from fxpasses.passes import LowerTransfers
    >>> from fxpasses.testing import capture, op_names
    >>> def layers(x, a, b): return x.cuda() @ a.cuda() @ b.cuda()
    >>> module = capture(layers, *[torch.empty(2048, 2048) for _ in range(3)], stage="post_grad")
    >>> def steps(): return " ".join(name.split("::")[1].split("_")[0] for name in op_names(module))
    >>> _ = LowerTransfers()(module)
    >>> steps()
    'start wait start wait mm start wait mm'
    >>> _ = OverlapTransfers()(module)
    >>> steps()
    'start wait start wait start mm wait mm finish'
    """

    max_prefetch_bytes: int = 2**30
    always_overlap: bool = False

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        budget = self.max_prefetch_bytes
        if type(budget) not in (int, float) or not 0 <= budget < 2**63:
            raise ValueError(f"max_prefetch_bytes must be a number of bytes from 0 to 2**63, not {budget!r}")
        if not isinstance(self.always_overlap, bool):
            raise ValueError(f"always_overlap must be True or False, not {self.always_overlap!r}")
        object.__setattr__(self, "max_prefetch_bytes", int(budget))

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        found = transfers_in(graph)
        transfers = [transfer for transfer in found if op_name(transfer.node) == START]
        if not found or any(transfer.on_copy_stream for transfer in transfers):
            return
        if not transfers:
            yield self.declined(found[0].node, "lower-transfers has made no start and wait of this copy")
            return
        if uses_streams(graph):
            yield self.declined(transfers[0].node, "the graph schedules streams of its own")
            return

        before = Timeline(graph.nodes, _PROFILE).total
        flags = {node: node.args for t in transfers for node in (t.node, t.wait) if node}
        awaited = {transfer.node for transfer in transfers if self._make_async(transfer)}
        order = with_early_starts(with_late_waits(graph, _PROFILE), _PROFILE, self.max_prefetch_bytes)
        after = Timeline(order, _PROFILE).total
        if before < after * _WORTHWHILE_SPEEDUP and not self.always_overlap:
            for node, args in flags.items():
                node.args = args
            figures = f"modelled {before * 1e3:.3g} ms as it is and {after * 1e3:.3g} ms overlapped"
            yield from (self.declined(t.node, f"overlap would not pay: {figures}") for t in transfers)
            return

        reorder(graph, order)
        yield from self._remarks(graph, transfers)
        _release_download_sources(graph, self.max_prefetch_bytes)
        _finish_uploads(graph, awaited)

    def _make_async(self, transfer: Transfer) -> bool:
        """Moves a copy to its copy stream. True for an upload that the host must still see finished."""
        start, wait = transfer.node, transfer.wait
        assert wait is not None
        on_host = not transfer.non_blocking or is_host_wait(wait)
        source, device, _, pin, *_ = start.args
        start.args = (source, device, True, pin, True, self.max_prefetch_bytes)
        wait.update_arg(2, on_host and transfer.direction == "download")
        return on_host and transfer.direction == "upload"

    def _remarks(self, graph: fx.Graph, transfers: list[Transfer]) -> Iterator[Remark]:
        calls_before, calls = {}, 0
        for node in graph.nodes:
            calls_before[node], calls = calls, calls + is_library_call(node)
        for transfer in transfers:
            what = f"the {transfer.direction} of {transfer.nbytes:,} bytes"
            if beside := calls_before[transfer.wait] - calls_before[transfer.node]:
                yield self.applied(transfer.node, f"{what} runs beside {beside} library call(s)")
            elif transfer.nbytes > self.max_prefetch_bytes:
                yield self.declined(transfer.node, f"{what} exceeds max_prefetch_bytes")
            else:
                yield self.declined(transfer.node, f"{what} has no independent library call within reach")


def _release_download_sources(graph: fx.Graph, budget: int) -> None:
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


def _finish_uploads(graph: fx.Graph, awaited: set[fx.Node]) -> None:
    """The source of a blocking upload may be overwritten by the caller, or by the next barrier."""
    for segment, barrier in list(segments(graph.nodes)):
        by_device: dict[torch.device, list[Transfer]] = {}
        for upload in filter(None, (transfer_at(node) for node in segment if node in awaited)):
            by_device.setdefault(upload.device, []).append(upload)
        for device, uploads in by_device.items():
            sources = list(dict.fromkeys(upload.source for upload in uploads))
            insert_call(ops.finish_uploads, sources, device, before=barrier, like=uploads[-1].node)
