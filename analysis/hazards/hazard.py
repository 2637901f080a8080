"""What the static analysis and the checker report."""

import re
from dataclasses import dataclass
from typing import Literal

from fxpasses.analysis.graph.source_lines import SourceLine

HazardKind = Literal["race", "host-race", "use-after-free"]

_SILENCER = re.compile(r"#\s*fxpasses\s*:\s*ignore\b\s*(?:\[([^]]*)\])?", re.IGNORECASE)
_MEANINGS = {
    "race": "two streams touch the same bytes, one writes, and nothing orders them",
    "host-race": "the host touches pinned memory while a copy of it is in flight",
    "use-after-free": "the allocator may hand out a block that another stream still uses",
}


@dataclass(frozen=True)
class Hazard:
    """Two uses of the same memory that nothing orders.

    Attributes:
        kind: "race", "host-race" or "use-after-free".
        first: The line of the use that the host issued first.
        second: The line of the other.
        fix: What to add to the program.
    """

    kind: HazardKind
    first: SourceLine
    second: SourceLine
    fix: str

    @property
    def is_silenced(self) -> bool:
        """Whether either line has `# fxpasses: ignore`, or `# fxpasses: ignore[kind]` with its kind."""
        marks = filter(None, (_SILENCER.search(line.comment) for line in (self.first, self.second)))
        return any(mark[1] is None or self.kind in re.split(r"[\s,]+", mark[1].lower()) for mark in marks)

    def __str__(self) -> str:
        return (
            f"{self.kind}: {_MEANINGS[self.kind]}\n"
            f"  first:  {self.first}\n  second: {self.second}\n  fix:    {self.fix}"
        )


def wait_fix(waiter: object, waited: object) -> str:
    return f"before the second line, make {waiter} wait for {waited} (wait_stream, or wait_event)"


def host_wait_fix(waited: object) -> str:
    return f"before the second line, make the host wait for {waited} (synchronize it, or an event on it)"


def record_fix(user: object, owner: object) -> str:
    return (
        f"call record_stream with {user} on the tensor, or make {owner} wait for {user} before it allocates"
    )
