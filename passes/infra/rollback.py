"""Verifies a graph after a pass, and puts it back as it was if the pass failed."""

import operator
from collections import Counter
from typing import Any

from torch import fx

from fxpasses.analysis.dialect import view_of
from fxpasses.analysis.graph.nodes import tensors_of, value_of
from fxpasses.analysis.graph.user_streams import annotated_stream, is_stamped_backward, uses_streams
from fxpasses.analysis.hazards.hazard import Hazard
from fxpasses.analysis.hazards.races import StreamAnalysis
from fxpasses.analysis.torch_internals import device_of, shape_env_of


class VerificationError(RuntimeError):
    """A pass left its graph broken, or added a guard or a hazard. `check` says which."""

    def __init__(self, message: str, check: str = "verification") -> None:
        super().__init__(message)
        self.check = check


class Snapshot:
    """A graph's nodes as they are now."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._nodes = [(n, n.name, n.op, n.target, n.args, n.kwargs, _copy_of_meta(n)) for n in graph.nodes]

    def added_nodes(self) -> list[fx.Node]:
        earlier = {node for node, *_ in self._nodes}
        return [node for node in self._graph.nodes if node not in earlier]

    def restore(self) -> None:
        """An added guard stays: later answers may rest on it, and it costs a recompile at worst."""
        graph = self._graph
        for node in graph.nodes:
            node.args, node.kwargs = (), {}
        for node in list(graph.nodes):
            node.users.clear()
            graph.erase_node(node)
        self._rebuilt_in(graph)

    def _rebuilt_in(self, graph: fx.Graph) -> fx.Graph:
        copies: dict[fx.Node, fx.Node] = {}
        for old, name, op, target, args, kwargs, meta in self._nodes:
            args, kwargs = fx.node.map_arg((args, kwargs), copies.__getitem__)
            with graph.inserting_before(graph._root):
                node = copies[old] = graph.create_node(op, target, args, kwargs, type_expr=old.type)
            node.name, node.meta = name, meta
        return graph


class Checkpoint(Snapshot):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self._calls = _calls_in(graph)
        self._inputs = _input_names(graph)
        self._shape_env = next(filter(None, (shape_env_of(value_of(node)) for node in graph.nodes)), None)
        self._guard_count = len(self._shape_env.guards) if self._shape_env else 0

    def verify(self) -> None:
        if self._shape_env and (added := self._shape_env.guards[self._guard_count :]):
            raise VerificationError(f"the pass added the guard {added[0].expr}", "guards")
        calls = _calls_in(self._graph)
        if len(calls) == len(self._calls) and all(map(operator.is_, calls, self._calls)):
            return
        self._graph.lint()
        if sorted(inputs := _input_names(self._graph)) == sorted(self._inputs) and inputs != self._inputs:
            raise VerificationError("the pass changed the order of the graph's inputs")
        # Most graphs have none, and then the old graph needs no analysis.
        if hazards := _hazards(self._graph):
            before = self._rebuilt_in(fx.Graph(self._graph.owning_module))
            if new := _counted(hazards) - _counted(_hazards(before)):
                added_hazard = next(hazard for hazard in hazards if hazard.kind in new)
                raise VerificationError(f"the pass added a {added_hazard}", "hazards")
        for view in filter(None, map(view_of, self._graph.nodes)):
            if fault := next(view.faults(), None):
                raise VerificationError(
                    f"the pass left a bad fxpasses::{view.name}, {view.node.name}: {fault}"
                )


def _copy_of_meta(node: fx.Node) -> dict[str, Any]:
    """A node's stream is among its custom notes, which a pass may change in place."""
    return node.meta | ({"custom": dict(node.meta["custom"])} if node.meta.get("custom") else {})


def _calls_in(graph: fx.Graph) -> list[object]:
    """The very same objects for as long as no call changes, moves or switches its stream."""
    return [
        part
        for node in graph.nodes
        for part in (node, node.op, node.target, node.args, node.kwargs, annotated_stream(node))
    ]


def _counted(hazards: list[Hazard]) -> Counter[str]:
    """A line that races with two copies is one fault, whether those share a stream or not."""
    return Counter(kind for kind, _ in {(hazard.kind, hazard.second) for hazard in hazards})


def _input_names(graph: fx.Graph) -> list[str]:
    return [node.name for node in graph.nodes if node.op == "placeholder"]


def _hazards(graph: fx.Graph) -> list[Hazard]:
    devices = {device_of(tensor) for node in graph.nodes for tensor in tensors_of(node)}
    hazards = StreamAnalysis(graph).hazards() if len(devices) > 1 or uses_streams(graph) else []
    if is_stamped_backward(graph):
        # Its streams have no waits yet: RecordStreams adds them, once the other passes are done.
        return [hazard for hazard in hazards if hazard.kind == "host-race"]
    return hazards
