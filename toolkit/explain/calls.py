"""Follows one call of a function: its graphs under stock and under the pipeline, and what lies between."""

import copy
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from fxpasses.analysis import DeviceProfile, Hazard, peak_memory
from fxpasses.analysis.cost.cards import CARD_NAMES, load_card
from fxpasses.analysis.cost.devices import card_with
from fxpasses.analysis.graph.nodes import is_backward
from fxpasses.analysis.hazards.races import StreamAnalysis
from fxpasses.emulator.cards import CARDS, Card, card_for, properties_of
from fxpasses.passes import OverlapTransfers, Remark
from fxpasses.passes.inductor.other_ways import ways_of
from fxpasses.pipeline import Pipeline
from fxpasses.tracing.recording import Recording
from fxpasses.tracing.torch_frames import GRAPH_BREAK, break_after, run_in_parts
from fxpasses.tracing.torch_target import compiling_for_a_gpu, has_real_gpu
from fxpasses.tracing.torch_tracing import Traced
from fxpasses.views.memory_picture import GraphMemory
from fxpasses.views.schedule import format_bytes
from fxpasses.virtual.opening import some_gpu

from .parts import Inputs, Part, graph_part, joined, listed, outside_part
from .torch_inputs import Place, bytes_by_place, input_names, is_resident
from .torch_outside_copies import OutsideCopy, OutsideCopyWatcher

Side = Literal["before", "after", "with no budget"]
# Forward's, and backward's if there is one.
Played = dict[Side, list[Part]]
_NO_BUDGET = 2**62


class AssumedCard(NamedTuple):
    name: str
    profile: DeviceProfile
    target: Card


def assumed_card(passes: Pipeline, options: Mapping[str, Any]) -> AssumedCard:
    profiles = (
        profile for each in passes if isinstance(profile := getattr(each, "profile", None), DeviceProfile)
    )
    if (profile := next(profiles, None)) is None:
        if not has_real_gpu():
            return AssumedCard(load_card().name, DeviceProfile(), CARDS["sm_90"])
        card = card_with(torch.cuda.get_device_properties())
        return AssumedCard(card.name, DeviceProfile.of_card(card), properties_of(card))
    files = [value for key, value in options.items() if key.strip().lower() == "fxpasses.profile"]
    names = [name for name in (*files, *CARD_NAMES) if isinstance(name, (str, os.PathLike))]
    if name := next((name for name in names if DeviceProfile.load(name) == profile), None):
        return AssumedCard(load_card(name).name, profile, card_for(name))
    return AssumedCard("that of the profile given", profile, CARDS["sm_90"])


