import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from fxpasses.analysis.happens_before import HOST
from fxpasses.analysis.nodes import Stage, is_backward, tensor_of
from fxpasses.analysis.races import Loan, Race, StreamAnalysis, describe
from fxpasses.analysis.torch_internals import current_stream_index
from fxpasses.analysis.user_streams import annotated_stream, has_streams, uses_streams

from . import ops, stream_order
from .base import Pass
from .editing import insert_call, replace
from .options import check_flag
from .remarks import Remark


class StreamRaceWarning(RuntimeWarning):
    pass


@dataclass(frozen=True)
class RecordStreams(Pass):
    """Keeps a program's own stream code safe once it is compiled.

    A compiled graph frees a tensor at its last use, where eager often holds it longer. So a tensor
    that another stream uses is held until that stream is joined, or else recorded on it. A missing
    wait gets a warning, or with `insert_waits` the wait.

    >>> import torch, fxpasses
    >>> from fxpasses.testing import capture, op_names
    >>> def prefetch(x, side):
    ...     doubled = x * 2
    ...     side.wait_stream(torch.cuda.current_stream())
    ...     with torch.cuda.stream(side):
    ...         return doubled.sin()
    >>> with fxpasses.virtual_gpu():
    ...     module = capture(prefetch, torch.ones(4, device="cuda"), torch.cuda.Stream())
    >>> _ = RecordStreams()(module)
    >>> op_names(module).count("fxpasses::record_stream")
    1
    """

    insert_waits: bool = False

    def __post_init__(self) -> None:
        check_flag(self, "insert_waits")

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if not uses_streams(graph):
            return
        plan = stream_order.plan_of(graph)
        if stage == "post_grad" and stream_order.is_stamped_backward(graph):
            yield from self._enforce(graph, repair=True)
        elif stage == "post_grad" and plan:
            yield from self._enforce(graph, repair=bool(plan.args[1]))
        elif not plan and stream_order.has_work(graph):
            yield from self._check(graph, stage)

    def _check(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        analysis = StreamAnalysis(graph, assume_repairs=self.insert_waits)
        for race in analysis.races:
            assert race.second.node is not None
            if self.insert_waits:
                _insert_wait(race)
                yield self.applied(race.second.node, f"added a wait for {describe(race.first.lane)}")
            else:
                yield self.declined(
                    race.second.node, f"{'a' if race.is_proved else 'a possible'} {race.hazard}"
                )
                if race.is_proved:
                    advice = "RecordStreams(insert_waits=True) or the option fxpasses.insert_waits adds it."
                    warnings.warn(
                        f"A wait is missing. {advice}\n{race.hazard}", StreamRaceWarning, stacklevel=1
                    )
        if self.insert_waits and analysis.races:
            analysis = StreamAnalysis(graph)
        loans = [loan for loan in analysis.loans() if not loan.join or loan.storage.node.op != "placeholder"]
        yield from self._secure(loans)
        yield from self._restate_records(graph, analysis)
        if stage == "pre_grad" and stream_order.will_run_after_autograd(self.name):
            stream_order.note_program_order(graph, repair=not any(race.is_proved for race in analysis.races))
        elif current_stream_index() is None and (
            first := next((n for n in graph.nodes if annotated_stream(n) is not None), None)
        ):
            advice = "run this pass after autograd too, as the backend and register() do"
            yield self.declined(first, f"this torch's Inductor ignores `with stream:`; {advice}")

    def _enforce(self, graph: fx.Graph, repair: bool) -> Iterator[Remark]:
        has_late_write_back = stream_order.restore_program_order(graph)
        # The program had none of these races: they come from making its in-place ops functional.
        races = StreamAnalysis(graph, assume_repairs=True).races if repair else []
        for race in races:
            _insert_wait(race)
        if races or has_late_write_back or is_backward(graph):
            stream_order.join_all(graph)
        analysis = StreamAnalysis(graph)
        loans = list(analysis.loans(trust_blocking_ops=False))
        if is_backward(graph):
            # Holding what it lends until its one join would keep all the activations.
            loans = [loan._replace(join=None) for loan in loans]
        yield from self._secure(loans)
        stream_order.hand_results_to_the_caller(graph, analysis)
        if first := stream_order.switch_streams(graph):
            stock = (
                "ignores `with stream:`" if current_stream_index() is None else "may reorder work on streams"
            )
            yield self.applied(
                first, f"this torch's Inductor {stock}, so the pass switches streams and keeps the order"
            )

    def _secure(self, loans: list[Loan]) -> Iterator[Remark]:
        # Of several holds on one tensor, the last is enough.
        held = {
            loan.storage.node: loan
            for loan in sorted((x for x in loans if x.join), key=operator.attrgetter("join"))
        }
        for storage, use, join in (*held.values(), *(loan for loan in loans if not loan.join)):
            assert use.node is not None
            tensor, user = storage.node, describe(use.lane)
            if join:
                insert_call(ops.keep_alive, tensor, before=join.next, like=join)
                yield self.applied(use.node, f"kept {tensor.name} alive until {user} is joined")
            else:
                end = storage.last_holder if storage.last_holder.op == "output" else storage.last_holder.next
                insert_call(ops.record_stream, tensor, use.lane, before=end, like=use.node)
                storage.recorded_on.add(use.lane)
                yield self.applied(use.node, f"recorded {tensor.name} on {user}")

    def _restate_records(self, graph: fx.Graph, analysis: StreamAnalysis) -> Iterator[Remark]:
        """As our op, which keeps the buffer from Inductor's reuse."""
        for node in [node for node in graph.nodes if node.target is not ops.record_stream]:
            if not (record := analysis.streams.recorded_at(node)):
                continue
            tensor, stream = record
            storage, value = analysis.storage_of(tensor), tensor_of(tensor)
            if storage is None or value is None or not has_streams(value):
                yield self.applied(node, "dropped the record of a tensor whose device has no streams")
                graph.erase_node(node)
                continue
            is_local = storage.node.op != "placeholder"
            if is_local and analysis.streams.lane(stream) == storage.lane:
                yield self.declined(
                    node, "this record does nothing: that stream allocated the tensor", "remove it"
                )
            elif (
                is_local
                and storage.last_holder.op != "output"
                and analysis.streams.lane(stream) not in storage.last_uses
            ):
                yield self.declined(
                    node,
                    "this record does nothing: that stream never uses the tensor",
                    "record the stream that does",
                )
            replace(node, insert_call(ops.record_stream, tensor, stream, before=node))


def _insert_wait(race: Race) -> None:
    waiter, waited = race.second.lane, race.first.lane
    call = ("synchronize", waited, None) if waiter == HOST else ("wait_stream", waiter, waited)
    assert race.second.node is not None
    insert_call(ops.sync, *call, before=race.second.node)
