"""What a check has found, as text, as JSON and as an exit status."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxpasses.analysis.graph.source_lines import SourceLine
from fxpasses.analysis.hazards.checker import Checker
from fxpasses.analysis.hazards.hazard import Hazard
from fxpasses.analysis.hazards.slowdowns import summed

REPORT_FORMAT = 1


@dataclass(frozen=True)
class Ending:
    # How the program failed, or else why it was stopped.
    error: str | None = None
    stopped: str | None = None


def stopped_after(seconds: float) -> Ending:
    return Ending(stopped=f"stopped after {seconds:g} s")


INTERRUPTED = Ending(stopped="stopped by Ctrl-C")


class Findings:
    def __init__(self, checkers: Sequence[Checker], ending: Ending) -> None:
        """There is one checker for each process. Ranks that run the same lines have the same hazards."""
        found = {(h.kind, h.first, h.second): h for checker in reversed(checkers) for h in checker.hazards}
        self.hazards = [hazard for hazard in found.values() if not hazard.is_silenced]
        self.silenced = [hazard for hazard in found.values() if hazard.is_silenced]
        self.slowdowns = summed([each for checker in checkers for each in checker.slowdowns.found()])
        self.is_checked = any(checker.steps for checker in checkers)
        self.ending = ending

    @property
    def status(self) -> int:
        return 1 if self.hazards else 2 if self.ending.error else 0

    def to_json(self) -> str:
        slowdowns = [
            {"kind": each.kind, "line": _line_data(each.line), "count": each.count, "fix": each.fix}
            for each in self.slowdowns
        ]
        report = {
            "format": REPORT_FORMAT,
            "hazards": [*map(_hazard_data, self.hazards)],
            "error": self.ending.error,
            "silenced": [*map(_hazard_data, self.silenced)],
            "slowdowns": slowdowns,
            "checked": self.is_checked,
            "stopped": self.ending.stopped,
        }
        return json.dumps(report, indent=2)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.slowdowns), *map(str, self.hazards), self._verdict()])

    def _verdict(self) -> str:
        count = len(self.hazards)
        text = "1 hazard" if count == 1 else f"{count or 'no'} hazards"
        if not self.is_checked and not self.ending.error:
            text = "unchecked: the script did not use the GPU"
        if self.silenced:
            text += f" ({len(self.silenced)} silenced)"
        if self.ending.error:
            return f"{text} before {self.ending.error}"
        return f"{text} before it was {self.ending.stopped}" if self.ending.stopped else text


def _line_data(line: SourceLine) -> dict[str, Any]:
    return {"filename": line.filename, "lineno": line.lineno, "code": line.code}


def _hazard_data(hazard: Hazard) -> dict[str, Any]:
    lines = {"first": _line_data(hazard.first), "second": _line_data(hazard.second)}
    return {"kind": hazard.kind, **lines, "fix": hazard.fix}
