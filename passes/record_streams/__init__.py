"""The pass that keeps a program's own streams safe."""

import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from fxpasses.analysis.dialect import KeepAlive, RecordStream, Sync
from fxpasses.analysis.graph.nodes import Stage, is_backward, tensor_of
from fxpasses.analysis.graph.user_streams import (
    annotated_stream,
    has_streams,
    is_stamped_backward,
    uses_streams,
)
from fxpasses.analysis.hazards.happens_before import HOST
from fxpasses.analysis.hazards.hazard import Hazard
from fxpasses.analysis.hazards.races import CrossStreamUse, Race, StreamAnalysis, describe
from fxpasses.analysis.torch_internals import current_stream_index
from fxpasses.passes.infra.base import Pass
from fxpasses.passes.infra.builders import insert, replace
from fxpasses.passes.infra.options import check_flag
from fxpasses.passes.infra.remarks import Remark
from fxpasses.passes.infra.torch_internals import let_inductor_clone_operands

from . import program_order
from .switching import switch_streams


class StreamRaceWarning(RuntimeWarning):
    """The program's own stream code lacks a wait. The compiled code has it, and `hazard` names both lines."""

    def __init__(self, hazard: Hazard) -> None:
        super().__init__(hazard)
        self.hazard = hazard

    def __str__(self) -> str:
        return (
            f"A wait is missing. fxpasses has added it, but uncompiled this code would race.\n{self.hazard}"
        )


@dataclass(frozen=True)
class RecordStreams(Pass):
    """Keeps a program's own stream code safe once it is compiled.

    A compiled graph frees a tensor at its last use, where eager often holds it longer. So a tensor
    that another stream uses is held until that stream is joined, or else recorded on it. A wait
    that is provably missing is added, with a warning.

    Args:
        insert_waits: Also add the waits that may be missing, and warn of none.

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
        let_inductor_clone_operands(graph)
        plan = program_order.plan_of(graph)
        if stage == "post_grad" and is_stamped_backward(graph):
            yield from self._enforce(graph, repair=True)
        elif stage == "post_grad" and plan:
            yield from self._enforce(graph, repair=plan.repair)
        elif not plan and program_order.has_work(graph):
            yield from self._check(graph, stage)

    def _check(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        def is_repaired(race: Race) -> bool:
            return race.is_proved or self.insert_waits

        analysis = StreamAnalysis(graph, is_repaired=is_repaired)
        for race in analysis.races:
            assert race.second.node is not None
            if not is_repaired(race):
                yield self.declined(race.second.node, f"a possible {race.hazard}")
                continue
            _insert_wait(race)
            yield self.applied(race.second.node, f"added a wait for {describe(race.first.lane)}")
            if not self.insert_waits:
                warnings.warn(StreamRaceWarning(race.hazard), stacklevel=1)
        if any(map(is_repaired, analysis.races)):
            analysis = StreamAnalysis(graph)
        uses = [
            each
            for each in analysis.cross_stream_uses()
            if not each.join or each.storage.node.op != "placeholder"
        ]
        yield from self._secure(uses)
        yield from self._restate_records(graph, analysis)
        if stage == "pre_grad" and program_order.will_run_after_autograd(self.name):
            program_order.note_program_order(graph, repair=not any(race.is_proved for race in analysis.races))
        elif current_stream_index() is None and (
            first := next((n for n in graph.nodes if annotated_stream(n) is not None), None)
        ):
            advice = "run this pass after autograd too, as the backend and register() do"
            yield self.declined(first, f"this torch's Inductor ignores `with stream:`; {advice}")

    def _enforce(self, graph: fx.Graph, repair: bool) -> Iterator[Remark]:
        has_late_write_back = program_order.restore_program_order(graph)
        # The program had none of these races: they come from making its in-place ops functional.
        races = StreamAnalysis(graph, is_repaired=lambda race: True).races if repair else []
        for race in races:
            _insert_wait(race)
        if races or has_late_write_back or is_backward(graph):
            program_order.join_all(graph)
        analysis = StreamAnalysis(graph)
        uses = list(analysis.cross_stream_uses(trust_blocking_ops=False))
        if is_backward(graph):
            # Holding what other streams use until its one join would keep all the activations.
            uses = [each._replace(join=None) for each in uses]
        yield from self._secure(uses)
        program_order.hand_results_to_the_caller(graph, analysis)
        if first := switch_streams(graph):
            stock = (
                "ignores `with stream:`" if current_stream_index() is None else "may reorder work on streams"
            )
            yield self.applied(
                first, f"this torch's Inductor {stock}, so the pass switches streams and keeps the order"
            )

    def _secure(self, uses: list[CrossStreamUse]) -> Iterator[Remark]:
        # Of several holds on one tensor, the last is enough.
        held = {
            each.storage.node: each
            for each in sorted((x for x in uses if x.join), key=operator.attrgetter("join"))
        }
        for storage, use, join in (*held.values(), *(each for each in uses if not each.join)):
            assert use.node is not None
            tensor, user = storage.node, describe(use.lane)
            if join:
                insert(KeepAlive(tensor), before=join.next, like=join)
                yield self.applied(use.node, f"kept {tensor.name} alive until {user} is joined")
            else:
                end = storage.last_holder if storage.last_holder.op == "output" else storage.last_holder.next
                insert(RecordStream(tensor, use.lane), before=end, like=use.node)
                storage.recorded_on.add(use.lane)
                yield self.applied(use.node, f"recorded {tensor.name} on {user}")

    def _restate_records(self, graph: fx.Graph, analysis: StreamAnalysis) -> Iterator[Remark]:
        """As our op, which keeps the buffer from Inductor's reuse."""
        for node in [node for node in graph.nodes if node.target is not RecordStream.op]:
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
            replace(node, insert(RecordStream(tensor, stream), before=node))


def _insert_wait(race: Race) -> None:
    waiter, waited = race.second.lane, race.first.lane
    call = Sync("synchronize", waited) if waiter == HOST else Sync("wait_stream", waiter, waited)
    assert race.second.node is not None
    insert(call, before=race.second.node)
