"""The pass that runs a graph a chunk of rows at a time, in the calls that would not fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.chunks.axes import packet_of
from fxpasses.analysis.chunks.program import example_sizes, obstacle_in, size_sources
from fxpasses.analysis.chunks.schedule import Loop, Schedule
from fxpasses.analysis.cost.cards import load_card
from fxpasses.analysis.cost.memory import peak_memory
from fxpasses.analysis.graph.effects import Effect
from fxpasses.analysis.graph.nodes import Stage, gpus_of, tensors_of
from fxpasses.analysis.graph.transfers import hinted_bytes
from fxpasses.runtime.other_ways import LEAST_SHARE, allowed_bytes, chunked

from .inductor.other_ways import add_ways, is_being_compiled, ways_of
from .infra.base import Pass
from .infra.options import check_bytes
from .infra.remarks import Remark

# A result of this share of the peak is worth a remark if it must be made whole.
_LARGE_SHARE = 1 / 8


@dataclass(frozen=True)
class ChunkActivations(Pass):
    """Gives a graph a second way to run, in which stretches with independent rows go a chunk at a time.

    Each call compares its peak with the room on the GPU, and runs stock's code if that fits.

    Args:
        max_activation_bytes: A call whose peak passes this runs in chunks even if there is room.

    >>> import torch
    >>> from fxpasses.testing import capture
    >>> def mlp(x, up, down): return (x @ up).relu() @ down
    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     inputs = [torch.ones(size, device="cuda") for size in [(512, 8), (8, 64), (64, 8)]]
    ...     module = capture(mlp, *inputs, stage="post_grad")
    >>> print(ChunkActivations(2**15)(module)[-1].message)
    in chunks, the peak of 147,456 bytes falls to about 24,704
    """

    max_activation_bytes: int | None = None

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def __post_init__(self) -> None:
        if self.max_activation_bytes is not None:
            check_bytes(self, "max_activation_bytes")

    def may_change(self, graph: fx.Graph) -> bool:
        if (gpu := _gpu_of(graph)) is None or ((ways := ways_of(graph)) and ways.peak is not None):
            return False
        made = (tensor for node in graph.nodes if node.op == "call_function" for tensor in tensors_of(node))
        return _may_grow(graph) or sum(map(hinted_bytes, made)) > self._bytes_that_fit(gpu, LEAST_SHARE)

    def _bytes_that_fit(self, gpu: torch.device, share: float) -> float:
        is_there = torch.cuda.is_available() and gpu.index < torch.cuda.device_count()
        room = share * (allowed_bytes(gpu) if is_there else load_card().total_memory)
        return room if self.max_activation_bytes is None else min(room, self.max_activation_bytes)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        if not self.may_change(graph) or (gpu := _gpu_of(graph)) is None:
            return
        peak = peak_memory(graph)
        is_large = peak.example_bytes > self._bytes_that_fit(gpu, 1 / 2)
        is_worth_a_look = _may_grow(graph) or peak.example_bytes > self._bytes_that_fit(gpu, LEAST_SHARE)
        if not (is_large or (is_worth_a_look and is_being_compiled())):
            return
        if not ways_of(graph) and (obstacle := obstacle_in(graph)):
            yield from [self.declined(*obstacle)] * is_large
            return
        nodes, sizes = {node.name: node for node in graph.nodes}, example_sizes(graph)
        ways = add_ways(graph)
        ways.peak, ways.limit = peak.nbytes, self.max_activation_bytes
        if is_large:
            found = chunked(ways.program, sizes, peak.example_bytes, 2**62)
            ways.example_timeline = tuple(found.held) if found else ()
            yield from self._remarks(found, peak.example_bytes, nodes, graph.output_node())

    def _remarks(
        self, found: Schedule | None, peak: int, nodes: dict[str, fx.Node], output: fx.Node
    ) -> Iterator[Remark]:
        if found is None:
            yield self.declined(
                output, f"no stretch of independent rows would lower the peak of {peak:,} bytes"
            )
            return
        for step in found.steps:
            if isinstance(step, Loop):
                message = f"{len(step.calls)} ops take {step.row_count:,} rows a chunk at a time"
                yield self.applied(nodes.get(step.stored[-1].name, output), message)
            elif not step.is_a_view and any(
                each in found.cuts and each.owner.nbytes > _LARGE_SHARE * peak for each in step.operands
            ):
                why = (
                    "keeps its order" if step.effect is not Effect.NONE else "is not known to keep rows apart"
                )
                yield self.declined(
                    nodes.get(step.name, output), f"{packet_of(step)} {why}, so it gets them all"
                )
        yield self.applied(
            output, f"in chunks, the peak of {peak:,} bytes falls to about {found.peak_bytes:,}"
        )


def _gpu_of(graph: fx.Graph) -> torch.device | None:
    return next((gpu for node in graph.nodes for gpu in gpus_of(node)), None)


def _may_grow(graph: fx.Graph) -> bool:
    return bool(size_sources(graph.find_nodes(op="placeholder")))
