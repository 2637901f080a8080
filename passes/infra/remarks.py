"""What a pass did or declined to do, and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fxpasses.analysis.graph.source_lines import SourceLine

_collectors: ContextVar[tuple[list["Remark"], ...]] = ContextVar("fxpasses_remarks", default=())


@dataclass(frozen=True)
class Remark:
    """A pass's note on one rewrite that it made or declined.

    Attributes:
        pass_name: The pass's switch name.
        applied: Whether the rewrite was made.
        message: What was done, or why not.
        line: The line of the user's code.
        advice: For a rewrite that was declined, what the user could change.
    """

    pass_name: str
    applied: bool
    message: str
    line: SourceLine
    advice: str = ""

    def __str__(self) -> str:
        text = f"{self.message}; {self.advice}" if self.advice else self.message
        return f"[{self.pass_name}] {'' if self.applied else 'declined: '}{text} ({self.line})"


@contextmanager
def collected_remarks() -> Iterator[list[Remark]]:
    """Gathers the remarks of each pass that runs in the block. A cache hit runs none."""
    remarks: list[Remark] = []
    token = _collectors.set((*_collectors.get(), remarks))
    try:
        yield remarks
    finally:
        _collectors.reset(token)


def publish(remarks: list[Remark]) -> None:
    for collector in _collectors.get():
        collector += remarks
