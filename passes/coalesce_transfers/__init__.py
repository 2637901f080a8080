"""The pass that sends many small tensors as one copy."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import fx

from fxpasses.analysis.cost.fusion import launches_of
from fxpasses.analysis.cost.op_costs import time_to_launch
from fxpasses.analysis.cost.packing import time_for_sections, time_to_join
from fxpasses.analysis.cost.profile import DeviceProfile
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of
from fxpasses.analysis.graph.nodes import Stage, value_of
from fxpasses.analysis.graph.transfers import Transfer, is_packed, transfer_at
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.analysis.shapes.strides import compiled_layout
from fxpasses.passes import host_sync
from fxpasses.passes.infra.base import Pass
from fxpasses.passes.infra.builders import SizeNodes, reorder, replacing_many
from fxpasses.passes.infra.options import check_bytes, check_flag, check_profile
from fxpasses.passes.infra.ordering import (
    MAY_ALIAS,
    Sequencer,
    copy_that_must_keep_its_place,
    host_wait_depths,
    ready_uploads,
    segments,
)
from fxpasses.passes.infra.remarks import Remark
from fxpasses.passes.infra.torch_internals import inductor_config

from .joining import cats_of, dim_of, join
from .packing import only_read, pack, section_of

# The times are estimates, and a small gain may be none on another host.
_LEAST_GAIN = 1.2
_DEFAULT_PROFILE = DeviceProfile()


@dataclass(frozen=True)
class CoalesceTransfers(Pass):
    """Sends small tensors that travel together as one copy, through one pinned staging buffer.

    Each copy costs the host more time than its few kilobytes take on the link. The readers get
    aligned views of the buffer; a result that leaves the graph or is written to gets storage of its own.
    A `cat` or a `stack` of uploads is put together on the host, and needs no kernel.

    Args:
        max_coalesced_bytes: About the most that one packed copy may carry.
        inputs_are_ready: Your promise that no download into a pinned input is still queued at the call.
        profile: The cost model's rates, a card's name or a calibration's file.
        always_coalesce: Pack any two small copies, whatever the cost model says.

    >>> import torch
    >>> from fxpasses.passes import LowerTransfers
    >>> from fxpasses.testing import capture, op_names
    >>> def total(features): return sum(feature.cuda(non_blocking=True).sum() for feature in features)
    >>> module = capture(total, [torch.ones(8) for _ in range(50)], stage="post_grad")
    >>> _ = LowerTransfers()(module), CoalesceTransfers()(module)
    >>> [name.removeprefix("fxpasses::") for name in op_names(module) if "fxpasses" in name]
    ['pack', 'start_transfer', 'wait_transfer', 'unpack']
    """

    max_coalesced_bytes: int = 2**26
    inputs_are_ready: bool = False
    profile: DeviceProfile | None = None
    always_coalesce: bool = False

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        check_bytes(self, "max_coalesced_bytes")
        check_flag(self, "inputs_are_ready")
        check_flag(self, "always_coalesce")
        check_profile(self)

    @property
    def _rates(self) -> DeviceProfile:
        """Packing is weighed by the host's times, which are the same for all cards."""
        return self.profile or _DEFAULT_PROFILE

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if uses_streams(graph) or inductor_config.cpp_wrapper:
            return
        groups = [group for segment, _ in segments(graph.nodes) for group in self._groups(segment)]
        cats = {
            cat: uploads
            for group in groups
            if group[0].direction == "upload"
            for cat, uploads in cats_of(group).items()
            if self._joining_pays(cat, uploads)
        }
        joined = {upload.node for uploads in cats.values() for upload in uploads}
        packs, shared = [], only_read(graph) if groups else set()
        for group in ([t for t in group if t.node not in joined] for group in groups):
            if len(group) < 2:
                continue
            if self._packing_pays(group, shared):
                packs.append(group)
            else:
                yield self.declined(
                    group[0].node,
                    f"packing {len(group)} small copies would not pay",
                    "stack them on the host, or set always_coalesce",
                )
        merged = [transfer for group in (*packs, *cats.values()) for transfer in group]
        covering = host_sync.uploads_whose_wait_covers_others(graph, merged)
        # A `cat` needs all of its uploads.
        cats = {cat: uploads for cat, uploads in cats.items() if covering.isdisjoint(t.node for t in uploads)}
        packs = [kept for group in packs if len(kept := [t for t in group if t.node not in covering]) > 1]
        merged = [transfer for group in (*packs, *cats.values()) for transfer in group]
        # The copies that have just stayed as they were need their waits too.
        if not merged or not host_sync.uploads_whose_wait_covers_others(graph, merged) <= covering:
            return
        if fixed := copy_that_must_keep_its_place(graph):
            yield self.declined(fixed, *MAY_ALIAS)
            return
        with host_sync.keeping_callers_work_finished(graph):
            yield from self._merge(graph, packs, cats, shared)

    def _merge(
        self,
        graph: fx.Graph,
        packs: list[list[Transfer]],
        cats: dict[fx.Node, list[Transfer]],
        shared: set[fx.Node],
    ) -> Iterator[Remark]:
        groups = [*packs, *cats.values()]
        reorder(graph, _with_groups_together(graph, groups))
        owners, sizes = storage_owners(graph), SizeNodes(graph)
        sources = (owners[t.source] for group in groups for t in group if t.direction == "upload")
        may_upload = host_sync.no_upload_is_awaited(graph) and all(s.op == "placeholder" for s in sources)
        for group in groups:
            what = f"{len(group)} {group[0].direction}s of {sum(t.nbytes for t in group):,} bytes"
            yield self.applied(group[0].node, f"merged {what} into one")
        with replacing_many(graph):
            for group in packs:
                pack(group, shared, sizes, self.inputs_are_ready, may_upload)
            for cat, uploads in cats.items():
                join(cat, uploads, self.inputs_are_ready, may_upload)

    def _joining_pays(self, cat: fx.Node, uploads: list[Transfer]) -> bool:
        seconds = time_to_join(self._rates, len(uploads), value_of(cat), dim_of(cat))
        return self._pays(uploads, seconds, time_to_launch(self._rates, launches_of(cat)))

    def _packing_pays(self, group: list[Transfer], shared: set[fx.Node]) -> bool:
        sections = Counter(section_of(transfer, shared) for transfer in group)
        seconds = self._rates.time_to_pack(len(group), sum(transfer.nbytes for transfer in group))
        seconds += time_for_sections(self._rates, [*sections.values()], [copied for _, copied in sections])
        return self._pays(group, seconds)

    def _pays(self, group: list[Transfer], seconds: float, spared: float = 0.0) -> bool:
        profile, blocking = self._rates, [transfer for transfer in group if not transfer.non_blocking]
        spared += (len(group) - 1) * profile.launch_time
        # Blocking uploads share one wait even if they are not packed.
        if group[0].direction == "download":
            spared += len(blocking[1:]) * (profile.launch_time + profile.copy_latency)
        # The one wait that is left records an event and waits for it.
        seconds += 2 * profile.launch_time if blocking else 0
        return len(group) > 1 and (self.always_coalesce or seconds * _LEAST_GAIN < spared)

    def _groups(self, segment: list[fx.Node]) -> Iterator[list[Transfer]]:
        depths = host_wait_depths(segment)
        downloads = (t for node in segment if (t := transfer_at(node)) and t.direction == "download")
        together: dict[Any, list[Transfer]] = defaultdict(list)
        for transfer in filter(self._can_join, (*ready_uploads(segment), *downloads)):
            # A download that follows another one's host wait cannot travel with it.
            together[transfer.direction, transfer.device, depths[transfer.node]].append(transfer)
        for transfers in together.values():
            totals = itertools.accumulate(transfer.nbytes for transfer in transfers)
            batches = (total // (self.max_coalesced_bytes + 1) for total in totals)
            for _, pairs in itertools.groupby(zip(batches, transfers, strict=True), operator.itemgetter(0)):
                yield [transfer for _, transfer in pairs]

    def _can_join(self, transfer: Transfer) -> bool:
        start, wait = transfer.node, transfer.wait
        if wait is None or transfer.on_copy_stream or is_packed(transfer.source):
            return False
        layout = compiled_layout(start)
        is_small = transfer.nbytes < self._rates.launch_time * self._rates.packed_bytes_per_second
        if not is_small or value_of(start).is_complex() or not (layout and layout.dense):
            return False
        if transfer.direction == "upload":
            return True
        # The host unpacks, so it must be waiting anyway, and its results are not pinned.
        is_returned = any(user.op == "output" for user in wait.users)
        return not transfer.pin and (
            not transfer.non_blocking or (transfer.is_host_awaited and not is_returned)
        )


def _with_groups_together(graph: fx.Graph, groups: list[list[Transfer]]) -> list[fx.Node]:
    """Each group gathers at the first of its copies, or earlier if another group needs one of them."""
    ungathered = {transfer.node: group for group in groups for transfer in group}

    def place(node: fx.Node, sequencer: Sequencer, ordered: list[fx.Node]) -> None:
        for needed in sequencer.needs(node):
            if group := ungathered.get(needed):
                for transfer in group:
                    del ungathered[transfer.node]
                # Whatever random ops the sources need come up with all the earlier ones.
                wanted = set(sequencer.needs(*(transfer.source for transfer in group)))
                last = max((index for index, n in enumerate(ordered) if n in wanted), default=-1)
                for first in (*ordered[: last + 1], *(t.source for t in group), *(t.node for t in group)):
                    place(first, sequencer, ordered)
            sequencer.place(needed)

    order = []
    for segment, barrier in segments(graph.nodes):
        sequencer = Sequencer(segment)
        ordered = [node for node in segment if effect_of(node) is Effect.ORDERED]
        for node in segment:
            place(node, sequencer, ordered)
        order += [*sequencer.order, barrier]
    return order
