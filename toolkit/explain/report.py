"""The result of `explain`, and its forms as data and as text."""

import dataclasses
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxpasses.analysis import Hazard
from fxpasses.passes import Remark
from fxpasses.tracing.recording import Stage
from fxpasses.views.memory_picture import GraphMemory, draw_memory
from fxpasses.views.picture import Picture
from fxpasses.views.schedule import Schedule, chrome_trace, draw_schedules, format_bytes, format_seconds
from fxpasses.views.timeline_picture import draw_timelines

from . import page
from .answer import Answer
from .torch_outside_copies import OutsideCopy

FORMAT = 1
_REMARKS_PRINTED = 20


@dataclass(frozen=True, repr=False)
class Report:
    """The report that `explain` returns. It renders in a notebook and prints in a terminal.

    Attributes:
        name: The function's name.
        before: The timeline's data for stock Inductor.
        after: The same with the pipeline.
        stages: Each graph as each pass left it.
        remarks: What the passes did or declined.
        hazards: The program's races and early frees, also those to which the passes have added a wait.
        answer: The speedup, the bottleneck, the peak memory and the best change to make.
        outside_copies: The copies made between the graphs, which no pass can move.
        peaks: For each graph its `title`, its `peak` as `peak_memory` gives it, and its bytes `in_chunks`.
    """

    name: str
    before: Schedule
    after: Schedule
    stages: list[Stage]
    remarks: list[Remark]
    hazards: list[Hazard]
    answer: Answer | None = None
    outside_copies: list[OutsideCopy] = dataclasses.field(default_factory=list)
    peaks: list[GraphMemory] = dataclasses.field(default_factory=list)

    @property
    def summary(self) -> dict[str, dict[str, float]]:
        """The copies, bytes, host waits, seconds and peak memory of one call, "before" and "after"."""
        return {"before": _figures(self.before), "after": _figures(self.after)}

    @property
    def timeline(self) -> Picture:
        return draw_timelines(self._schedules)

    @property
    def memory(self) -> Picture:
        """Each graph's memory from op to op, with its peak as a formula and the tensors that make it."""
        return draw_memory(self.peaks)

    def to_json(self) -> str:
        def data(stage: Stage) -> dict[str, Any]:
            is_new = stage.pass_name is None or stage.nodes != stage.before
            nodes = [dataclasses.asdict(row) for row in stage.nodes] if is_new else None
            return {"graph": stage.graph, "stage": stage.stage, "pass_name": stage.pass_name, "nodes": nodes}

        whole = {"format": FORMAT, "name": self.name, "summary": self.summary}
        whole["answer"] = self.answer and dataclasses.asdict(self.answer)
        whole |= {side: dataclasses.asdict(getattr(self, side)) for side in ("before", "after")}
        whole |= {
            part: [*map(dataclasses.asdict, getattr(self, part))]
            for part in ("remarks", "hazards", "outside_copies")
        }
        return json.dumps(whole | {"stages": [*map(data, self.stages)]})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to `path`, as one HTML file, or as JSON if the name ends in .json."""
        is_json = Path(path).suffix.lower() == ".json"
        Path(path).write_text(
            self.to_json() if is_json else page.document(self.name, self._repr_html_()), encoding="utf-8"
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline to `path`, for Perfetto or Chrome's trace viewer."""
        Path(path).write_text(json.dumps(chrome_trace(self._schedules)), encoding="utf-8")

    def __repr__(self) -> str:
        table = (f"{label:<24}{before:>12}{after:>12}" for label, before, after in self._table())
        counted = self._counted_remarks()
        remarks = [
            f"{remark} (x{count})" if count > 1 else str(remark)
            for remark, count in counted[:_REMARKS_PRINTED]
        ]
        if len(counted) > _REMARKS_PRINTED:
            remarks.append(f"... and {len(counted) - _REMARKS_PRINTED} more")
        opening = "\n".join(f"{label:<13}{text}" for label, text in self._opening())
        parts = (
            opening,
            "\n".join(table),
            draw_schedules(self._schedules),
            *map(str, self.hazards),
            "\n".join(remarks),
        )
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return page.fragment(
            self.name,
            self._opening(),
            self._table(),
            self.timeline,
            self.memory if self.peaks else None,
            self.hazards,
            self._counted_remarks(),
            self.stages,
        )

    @property
    def _schedules(self) -> dict[str, Schedule]:
        return {"before (stock)": self.before, "after (fxpasses)": self.after}

    def _opening(self) -> list[tuple[str, str]]:
        return self.answer.rows(self.before, self.after) if self.answer else []

    def _counted_remarks(self) -> list[tuple[Remark, int]]:
        """What was declined comes first, since that is what the user can change."""
        return sorted(Counter(self.remarks).items(), key=lambda entry: entry[0].applied)

    def _table(self) -> list[tuple[str, ...]]:
        def column(title: str, schedule: Schedule) -> list[str]:
            figures = _figures(schedule)
            copied = format_bytes(figures["bytes"]) if schedule.kind == "modelled" else "not known"
            time, peak = format_seconds(schedule.seconds), format_bytes(schedule.peak_bytes)
            return [title, str(figures["copies"]), copied, str(figures["host_waits"]), time, peak]

        kind = self.after.kind
        labels = ["", "copies", "bytes copied", "host waits", f"time, {kind}", f"own memory, {kind}"]
        return list(zip(labels, column("before", self.before), column("after", self.after), strict=True))


def _figures(schedule: Schedule) -> dict[str, float]:
    kinds = Counter(bar.kind for bar in schedule.bars)
    return {
        "copies": kinds["upload"] + kinds["download"],
        "bytes": sum(bar.nbytes for bar in schedule.bars),
        "host_waits": kinds["wait"],
        "seconds": schedule.seconds,
        "peak_bytes": schedule.peak_bytes,
    }