class Call:
    def __init__(
        self,
        passes: Pipeline,
        settings: dict[str, Any],
        card: AssumedCard,
        named: list[tuple[str, torch.Tensor]],
    ) -> None:
        self.hazards: dict[Hazard, None] = {}
        self.breaks: list[Remark] = []
        self.memory: list[GraphMemory] = []
        self.outside_copies: list[OutsideCopy] = []
        self._settings, self._card, self._named = settings, card, named
        self._names = {id(tensor): name for name, tensor in reversed(named)}
        self._unbounded = Pipeline(
            replace(p, max_prefetch_bytes=_NO_BUDGET) if isinstance(p, OverlapTransfers) else p
            for p in passes
        )
        self._ours = Recording(passes)
        self.stages = self._ours.stages
        self._played: list[Played] = []

    def follow(self, function: Callable[..., Any], args: Any, kwargs: Any, dynamic: bool | None) -> None:
        """A function with a break is run once, since the code after the break needs real values."""
        compiling = functools.partial(compiling_for_a_gpu, self._card.target)
        watcher = OutsideCopyWatcher(self._named, self._note_outside_copy)

        def whole(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            self._played[:] = [self._compile(graph, inputs)]
            return graph

        def in_parts(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            self.breaks += filter(None, [break_after(graph)])
            untouched, played = copy.deepcopy(graph), self._compile(graph, inputs)

            def run(*values: Any) -> Any:
                self._played.append(played)
                with watcher.in_a_graph():
                    return untouched(*values)

            return run

        try:
            with compiling():
                Traced(function, whole, dynamic).compile(args, kwargs)
        except GRAPH_BREAK:
            with some_gpu(), watcher:
                run_in_parts(lambda: function(*args, **kwargs), in_parts, dynamic, compiling)
        if not self._played:
            raise ValueError("the function has no tensor operation to compile")

    def whole(self, side: Side) -> Part:
        forwards = [played[side][0] for played in self._played]
        return joined([*forwards, *(part for played in reversed(self._played) for part in played[side][1:])])

    @functools.cached_property
    def input_bytes(self) -> dict[Place, int]:
        return bytes_by_place(tensor for _, tensor in self._named)

    def remarks(self) -> list[Remark]:
        by_line = defaultdict(list)
        for each in self.outside_copies:
            by_line[each.direction, each.line].append(each)
        outside = []
        for (direction, line), copies in by_line.items():
            size = format_bytes(sum(each.nbytes for each in copies))
            what = f"{len(copies):,} {direction}(s) of {size} in all"
            names = listed([each.name for each in copies if each.name])
            message = (
                f"{what}{names and f' ({names})'} are made outside any graph, where no pass can move them"
            )
            advice = "for weights, use fxpasses.offload in place of this code; else copy inside the graph"
            outside.append(Remark("outside-the-graph", False, message, line, advice))
        return [*outside, *self.breaks, *self._ours.remarks]

    def _note_outside_copy(self, outside: OutsideCopy) -> None:
        self.outside_copies.append(outside)
        part = outside_part(outside, self._card.profile)
        self._played.append({"before": [part], "after": [part]})

    def _compile(self, graph: fx.GraphModule, values: Sequence[Any]) -> Played:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        places = bytes_by_place(tensors)
        weights = {position for position, value in enumerate(values) if isinstance(value, torch.nn.Parameter)}
        names, is_captured = (
            input_names(graph, values, self._names),
            bool(self._settings.get("triton.cudagraphs")),
        )
        resident = {position for position, value in enumerate(values) if is_resident(value)}
        inputs = Inputs(names, weights, resident, places["pageable"] > places["pinned"], is_captured)
        # A function may reach weights that are not among its arguments.
        self._named += [
            ("", values[position]) for position in weights if id(values[position]) not in self._names
        ]

        def play(side: Side, recording: Recording) -> list[Part]:
            parts: dict[bool, Part] = {}

            def finished(final: fx.Graph) -> None:
                found = list(StreamAnalysis(final).hazards_with_nodes())
                self.hazards |= dict.fromkeys(hazard for hazard, _ in found if side == "after")
                if side == "after" and (peak := peak_memory(final)).example_bytes:
                    in_chunks = ways.example_timeline if (ways := ways_of(final)) else ()
                    self.memory.append(
                        GraphMemory("backward" if is_backward(final) else "forward", peak, in_chunks)
                    )
                racing = {node for _, nodes in found for node in nodes}
                parts[is_backward(final)] = graph_part(final, inputs, self._card.profile, racing)

            recording.finished = finished
            recording.compile(graph, values, self._settings)
            return [parts[direction] for direction in sorted(parts)] or [joined([])]

        earlier = len(self._ours.remarks)
        played: Played = {
            "before": play("before", Recording(Pipeline([]))),
            "after": play("after", self._ours),
        }
        if any("max_prefetch_bytes" in remark.message for remark in self._ours.remarks[earlier:]):
            freer = play("with no budget", Recording(self._unbounded))
            for part, other in zip(played["after"], freer, strict=True):
                part.savings["prefetch-budget"] = part.schedule.seconds - other.schedule.seconds  # type: ignore[assignment]
        return played
