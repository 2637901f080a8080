import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx

from fxpasses.analysis.aliases import possibly_written, storage_owners
from fxpasses.analysis.effects import Effect, effect_of
from fxpasses.analysis.nodes import Stage, op_name, value_of
from fxpasses.analysis.profile import DeviceProfile
from fxpasses.analysis.strides import compiled_layout
from fxpasses.analysis.transfers import PACK, START, Transfer, in_place_transfer_at, transfer_at
from fxpasses.analysis.user_streams import uses_streams

from . import ops
from .base import Pass
from .editing import SizeNodes, insert_call, insert_item, reorder, replace
from .options import check_bytes, check_flag, check_profile
from .ordering import Sequencer, host_wait_depths, segments
from .prefetching import ready_uploads
from .remarks import Remark
from .torch_internals import inductor_config

aten = torch.ops.aten


@dataclass(frozen=True)
class CoalesceTransfers(Pass):
    """Sends small tensors that travel together as one copy, through one pinned staging buffer.

    Each copy costs the host more time than its few kilobytes take on the link. The readers get
    aligned views of the buffer; a result that leaves the graph or is written to gets storage of its own.

    >>> from fxpasses.passes import LowerTransfers
    >>> from fxpasses.testing import capture, op_names
    >>> def total(features): return sum(feature.cuda().sum() for feature in features)
    >>> module = capture(total, [torch.ones(8) for _ in range(50)], stage="post_grad")
    >>> _ = LowerTransfers()(module), CoalesceTransfers()(module)
    >>> [name.removeprefix("fxpasses::") for name in op_names(module) if "fxpasses" in name]
    ['pack', 'start_transfer', 'wait_transfer', 'unpack']
    """

    max_coalesced_bytes: int = 2**26
    inputs_are_ready: bool = False
    profile: DeviceProfile = DeviceProfile()  # noqa: RUF009
    always_coalesce: bool = False

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        check_bytes(self, "max_coalesced_bytes")
        check_flag(self, "inputs_are_ready")
        check_flag(self, "always_coalesce")
        check_profile(self)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if uses_streams(graph) or inductor_config.cpp_wrapper:
            return
        groups = [group for segment, _ in segments(graph.nodes) for group in self._groups(segment)]
        worthwhile = []
        for group in groups:
            packing = self.profile.time_to_pack(len(group), sum(transfer.nbytes for transfer in group))
            if len(group) > 1 and (
                self.always_coalesce or packing < (len(group) - 1) * self.profile.launch_time
            ):
                worthwhile.append(group)
            elif len(group) > 1:
                yield self.declined(
                    group[0].node,
                    f"packing {len(group)} small copies would not pay",
                    "stack them on the host, or set always_coalesce",
                )
        worthwhile = _without_needed_host_waits(graph, worthwhile)
        if not worthwhile:
            return
        reorder(graph, _with_groups_together(graph, worthwhile))
        shared, sizes = _only_read(graph), SizeNodes(graph)
        for group in worthwhile:
            nbytes = sum(transfer.nbytes for transfer in group)
            yield self.applied(
                group[0].node, f"merged {len(group)} {group[0].direction}s of {nbytes:,} bytes into one"
            )
            _merge(group, shared, sizes, self.inputs_are_ready)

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
        if (
            op_name(start) != START
            or wait is None
            or transfer.on_copy_stream
            or op_name(transfer.source) == PACK
        ):
            return False
        layout = compiled_layout(start)
        is_small = transfer.nbytes < self.profile.launch_time * self.profile.packed_bytes_per_second
        if not is_small or value_of(start).is_complex() or not (layout and layout.dense):
            return False
        if transfer.direction == "upload":
            return True
        # The host unpacks, so it must be waiting anyway, and its results are not pinned.
        is_returned = any(user.op == "output" for user in wait.users)
        return not start.args[3] and (
            not transfer.non_blocking or (transfer.is_host_awaited and not is_returned)
        )


