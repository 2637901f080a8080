"""The pass that runs copies beside compute."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from fxpasses.analysis.cost.devices import profile_for
from fxpasses.analysis.cost.fusion import is_library_call
from fxpasses.analysis.cost.memory import peak_bytes
from fxpasses.analysis.cost.op_costs import Costs
from fxpasses.analysis.cost.profile import DeviceProfile
from fxpasses.analysis.cost.timeline import Step, as_cuda_graphs, steps_of, with_uploads_finished
from fxpasses.analysis.dialect import Pack, Start
from fxpasses.analysis.dialect.transfers import ALWAYS, IF_PAGEABLE
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of
from fxpasses.analysis.graph.nodes import Stage, argument, is_backward, op_name
from fxpasses.analysis.graph.transfers import Transfer, in_place_transfer_at, is_packed, transfers_in
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.passes import host_sync
from fxpasses.passes.infra.base import Pass
from fxpasses.passes.infra.builders import reorder
from fxpasses.passes.infra.options import check_bytes, check_flag, check_profile
from fxpasses.passes.infra.ordering import (
    HELD_IN_PLACE,
    MAY_ALIAS,
    copy_that_must_keep_its_place,
    ready_uploads,
    segments,
    with_late_waits,
)
from fxpasses.passes.infra.remarks import Remark
from fxpasses.passes.infra.rollback import Snapshot
from fxpasses.passes.infra.torch_internals import callers_results, inductor_config

from .prefetching import with_early_starts
from .releasing import releases
from .verdict import outlook, reason_to_decline
from .write_backs import protect_sources, split, write_backs_in


@dataclass(frozen=True)
class OverlapTransfers(Pass):
    """Runs copies on a stream of their own, beside the work that does not need them.

    A graph that the cost model expects to gain nothing, or to lose if its rates are off, is left as it is.

    Args:
        max_prefetch_bytes: The most that uploads may hold before they are used.
        always_overlap: Overlap whatever the cost model says.
        inputs_are_ready: Your promise that no download into a pinned input is still queued at the call.
        profile: The cost model's rates, a card's name or a calibration's file. By default, the GPU's own.
        max_activation_bytes: Uploads that are early and downloads that are late each hold a quarter at most.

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
    profile: DeviceProfile | None = None
    max_activation_bytes: int | None = None

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        check_bytes(self, "max_prefetch_bytes")
        check_flag(self, "always_overlap")
        check_flag(self, "inputs_are_ready")
        check_profile(self)
        if self.max_activation_bytes is not None:
            check_bytes(self, "max_activation_bytes")

    @property
    def _most_held(self) -> int:
        limit = self.max_activation_bytes
        return self.max_prefetch_bytes if limit is None else min(self.max_prefetch_bytes, limit // 4)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        found = transfers_in(graph)
        transfers = [transfer for transfer in found if Start.match(transfer.node)]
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

        if fixed := copy_that_must_keep_its_place(graph):
            yield self.declined(fixed, *MAY_ALIAS)
            return
        yield from self._barrier_remarks(graph, transfers)
        if write_backs := write_backs_in(graph):
            snapshot, is_awaited = Snapshot(graph), host_sync.an_uploads_wait_may_cover_downloads(transfers)
            with host_sync.keeping_callers_work_finished(graph):
                for write_back in write_backs:
                    split(write_back, is_awaited)
                remarks = list(self._overlap(graph))
            if any(transfer.on_copy_stream for transfer in transfers_in(graph)):
                protect_sources(graph)
                yield from remarks
                return
            snapshot.restore()
        with host_sync.keeping_callers_work_finished(graph):
            yield from self._overlap(graph)

    def _overlap(self, graph: fx.Graph) -> Iterator[Remark]:
        costs = Costs(self.profile or profile_for(graph))
        transfers = [transfer for transfer in transfers_in(graph) if Start.match(transfer.node)]
        before = steps_of(graph.nodes, costs)
        # An overlapped graph is not captured, so it must also beat the CUDA graphs that it gives up.
        before = as_cuda_graphs(before) if inductor_config.triton.cudagraphs else before
        arguments = {node: node.args for t in transfers for node in (t.node, t.wait) if node}
        overlapped = host_sync.OverlappedCopies(graph, transfers)
        chunk = costs.profile.staging_chunk_bytes
        for transfer in transfers:
            Start.of(transfer.node).update(copy_stream=True, budget=self.max_prefetch_bytes, chunk=chunk)
        order = with_early_starts(with_late_waits(graph, costs), costs, self._most_held)
        self._let_first_uploads_run_ahead(graph, order, costs)
        reason = self._weigh(before, order, transfers, overlapped.last_awaited_upload, costs)
        if reason and not self.always_overlap:
            for node, args in arguments.items():
                node.args = args
            advice = "use larger example inputs, or set always_overlap"
            yield from (self.declined(transfer.node, reason, advice) for transfer in transfers)
            for upload in host_sync.merge_blocking_uploads(graph, transfers):
                yield self.applied(upload.node, "made the upload async; the host waits once for all of them")
            return

        reorder(graph, order)
        # Those after the last start, such as the writes to inputs, stay free to fuse with earlier ones.
        last_start = max(transfer.node for transfer in transfers)
        for node in order:
            if node < last_start and costs.is_work(node) and not is_library_call(node):
                node.meta[HELD_IN_PLACE] = True
        yield from self._remarks(graph, transfers, costs)
        overlapped.place_waits(releases(order, costs, self._most_held))
        peak = f"besides its inputs, the graph is expected to hold {peak_bytes(graph):,} bytes at most"
        yield self.applied(transfers[0].node, peak)

    def _weigh(
        self,
        before: list[Step],
        order: list[fx.Node],
        transfers: list[Transfer],
        awaited: fx.Node | None,
        costs: Costs,
    ) -> str | None:
        """Gives the reason to decline. Where only pinned inputs gain, the run picks the stream for each."""

        def planned() -> list[Step]:
            steps = steps_of(order, costs)
            return with_uploads_finished(steps, awaited, costs.profile) if awaited else steps

        after = planned()
        # That promise is of use only to a caller who queues one call behind another.
        outlook_of = functools.partial(
            outlook, before, profile=costs.profile, are_calls_queued=self.inputs_are_ready
        )
        pinned, pageable = (outlook_of(after, is_pageable=is_pageable) for is_pageable in (False, True))
        if pageable.may_lose and not pinned.may_lose:
            for transfer in transfers:
                start = Start.of(transfer.node)
                if start.into or (start.is_upload and not (start.pin or is_packed(start.source))):
                    start.update(only_if_pinned=True)
            pageable = outlook_of(planned(), is_pageable=True)
        return reason_to_decline(pinned, pageable)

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
                    str(argument(node, 0, "op")).replace(".", "::", 1) if is_wrapped else op_name(node), node
                )
        for name, node in barriers.items():
            yield self.declined(
                node,
                f"no copy crosses {name}, whose effects are unknown",
                "upload before it, and download after it",
            )

    def _let_first_uploads_run_ahead(self, graph: fx.Graph, order: list[fx.Node], costs: Costs) -> None:
        """Those that the first work needs can run only beside the caller's earlier work."""
        segment, _ = next(segments(order))
        head = list(itertools.takewhile(lambda node: not costs.is_work(node), segment))
        # Such an upload's block is the copy stream's, and the caller must get one of its own stream's.
        owners = storage_owners(graph)
        returned = {owners[result] for result in callers_results(graph)}
        nodes, throttled, total = set(head), set(), 0
        for upload in ready_uploads(head):
            total += upload.nbytes
            if upload.wait in nodes and total <= self.max_prefetch_bytes:
                # What is unpacked for the caller is copied out of the block.
                if upload.node in returned and upload.source.target is not Pack.op:
                    continue
                # The promise is about the caller's inputs, not about what autograd hands to backward.
                is_ready = is_packed(upload.source) or (self.inputs_are_ready and not is_backward(graph))
                Start.of(upload.node).update(
                    run_ahead=ALWAYS if is_ready else IF_PAGEABLE, throttles=upload.device not in throttled
                )
                throttled.add(upload.device)

    def _remarks(self, graph: fx.Graph, transfers: list[Transfer], costs: Costs) -> Iterator[Remark]:
        calls_before, calls = {}, 0
        for node in graph.nodes:
            calls_before[node] = calls
            if costs.is_work(node):
                calls += 1
        for transfer in transfers:
            what = f"the {transfer.direction} of {transfer.nbytes:,} bytes"
            if beside := calls_before[transfer.wait] - calls_before[transfer.node]:
                yield self.applied(
                    transfer.node, f"{what} runs beside {beside} library call(s) or long kernel(s)"
                )
            elif run_ahead := Start.of(transfer.node).run_ahead:
                unless = (
                    "" if run_ahead == ALWAYS else ", unless it is pinned and inputs_are_ready is not set"
                )
                yield self.applied(transfer.node, f"{what} runs beside the previous call{unless}")
            elif transfer.nbytes > self.max_prefetch_bytes:
                yield self.declined(
                    transfer.node, f"{what} exceeds max_prefetch_bytes", "raise it, or split the tensor"
                )
            else:
                yield self.declined(
                    transfer.node,
                    f"{what} has no independent library call or long kernel within reach",
                    "work in chunks, with no in-place op between them",
                )
