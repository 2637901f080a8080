"""Finds the races and the early frees in a graph, for all its shapes at once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from fxpasses.analysis.dialect import Join, Pack, UnsplitTransfer, handles
from fxpasses.analysis.dialect.handles import current
from fxpasses.analysis.graph.aliases import storage_owners
from fxpasses.analysis.graph.nodes import graph_of, op_name, tensor_of, tensors_of
from fxpasses.analysis.graph.source_lines import SourceLine, source_line
from fxpasses.analysis.graph.transfers import overwritten_by_transfers, transfer_at
from fxpasses.analysis.graph.user_streams import Streams, has_streams
from fxpasses.analysis.shapes.overlap import overlaps, view_key
from fxpasses.analysis.torch_internals import device_of

from .accesses import Access, data_operands, only_allocates
from .blocking import blocks_in_eager
from .happens_before import HOST, HappensBefore, Step
from .hazard import Hazard, HazardKind, host_wait_fix, record_fix, wait_fix


class Race(NamedTuple):
    kind: HazardKind
    first: Step
    second: Step
    # False where it rests on symbolic views that may or may not overlap, or on an input being pinned.
    is_proved: bool

    @property
    def hazard(self) -> Hazard:
        waited = describe(self.first.lane)
        fix = (
            host_wait_fix(waited)
            if self.second.lane == HOST
            else wait_fix(describe(self.second.lane), waited)
        )
        return Hazard(self.kind, _line(self.first), _line(self.second), fix)


class CrossStreamUse(NamedTuple):
    """A use of memory by another stream than the one that allocated it, and will get it back."""

    storage: "Storage"
    last_use: Step
    # Where the allocating stream, or the host, first knows that this use is over.
    join: fx.Node | None


@dataclass
class Storage:
    node: fx.Node
    # None for host memory.
    lane: str | None
    # The allocating stream's work at the allocation, which may have used the same bytes.
    inherited: Step | None
    # The last node that holds it: a compiled graph frees a tensor there.
    last_holder: fx.Node
    recorded_on: set[str] = field(default_factory=set)
    last_uses: dict[str, Step] = field(default_factory=dict)
    # For each lane's reads, or its writes: the latest step on each view, oldest first.
    histories: dict[tuple[str, bool], dict[Any, tuple[torch.Tensor, Step]]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    def remember(self, access: Access, step: Step) -> None:
        history, key = self.histories[step.lane, access.is_write], view_key(access.view)
        history.pop(key, None)
        history[key] = (access.view, step)
        self.last_uses[step.lane] = step


class StreamAnalysis:
    """Finds a graph's races. One that `is_repaired` is taken as mended by a wait before its second node.

    Inputs count as ready on every stream, and as owned by the caller's.
    """

    def __init__(self, graph: fx.Graph, *, is_repaired: Callable[[Race], bool] = lambda race: False) -> None:
        self.streams = Streams(graph)
        self.order = HappensBefore(self.streams)
        self.races: list[Race] = []
        self._is_repaired = is_repaired
        self._owners = storage_owners(graph)
        self._storages: dict[fx.Node, Storage] = {}
        for node in graph.nodes:
            self._play(node)

    def storage_of(self, node: fx.Node) -> Storage | None:
        return self._storages.get(self._owners[node])

    def cross_stream_uses(self, *, trust_blocking_ops: bool = True) -> Iterator[CrossStreamUse]:
        """Those that no record covers, and that may still run when the graph lets go of the memory.

        Without trust, the `synchronize` after a blocking op is the join: Inductor may drop that op, or
        have it fill its operand, whose memory then lives on in the result.
        """
        for storage in self._storages.values():
            for lane, step in storage.last_uses.items():
                if storage.lane and lane not in (storage.lane, HOST, *storage.recorded_on):
                    joins = [self.order.first_after(step, waiter) for waiter in (storage.lane, HOST)]
                    join = min((later.node for later in joins if later and later.node), default=None)
                    if join and not trust_blocking_ops and blocks_in_eager(join):
                        join = self._next_synchronize(join)
                    if join is None or join > storage.last_holder:
                        yield CrossStreamUse(storage, step, join)

    def hazards(self) -> list[Hazard]:
        return list(dict.fromkeys(hazard for hazard, _ in self.hazards_with_nodes()))

    def hazards_with_nodes(self) -> Iterator[tuple[Hazard, tuple[fx.Node | None, ...]]]:
        yield from ((race.hazard, (race.first.node, race.second.node)) for race in self.races)
        for storage, step, _ in self.cross_stream_uses():
            fix = record_fix(describe(step.lane), describe(str(storage.lane)))
            # The caller decides when an input or a result goes, but cannot know of our copy streams.
            is_callers = storage.node.op in ("placeholder", "get_attr") or storage.last_holder.op == "output"
            if not is_callers or handles.parse(step.lane).kind == "own":
                yield (
                    Hazard("use-after-free", _line(step), source_line(storage.last_holder), fix),
                    (step.node,),
                )

    def _next_synchronize(self, node: fx.Node) -> fx.Node | None:
        while (node := node.next).op != "output":
            if (sync := self.streams.sync_at(node)) and sync.method == "synchronize":
                return node
        return None

    def _play(self, node: fx.Node) -> None:
        for result in (node, *(node.users if tensor_of(node) is None and node.op != "output" else ())):
            is_unpacked = result is node or result.target is operator.getitem
            if is_unpacked and self._owners[result] is result and result not in self._storages:
                self._allocate(result, node)
        for operand in data_operands(node):
            if storage := self.storage_of(operand):
                storage.last_holder = node
        if (record := self.streams.recorded_at(node)) and (storage := self.storage_of(record[0])):
            storage.recorded_on.add(self.streams.lane(record[1]))
        step, accesses = self.order.begin(node)
        if step:
            for access in accesses:
                self._check(access, step)
            if (last := self.order.finish(step, accesses)) is not step:
                for access in accesses:
                    if has_streams(access.view) and (storage := self.storage_of(access.node)):
                        storage.remember(access, last)

    def _allocate(self, node: fx.Node, maker: fx.Node) -> None:
        lane, result = None, tensor_of(node)
        if result is None:
            return
        if has_streams(result):
            device, is_input = device_of(result), node.op in ("placeholder", "get_attr")
            lane = current(device) if is_input else self.order.lane_at(maker, device)
        inherited = self.order.latest(lane) if lane and only_allocates(node) else None
        self._storages[node] = Storage(node, lane, inherited, node)

    def _check(self, access: Access, step: Step) -> None:
        storage = self.storage_of(access.node)
        if storage is None or (storage.lane is None and not _may_be_pinned(storage.node)):
            return
        for (_, wrote), history in storage.histories.items():
            for view, earlier in reversed(history.values()) if wrote or access.is_write else ():
                if step.follows(earlier) or (step.lane == HOST and _is_waited_for(earlier, storage)):
                    break  # and so all earlier ones
                if (verdict := overlaps(view, access.view)) is not False:
                    kind: HazardKind = "host-race" if step.lane == HOST else "race"
                    is_pinned_input = storage.lane is None and storage.node.op == "placeholder"
                    self._report(Race(kind, earlier, step, bool(verdict) and not is_pinned_input))
                    break
        if access.is_write and storage.inherited and not step.follows(storage.inherited):
            self._report(Race("use-after-free", storage.inherited, step, True))
        storage.remember(access, step)

    def _report(self, race: Race) -> None:
        self.races.append(race)
        if self._is_repaired(race):
            self.order.order([self.order.latest(race.first.lane)], race.second)


def find_hazards(graph: fx.Graph | fx.GraphModule) -> list[Hazard]:
    """Finds the races and early frees of a graph without running it.

    Each tensor counts as freed after its last use, host inputs as pinned, and symbolic views as overlapping
    unless they are proved apart.

    Args:
        graph: A Dynamo or ATen graph, with fake values.

    >>> from fxpasses.testing import capture
    >>> def total(h): return h.cuda().to("cpu", non_blocking=True).sum()
    >>> [hazard.kind for hazard in find_hazards(capture(total, torch.ones(4)))]
    ['host-race']
    """
    return StreamAnalysis(graph_of(graph)).hazards()


def describe(lane: str) -> str:
    if lane == HOST:
        return lane
    kind, device, name = handles.parse(lane)
    return {"current": f"the current stream of {device}", "user": f"side stream {name}"}.get(kind, lane)


def _line(step: Step) -> SourceLine:
    return source_line(step.node) if step.node else SourceLine("<work queued before the graph>", 0)


def _is_waited_for(step: Step, storage: Storage) -> bool:
    """The result of a `transfer` that is not yet split gets its host wait when it is lowered."""
    return step.node is storage.node and storage.node.target is UnsplitTransfer.op


def _may_be_pinned(node: fx.Node) -> bool:
    """A stream is done with pageable memory when the call returns."""
    node = overwritten_by_transfers(node) or node
    is_input = node.op in ("placeholder", "get_attr")
    is_download = any(
        has_streams(tensor) for operand in node.all_input_nodes for tensor in tensors_of(operand)
    )
    is_pinning = (
        op_name(node).endswith("pin_memory")
        or node.target in (UnsplitTransfer.op, Pack.op, Join.op)
        or transfer_at(node) is not None
    )
    return is_input or is_download or is_pinning or bool(node.kwargs.get("pin_memory"))
