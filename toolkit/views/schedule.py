"""What each stream and the host do when, as plain data, as text and as a Chrome trace."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxpasses.analysis.cost.timeline import COMPUTE, HOST, Timeline
from fxpasses.analysis.graph.source_lines import source_line

_WIDTH = 72
_MARKS = {"kernel": "#", "upload": "^", "download": "v", "host": "=", "wait": "."}
_LEVELS = " 123456789"


@dataclass(frozen=True)
class Bar:
    lane: str
    # "kernel", "upload", "download", or on the host "host" for its own work and "wait".
    kind: str
    name: str
    start: float
    end: float
    nbytes: int = 0
    line: str = ""
    has_hazard: bool = False


@dataclass(frozen=True)
class Arrow:
    """What `source` finishes at `start` lets `target` go on at `end`."""

    source: str
    target: str
    start: float
    end: float


@dataclass(frozen=True)
class Schedule:
    """Times are in seconds, and `kind` says whether they are "modelled" or "measured"."""

    kind: str
    seconds: float
    bars: list[Bar]
    arrows: list[Arrow]
    peak_bytes: int = 0
    # From each time on, the bytes that are held on the GPU.
    memory: list[tuple[float, int]] = field(default_factory=list)

    @property
    def lanes(self) -> list[str]:
        ranks = {HOST: 0, "upload": 1, COMPUTE: 2, "download": 4}
        return sorted({HOST, *(bar.lane for bar in self.bars)}, key=lambda lane: (ranks.get(lane, 3), lane))


def schedule_of(
    timeline: Timeline, racing: Collection[fx.Node] = (), name_of: Callable[[fx.Node], str] = str
) -> Schedule:
    bars = [
        Bar(
            s.stream,
            s.kind,
            name_of(s.node),
            s.start,
            s.end,
            s.nbytes,
            str(source_line(s.node)),
            s.node in racing,
        )
        for s in timeline.spans
    ]
    arrows = [Arrow(w.waited, w.waiter, w.arrival, max(w.start, w.arrival)) for w in timeline.waits]
    bars += [
        Bar(HOST, "wait", wait.node.name, wait.start, arrow.end, line=str(source_line(wait.node)))
        for wait, arrow in zip(timeline.waits, arrows, strict=True)
        if wait.waiter == HOST
    ]
    return Schedule("modelled", timeline.total, bars, arrows)


def draw_schedules(schedules: Mapping[str, Schedule]) -> str:
    """One line for each lane that is used, all on one scale."""
    longest = max(schedule.seconds for schedule in schedules.values()) or 1.0
    lines, most = [], max(schedule.peak_bytes for schedule in schedules.values())
    for title, schedule in schedules.items():
        lines.append(f"{title}: {format_seconds(schedule.seconds)}, {schedule.kind}")
        for lane in schedule.lanes:
            if bars := [bar for bar in schedule.bars if bar.lane == lane]:
                moments = ((column + 0.5) / _WIDTH * longest for column in range(_WIDTH))
                marks = (next((_mark(bar) for bar in bars if bar.start <= t < bar.end), " ") for t in moments)
                label = lane if lane == HOST or "stream" in lane else f"{lane} stream"
                lines.append(f"  {label:>15} |{''.join(marks)}|")
        if schedule.memory and most:
            held = (_held_at(schedule, (column + 0.5) / _WIDTH * longest) for column in range(_WIDTH))
            levels = "".join(_LEVELS[math.ceil(nbytes / most * 9)] for nbytes in held)
            lines.append(f"  {'GPU memory':>15} |{levels}| 9 = {format_bytes(most)}")
    lines.append(f"{'':18}0{format_seconds(longest):>{_WIDTH + 1}}")
    shown = {
        _mark(bar): "hazard" if bar.has_hazard else bar.kind for s in schedules.values() for bar in s.bars
    }
    return "\n".join([*lines, "  " + "   ".join(f"{mark} {kind}" for mark, kind in sorted(shown.items()))])


def _held_at(schedule: Schedule, time: float) -> int:
    place = bisect.bisect_right(schedule.memory, time, key=lambda point: point[0])
    return schedule.memory[place - 1][1] if place and time < schedule.seconds else 0


def format_bytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes:,.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _mark(bar: Bar) -> str:
    return "!" if bar.has_hazard else _MARKS[bar.kind]


def chrome_trace(schedules: Mapping[str, Schedule]) -> dict[str, Any]:
    """A process for each schedule, and a thread for each lane."""
    events: list[dict[str, Any]] = []
    for pid, (title, schedule) in enumerate(schedules.items(), 1):
        places = {lane: {"pid": pid, "tid": tid} for tid, lane in enumerate(schedule.lanes, 1)}
        events.append(
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"{title}, {schedule.kind}"}}
        )
        events += (
            {"ph": "M", "name": "thread_name", "args": {"name": lane}} | at for lane, at in places.items()
        )
        for bar in schedule.bars:
            times = {"ts": bar.start * 1e6, "dur": (bar.end - bar.start) * 1e6}
            facts = {"bytes": bar.nbytes, "line": bar.line, "hazard": bar.has_hazard}
            events.append(
                {"ph": "X", "name": bar.name, "cat": bar.kind, "args": facts} | times | places[bar.lane]
            )
        events += (
            {"ph": "C", "pid": pid, "name": "GPU memory", "ts": time * 1e6, "args": {"bytes": nbytes}}
            for time, nbytes in schedule.memory
        )
        for arrow in (a for a in schedule.arrows if {a.source, a.target} <= places.keys()):
            flow = {"name": "wait", "cat": "wait", "id": len(events)}
            # A flow starts inside the slice that it leaves.
            events.append(flow | {"ph": "s", "ts": arrow.start * 1e6 - 0.01} | places[arrow.source])
            events.append(flow | {"ph": "f", "ts": arrow.end * 1e6} | places[arrow.target])
    return {"traceEvents": events}
