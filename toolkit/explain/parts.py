"""One part of a call, which is a graph or a copy between graphs, as the cost model plays it."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from torch import fx

from fxpasses.analysis import DeviceProfile
from fxpasses.analysis.cost.memory import device_bytes, peak_pinned_bytes
from fxpasses.analysis.cost.op_costs import Costs
from fxpasses.analysis.cost.timeline import (
    COMPUTE,
    HOST,
    Conditions,
    Step,
    Timeline,
    as_cuda_graphs,
    steps_of,
    without_work_of,
)
from fxpasses.analysis.dialect import Fetch
from fxpasses.analysis.graph.nodes import op_name
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.analysis.graph.user_streams import Streams, uses_streams
from fxpasses.views.schedule import Arrow, Bar, Schedule, schedule_of

from .torch_inputs import uploaded_inputs
from .torch_outside_copies import OutsideCopy

_NAMES_SHOWN = 2

# Inductor's checks and copies around the replay of a CUDA graph take the host as long as these launches.
_LAUNCHES_PER_REPLAY = 15


@dataclass
class Part:
    schedule: Schedule
    # The seconds for which "upload", "download", "compute" and "host" are at work.
    busy: Counter[str]
    # The seconds that each change of `answer.CHANGES` would save.
    savings: Counter[str] = field(default_factory=Counter)
    pinned_bytes: int = 0


@dataclass(frozen=True)
class Inputs:
    """Of Dynamo's graph."""

    names: list[str]
    # The positions of the parameters and buffers.
    weights: set[int]
    # The positions of an offloaded model's weights that stay on the GPU, whose fetches copy nothing.
    resident: set[int]
    are_pageable: bool
    # Whether it is compiled with CUDA graphs.
    is_captured: bool


def graph_part(
    graph: fx.Graph, inputs: Inputs, profile: DeviceProfile, racing: Collection[fx.Node | None]
) -> Part:
    streams = Streams(graph) if uses_streams(graph) else None
    has_copies = any(transfer_at(node) or node.target is Fetch.op for node in graph.nodes)
    replay_time = _LAUNCHES_PER_REPLAY * profile.launch_time
    free_fetches = {
        node
        for node in graph.nodes
        if node.target is Fetch.op and inputs.resident.intersection(uploaded_inputs(node))
    }

    def steps_for(profile: DeviceProfile) -> list[Step]:
        steps = without_work_of(steps_of(graph.nodes, Costs(profile), streams), free_fetches)
        return as_cuda_graphs(steps, replay_time) if inputs.is_captured and not has_copies else steps

    steps, conditions = steps_for(profile), Conditions(inputs.are_pageable)
    timeline = Timeline(steps, profile, conditions)
    sources = {span.node: uploaded_inputs(span.node) for span in timeline.spans if span.kind == "upload"}

    def name_of(node: fx.Node) -> str:
        return listed([inputs.names[position] for position in sources.get(node, ())]) or node.name

    def saved_by(steps: list[Step], conditions: Conditions = conditions) -> float:
        return timeline.total - Timeline(steps, profile, conditions).total

    weights = {
        node for node, positions in sources.items() if positions and inputs.weights.issuperset(positions)
    }
    long_host_work = (
        s.node for s in timeline.spans if s.kind == "host" and s.end - s.start > 2 * profile.launch_time
    )
    on_the_host = {
        node
        for node in long_host_work
        if op_name(node).startswith("aten::") and "pin_memory" not in op_name(node)
    }
    savings = {
        "pin": saved_by(steps, Conditions(is_pageable=False)),
        "tf32": saved_by(steps_for(replace(profile, float_flops=profile.tf32_flops))),
        "compute-on-gpu": saved_by(without_work_of(steps, on_the_host)),
        "cuda-graphs": 0 if has_copies else saved_by(as_cuda_graphs(steps, replay_time)),
        "resident": saved_by(without_work_of(steps, weights)),
    }
    busy = {"upload": timeline.busy("upload"), "download": timeline.busy("download")}
    busy |= {"compute": timeline.busy("kernel"), "host": timeline.host_busy()}
    memory = _memory_curve(graph, timeline)
    schedule = schedule_of(timeline, _marked(graph, timeline, racing), name_of)
    schedule = replace(schedule, peak_bytes=max((held for _, held in memory), default=0), memory=memory)
    return Part(schedule, Counter(busy), Counter(savings), peak_pinned_bytes(graph))  # type: ignore[arg-type]


def outside_part(copy: OutsideCopy, profile: DeviceProfile) -> Part:
    """It is taken to hold the host."""
    seconds, line = profile.launch_time + profile.copy_time(copy.nbytes, copy.is_pageable), str(copy.line)
    bars = [
        Bar(COMPUTE, copy.direction, copy.name or copy.direction, 0.0, seconds, copy.nbytes, line),
        Bar(HOST, "wait", copy.name or copy.direction, 0.0, seconds, line=line),
    ]
    # `offload` pins the weights, and so speeds up even a link that is never idle.
    savings = {"offload": seconds - profile.copy_time(copy.nbytes)} if copy.direction == "upload" else {}
    return Part(Schedule("modelled", seconds, bars, []), Counter({copy.direction: seconds}), Counter(savings))  # type: ignore[arg-type]


def joined(parts: Iterable[Part]) -> Part:
    """One after another. The peaks are those of the largest."""
    bars, arrows, memory = list[Bar](), list[Arrow](), list[tuple[float, int]]()
    busy, savings, start, pinned = Counter[str](), Counter[str](), 0.0, 0
    for part in parts:
        bars += (replace(bar, start=bar.start + start, end=bar.end + start) for bar in part.schedule.bars)
        arrows += (replace(a, start=a.start + start, end=a.end + start) for a in part.schedule.arrows)
        memory += ((time + start, held) for time, held in part.schedule.memory)
        busy.update(part.busy)
        savings.update(part.savings)
        start, pinned = start + part.schedule.seconds, max(pinned, part.pinned_bytes)
    peak = max((held for _, held in memory), default=0)
    return Part(Schedule("modelled", start, bars, arrows, peak, memory), busy, savings, pinned)


def listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _marked(graph: fx.Graph, timeline: Timeline, racing: Collection[fx.Node | None]) -> set[fx.Node]:
    """A node that fuses has no bar of its own, so its mark goes to its kernel's."""
    drawn, marked = {span.node for span in timeline.spans}, set(filter(None, racing))
    for node in graph.nodes:
        marked.update(node.users if node in marked and node not in drawn else ())
    return marked


def _memory_curve(graph: fx.Graph, timeline: Timeline) -> list[tuple[float, int]]:
    """Blocks are taken and given back in the compute stream's order, so they go by its progress."""
    ends = {span.node: span.end for span in timeline.spans if span.stream not in ("upload", "download")}
    curve: dict[float, int] = {}
    time = 0.0
    for node, held in device_bytes(graph).items():
        curve[time] = max(held, curve.get(time, 0))
        time = max(time, ends.get(node, time))
    return list(curve.items())
