"""Plays a post-grad graph against the cost model. All host sources have the speed of pinned ones."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import fx

from .cost import Costs
from .nodes import argument, op_name, value_of
from .transfers import FINISH_UPLOADS, PACK, WAITS, hinted_bytes, is_host_wait, transfer_at

Stream = Literal["compute", "upload", "download"]


@dataclass(frozen=True)
class Span:
    node: fx.Node
    kind: Literal["kernel", "upload", "download"]
    stream: Stream
    start: float
    end: float


class Timeline:
    """Modelled times in seconds. With `is_pageable`, leading uploads need no promise to run ahead."""

    def __init__(self, nodes: Iterable[fx.Node], costs: Costs, is_pageable: bool = False) -> None:
        self._is_pageable = is_pageable
        self.spans: list[Span] = []
        self.host = 0.0
        self.free_at: dict[Stream, float] = defaultdict(float)
        self._costs = costs
        self._arrivals: dict[fx.Node, float] = {}
        for node in nodes:
            self.play(node)

    @property
    def total(self) -> float:
        return max([self.host, *self.free_at.values()])

    def busy(self, *kinds: str) -> float:
        return sum(span.end - span.start for span in self.spans if span.kind in kinds)

    def play(self, node: fx.Node) -> None:
        profile, name = self._costs.profile, op_name(node)
        if transfer := transfer_at(node):
            aside = transfer.on_copy_stream
            self.host += profile.copy_stream_time if aside else profile.launch_time
            stream: Stream = transfer.direction if aside else "compute"
            is_ahead = transfer.runs_ahead or (self._is_pageable and bool(argument(node, 7, "lead")))
            end = self._queue(node, transfer.direction, stream, profile.copy_time(transfer.nbytes), is_ahead)
            self._arrivals[node] = end
            if not aside and not transfer.non_blocking:
                self.host = end
        elif name in WAITS:
            arrival = self._arrivals.get(argument(node, 0, "target"), self.free_at["compute"])
            if is_host_wait(node):
                self.host = max(self.host, arrival)
            else:
                self.free_at["compute"] = max(self.free_at["compute"], arrival)
        elif name == PACK:
            self.host += profile.time_to_pack(len(argument(node, 0, "sources")), hinted_bytes(value_of(node)))
        elif name == FINISH_UPLOADS:
            self.host = max(self.host, self.free_at["upload"])
        elif duration := self._costs.kernel_time(node):
            self.host += profile.launch_time
            self._queue(node, "kernel", "compute", duration)

    def _queue(
        self,
        node: fx.Node,
        kind: Literal["kernel", "upload", "download"],
        stream: Stream,
        duration: float,
        is_ahead: bool = False,
    ) -> float:
        # A copy stream first waits for the work queued so far on the compute stream.
        start = max(self.host, self.free_at[stream], 0.0 if is_ahead else self.free_at["compute"])
        self.free_at[stream] = start + duration
        self.spans.append(Span(node, kind, stream, start, start + duration))
        return start + duration


def seconds_per_call(nodes: list[fx.Node], costs: Costs) -> float:
    """What a second call adds, when it is queued right behind the first."""
    timeline = Timeline(nodes, costs, is_pageable=True)
    first = timeline.total
    for node in nodes:
        timeline.play(node)
    return timeline.total - first
