"""Orders a post-grad graph so that each wait comes as late as its readers allow."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from torch import fx

from fxpasses.analysis.cost.fusion import is_library_call
from fxpasses.analysis.cost.op_costs import Costs
from fxpasses.analysis.dialect import Start, Wait
from fxpasses.analysis.graph.aliases import inputs_that_may_alias_a_written_one, storage_owners
from fxpasses.analysis.graph.effects import Effect, effect_of, may_be_written_by
from fxpasses.analysis.graph.nodes import is_on_gpu, tensors_of
from fxpasses.analysis.graph.transfers import (
    Transfer,
    in_place_transfer_at,
    is_host_wait,
    is_wait,
    is_write_back,
    transfer_at,
)

from .torch_internals import static_inputs

# A key in `node.meta`: Inductor must keep this fused kernel between the copies' starts and waits.
HELD_IN_PLACE = "fxpasses_held_in_place"
MAY_ALIAS = (
    "no copy moves: this one reads an input that a later call could make an alias of one that is written to",
    "write to that input outside the compiled function",
)


def is_barrier(node: fx.Node) -> bool:
    return node.op == "output" or effect_of(node) in (Effect.MUTATES, Effect.UNKNOWN) or is_write_back(node)


def may_change_host_memory(node: fx.Node) -> bool:
    """The barriers that even the start of an upload cannot cross."""
    effect = effect_of(node)
    if effect is Effect.MUTATES:
        return not all(tensor.is_cuda for target in may_be_written_by(node) for tensor in tensors_of(target))
    return effect is Effect.UNKNOWN or node.op == "output"


def segments(
    nodes: Iterable[fx.Node], ends: Callable[[fx.Node], bool] = is_barrier
) -> Iterator[tuple[list[fx.Node], fx.Node]]:
    """Each run of nodes that may be reordered, with the barrier that ends it."""
    run: list[fx.Node] = []
    for node in nodes:
        if ends(node):
            yield run, node
            run = []
        else:
            run.append(node)


class Sequencer:
    """Builds a new order of one segment, in which a node may be asked for ahead of its turn."""

    def __init__(self, segment: list[fx.Node]) -> None:
        self.order: list[fx.Node] = []
        self.unplaced = {node: position for position, node in enumerate(segment)}

    def needs(self, *nodes: fx.Node) -> list[fx.Node]:
        """Those of the nodes and their ancestors that are unplaced, in order."""
        found = {node for node in nodes if node in self.unplaced}
        unvisited = list(found)
        while unvisited:
            new = [n for n in unvisited.pop().all_input_nodes if n in self.unplaced and n not in found]
            found.update(new)
            unvisited += new
        return sorted(found, key=self.unplaced.__getitem__)

    def place(self, node: fx.Node) -> None:
        for needed in self.needs(node):
            del self.unplaced[needed]
            self.order.append(needed)


def with_late_waits(graph: fx.Graph, costs: Costs | None = None) -> list[fx.Node]:
    """With costs, library calls that need no copy also move up to fill the time of an upload."""
    owners, order = storage_owners(graph, once_reinplaced=True), []
    # The waits that have passed a barrier, and for each storage those of them that hold it.
    # Under None are those of uploads.
    carried: dict[fx.Node, None] = {}
    holders: dict[fx.Node | None, list[fx.Node]] = defaultdict(list)
    for segment, barrier in segments(graph.nodes):
        passing = not may_change_host_memory(barrier)
        for node in _order_segment(segment, costs):
            if passing and is_wait(node) and _is_for_the_caller(node):
                carried[node] = None
                for operand in node.all_input_nodes:
                    holders[owners[operand]].append(node)
                holders[None] += [node] if is_on_gpu(node) else []
            else:
                order.append(node)
        written: list[fx.Node | None] = (
            [owners[target] for target in may_be_written_by(barrier)] if passing else []
        )
        # A download into an input stays behind the uploads before it, which may read the same memory.
        written += [None] if is_write_back(barrier) else []
        stopped = [wait for owner in written for wait in holders.pop(owner, ())] if passing else list(carried)
        order += [*(wait for wait in dict.fromkeys(stopped) if wait in carried), barrier]
        for wait in stopped:
            carried.pop(wait, None)
    return order


def _is_for_the_caller(wait: fx.Node) -> bool:
    """Such a wait may follow a GPU write to memory that its copy does not touch."""
    return all(user.op == "output" for user in wait.users)


def _order_segment(segment: list[fx.Node], costs: Costs | None) -> list[fx.Node]:
    sequencer, is_work = Sequencer(segment), costs.is_work if costs else is_library_call
    filler = _Filler(segment, sequencer, costs) if costs else None
    put_off: set[fx.Node] = set()
    for phase in _phases(segment):
        for node in phase:
            placed = len(sequencer.order)
            if is_work(node) and filler:
                filler.fill_before(node)
            if is_work(node) or not _can_be_put_off(node, sequencer):
                sequencer.place(node)
            elif node.target is not Start.op and not is_wait(node):
                put_off.add(node)
            for user in node.users:
                if _is_download(user):
                    sequencer.place(user)
            _catch_up(sequencer, placed, put_off)
        for node in sorted(phase, key=is_wait):
            sequencer.place(node)
    return sequencer.order


def _catch_up(sequencer: Sequencer, placed: int, put_off: set[fx.Node]) -> None:
    """Places what was put off only for the nodes from `placed` on, or it would hold their memory."""
    while placed < len(sequencer.order):
        for user in filter(put_off.__contains__, sequencer.order[placed].users):
            if not any(operand in sequencer.unplaced for operand in user.all_input_nodes):
                sequencer.place(user)
        placed += 1


def _phases(segment: list[fx.Node]) -> list[list[fx.Node]]:
    """The host queues all it can before it blocks."""
    depths = host_wait_depths(segment)
    phases: list[list[fx.Node]] = [[] for _ in range(max(depths.values(), default=0) + 1)]
    for node, depth in depths.items():
        phases[depth].append(node)
    return phases


def host_wait_depths(segment: list[fx.Node]) -> dict[fx.Node, int]:
    """How many times, one after another, the host must wait for a download before each node."""
    depths: dict[fx.Node, int] = {}
    ordered_depth = 0
    for node in segment:
        depth = max((depths.get(n, 0) for n in node.all_input_nodes), default=0)
        wait = Wait.match(node)
        if is_host_wait(node) or (wait and _is_download(wait.target, blocking=True)):
            depth += 1
        if effect_of(node) is Effect.ORDERED:
            depth = ordered_depth = max(depth, ordered_depth)
        depths[node] = depth
    return depths


def _is_download(node: fx.Node, blocking: bool = False) -> bool:
    transfer = transfer_at(node)
    return (
        transfer is not None and transfer.direction == "download" and not (blocking and transfer.non_blocking)
    )


def _can_be_put_off(node: fx.Node, sequencer: Sequencer) -> bool:
    if effect_of(node) is Effect.ORDERED or _is_download(node):
        return False
    return (
        node.target is Start.op or is_wait(node) or any(n in sequencer.unplaced for n in node.all_input_nodes)
    )


class _Filler:
    """Moves up the library calls that depend on no wait, while the uploads so far outlast the compute."""

    def __init__(self, segment: list[fx.Node], sequencer: Sequencer, costs: Costs) -> None:
        self._sequencer, self._costs = sequencer, costs
        held: set[fx.Node] = set()
        for node in segment:
            is_fixed = is_wait(node) or effect_of(node) is Effect.ORDERED
            if is_fixed or not held.isdisjoint(node.all_input_nodes):
                held.add(node)
        self._independent = deque(node for node in segment if node not in held and costs.is_work(node))
        self._uncovered = 0.0

    def fill_before(self, call: fx.Node) -> None:
        if not self._independent or call not in self._sequencer.unplaced:
            return
        transfers = filter(None, map(transfer_at, self._sequencer.needs(call)))
        self._uncovered += sum(self._costs.profile.copy_time(transfer.nbytes) for transfer in transfers)
        while self._uncovered > 0 and self._independent:
            other = self._independent.popleft()
            if other in self._sequencer.unplaced:
                self._sequencer.place(other)
                self._uncovered -= self._costs.kernel_time(other)
        self._uncovered -= self._costs.kernel_time(call)


def ready_uploads(segment: list[fx.Node]) -> Iterator[Transfer]:
    """Those whose source the host can make without waiting for anything."""
    held: set[fx.Node] = set()
    for node in segment:
        is_held = not held.isdisjoint(node.all_input_nodes)
        transfer = transfer_at(node)
        if transfer and transfer.direction == "upload" and transfer.wait and not is_held:
            yield transfer
        is_fixed = is_on_gpu(node) or is_wait(node) or effect_of(node) is Effect.ORDERED
        if is_held or (is_fixed and node.op == "call_function"):
            held.add(node)


def with_overwrites_after_reads(graph: fx.Graph) -> list[fx.Node]:
    """Inductor copies in place only if the old values have no later reader, yet it moves readers down."""
    owners = storage_owners(graph)
    order = []
    for segment, barrier in segments(graph.nodes, lambda n: is_barrier(n) and not in_place_transfer_at(n)):
        sequencer, readers = Sequencer(segment), defaultdict(list)
        for node in segment:
            for operand in node.all_input_nodes:
                readers[owners[operand]].append(node)
        for node in segment:
            if copy := in_place_transfer_at(node):
                targets = (operand for operand in node.all_input_nodes if operand is not copy.source)
                for reader in (
                    reader for target in targets if tensors_of(target) for reader in readers[owners[target]]
                ):
                    if all(effect_of(needed) is Effect.NONE for needed in sequencer.needs(reader)):
                        sequencer.place(reader)
            sequencer.place(node)
        order += [*sequencer.order, barrier]
    return order


def copy_that_must_keep_its_place(graph: fx.Graph) -> fx.Node | None:
    """One that reads an input which, on a later call, may share memory with another that the graph writes."""
    inputs = inputs_that_may_alias_a_written_one(graph, static_inputs(graph).__contains__)
    owners = storage_owners(graph) if inputs else {}
    copies = filter(None, map(transfer_at, graph.nodes)) if inputs else ()
    return next((copy.node for copy in copies if owners[copy.source] in inputs), None)