def _without_needed_host_waits(graph: fx.Graph, groups: list[list[Transfer]]) -> list[list[Transfer]]:
    """The host's wait for an upload stands for all earlier async copies, and only packed ones need none."""
    packed = {transfer.node for group in groups for transfer in group}
    copies = (transfer_at(node) or in_place_transfer_at(node) for node in graph.nodes if node not in packed)
    if not any(copy and copy.non_blocking for copy in copies):
        return groups
    kept = ([t for t in group if t.direction == "download" or not t.is_host_awaited] for group in groups)
    return [group for group in kept if len(group) > 1]


def _with_groups_together(graph: fx.Graph, groups: list[list[Transfer]]) -> list[fx.Node]:
    """Each group gathers at the first of its copies, or earlier if another group needs one of them."""
    ungathered = {transfer.node: group for group in groups for transfer in group}

    def place(node: fx.Node, sequencer: Sequencer, ordered: list[fx.Node]) -> None:
        for needed in sequencer.needs(node):
            if group := ungathered.get(needed):
                for transfer in group:
                    del ungathered[transfer.node]
                # Whatever random ops the sources need come up with all the earlier ones.
                wanted = {n for transfer in group for n in sequencer.needs(transfer.source)}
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


def _only_read(graph: fx.Graph) -> set[fx.Node]:
    """The owners of the storages that stay in the graph, and that nothing may write to."""
    owners = storage_owners(graph)
    returned = {owners[result] for result in graph.output_node().all_input_nodes}
    return set(owners.values()) - returned - possibly_written(graph, owners)


def _merge(group: list[Transfer], shared: set[fx.Node], sizes: SizeNodes, are_ready: bool) -> None:
    def section(transfer: Transfer) -> tuple[str, bool]:
        return str(value_of(transfer.node).dtype).removeprefix("torch."), transfer.node not in shared

    first, device = min(transfer.node for transfer in group), group[0].device
    is_download = group[0].direction == "download"
    # Looked up again, since an earlier merge may have replaced a source.
    group = sorted(filter(None, (transfer_at(transfer.node) for transfer in group)), key=section)
    kinds, counts = zip(
        *((kind, len(list(members))) for kind, members in itertools.groupby(group, section)), strict=True
    )
    dtypes, copied = map(list, zip(*kinds, strict=True))

    orders = [layout.memory_order[::-1] for transfer in group if (layout := compiled_layout(transfer.node))]
    flat = [_flattened(transfer.source, order, first) for transfer, order in zip(group, orders, strict=True)]
    lengths = [sizes.of(source, 0, before=first) for source in flat]
    packed = insert_call(ops.pack, flat, list(counts), device, are_ready, before=first)
    target = value_of(first).device
    start = insert_call(ops.start_transfer, packed, target, True, False, False, 0, before=first)
    wait = insert_call(ops.wait_transfer, start, packed, is_download, before=first)
    parts = insert_call(ops.unpack, wait, lengths, list(counts), dtypes, copied, before=first)
    results = []
    for index, (transfer, order) in enumerate(zip(group, orders, strict=True)):
        result = insert_item(parts, index, before=first, like=transfer.node)
        result = insert_call(
            aten.as_strided.default, result, [lengths[index]], [1], before=first, like=transfer.node
        )
        if len(order) != 1:
            shape = [sizes.of(transfer.source, dim, before=first) for dim in order]
            result = insert_call(aten.reshape.default, result, shape, before=first, like=transfer.node)
        if order != sorted(order):
            inverse = sorted(range(len(order)), key=order.__getitem__)
            result = insert_call(aten.permute.default, result, inverse, before=first, like=transfer.node)
        results.append(result)
    for transfer, result in zip(group, results, strict=True):
        assert transfer.wait is not None
        replace(transfer.wait, result)
        transfer.node.graph.erase_node(transfer.node)


def _flattened(source: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    """In the order of the result's memory, which costs nothing if the source is dense."""
    if order != sorted(order):
        source = insert_call(aten.permute.default, source, order, before=before)
    return source if len(order) == 1 else insert_call(aten.reshape.default, source, [-1], before=before)
