import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from fxpasses.analysis.cost import Costs, is_library_call
from fxpasses.analysis.effects import Effect, effect_of
from fxpasses.analysis.nodes import Stage, is_backward, op_name
from fxpasses.analysis.profile import DeviceProfile
from fxpasses.analysis.timeline import seconds_per_call
from fxpasses.analysis.transfers import (
    PACK,
    START,
    Transfer,
    in_place_transfer_at,
    is_host_wait,
    transfers_in,
)
from fxpasses.analysis.user_streams import uses_streams

from . import host_waits
from .base import Pass
from .editing import reorder
from .options import check_bytes, check_flag, check_profile
from .ordering import segments, with_late_waits
from .prefetching import ready_uploads, with_early_starts
from .remarks import Remark

_WORTHWHILE_SPEEDUP = 1.02


@dataclass(frozen=True)
class OverlapTransfers(Pass):
    """Runs copies on a stream of their own, beside the matmuls that do not need them.

    At most `max_prefetch_bytes` of uploads are started ahead of their use. A graph that the cost
    model expects to gain nothing is left as it is, unless `always_overlap` is set.
    `inputs_are_ready` promises that no download into a pinned input is still queued at the call.

    >>> import torch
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
    inputs_are_ready: bool = False
    profile: DeviceProfile = DeviceProfile()  # noqa: RUF009

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        check_bytes(self, "max_prefetch_bytes")
        check_flag(self, "always_overlap")
        check_flag(self, "inputs_are_ready")
        check_profile(self)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        found = transfers_in(graph)
        transfers = [transfer for transfer in found if op_name(transfer.node) == START]
        if not found or any(transfer.on_copy_stream for transfer in transfers):
            return
        if not transfers:
            yield self.declined(
                found[0].node,
                "lower-transfers has made no start and wait of this copy",
                "run that pass first",
            )
            return
        if uses_streams(graph):
            yield self.declined(
                transfers[0].node,
                "the graph schedules streams of its own",
                "write plain `.to()` calls with no streams",
            )
            return

        yield from self._barrier_remarks(graph, transfers)
        costs = Costs(self.profile)
        before = seconds_per_call(list(graph.nodes), costs)
        flags = {node: node.args for t in transfers for node in (t.node, t.wait) if node}
        awaited = {transfer.node for transfer in transfers if self._make_async(transfer)}
        order = with_early_starts(with_late_waits(graph, costs), costs, self.max_prefetch_bytes)
        self._mark_leading_uploads(order, is_backward(graph))
        after = seconds_per_call(order, costs)
        if before < after * _WORTHWHILE_SPEEDUP and not self.always_overlap:
            for node, args in flags.items():
                node.args = args
            figures = f"modelled {before * 1e3:.3g} ms as it is and {after * 1e3:.3g} ms overlapped"
            advice = "use larger example inputs, or set always_overlap"
            yield from (self.declined(t.node, f"overlap would not pay: {figures}", advice) for t in transfers)
            for upload in host_waits.merge_blocking_uploads(graph, transfers):
                yield self.applied(upload.node, "made the upload async; the host waits once for all of them")
            return

        reorder(graph, order)
        yield from self._remarks(graph, transfers)
        host_waits.release_download_sources(graph, self.max_prefetch_bytes)
        host_waits.finish_uploads(graph, awaited, host_waits.merge_download_waits(graph))

    def _barrier_remarks(self, graph: fx.Graph, transfers: list[Transfer]) -> Iterator[Remark]:
        """One for each kind of op that an upload cannot start before, or a download land after."""
        last_upload = max((t.node for t in transfers if t.direction == "upload"), default=None)
        first_download = min((t.node for t in transfers if t.direction == "download"), default=None)
        barriers: dict[str, fx.Node] = {}
        for node in graph.nodes:
            is_in_the_way = (last_upload and node < last_upload) or (first_download and first_download < node)
            if is_in_the_way and effect_of(node) is Effect.UNKNOWN and not in_place_transfer_at(node):
                is_wrapped = op_name(node).startswith("auto_functionalized")
                barriers.setdefault(
                    str(node.args[0]).replace(".", "::", 1) if is_wrapped else op_name(node), node
                )
        for name, node in barriers.items():
            yield self.declined(
                node,
                f"no copy crosses {name}, whose effects are unknown",
                "upload before it, and download after it",
            )

    def _make_async(self, transfer: Transfer) -> bool:
        """Moves a copy to its copy stream. True for an upload that the host must still see finished."""
        start, wait = transfer.node, transfer.wait
        assert wait is not None
        on_host = not transfer.non_blocking or is_host_wait(wait)
        source, device, _, pin, *_ = start.args
        start.args = (
            source,
            device,
            True,
            pin,
            True,
            self.max_prefetch_bytes,
            self.profile.staging_chunk_bytes,
            "",
            False,
        )
        wait.update_arg(2, on_host and transfer.direction == "download")
        return on_host and transfer.direction == "upload"

    def _mark_leading_uploads(self, order: list[fx.Node], in_backward: bool) -> None:
        """Those that the first library call needs can run only beside the caller's earlier work."""
        segment, _ = next(segments(order))
        head = list(itertools.takewhile(lambda node: not is_library_call(node), segment))
        nodes, paced, total = set(head), set(), 0
        for upload in ready_uploads(head):
            total += upload.nbytes
            if upload.wait in nodes and total <= self.max_prefetch_bytes:
                is_private = op_name(upload.source) == PACK
                # The promise is about the caller's inputs, not about what autograd hands to backward.
                is_ready = is_private or (self.inputs_are_ready and not in_backward)
                upload.node.update_arg(7, "always" if is_ready else "if-pageable")
                upload.node.update_arg(8, upload.device not in paced)
                paced.add(upload.device)

    def _remarks(self, graph: fx.Graph, transfers: list[Transfer]) -> Iterator[Remark]:
        calls_before, calls = {}, 0
        for node in graph.nodes:
            calls_before[node], calls = calls, calls + is_library_call(node)
        for transfer in transfers:
            what = f"the {transfer.direction} of {transfer.nbytes:,} bytes"
            if beside := calls_before[transfer.wait] - calls_before[transfer.node]:
                yield self.applied(transfer.node, f"{what} runs beside {beside} library call(s)")
            elif lead := transfer.node.args[7]:
                unless = "" if lead == "always" else ", unless it is pinned and inputs_are_ready is not set"
                yield self.applied(transfer.node, f"{what} runs beside the previous call{unless}")
            elif transfer.nbytes > self.max_prefetch_bytes:
                yield self.declined(
                    transfer.node, f"{what} exceeds max_prefetch_bytes", "raise it, or split the tensor"
                )
            else:
                yield self.declined(
                    transfer.node,
                    f"{what} has no independent library call within reach",
                    "work in chunks, with no in-place op between them",
                )
