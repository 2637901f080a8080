"""A graph's memory from its first op to its last, whole and in chunks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxpasses.analysis import PeakMemory

from .picture import COLOURS, Picture, escaped
from .schedule import format_bytes

_LEFT, _SPAN, _HEIGHT, _LINE = 120, 760, 90, 16
_TENSORS_NAMED, _MOST_LETTERS = 3, 110


class GraphMemory(NamedTuple):
    title: str
    peak: PeakMemory
    # The bytes at each step of its schedule in chunks. Empty if it runs whole.
    in_chunks: Sequence[int] = ()


def draw_memory(graphs: Sequence[GraphMemory]) -> Picture:
    parts, top = list[str](), 4
    for title, peak, in_chunks in graphs:
        formula = f" = {peak.nbytes} bytes" if peak.nbytes.free_symbols else ""
        lines = [f"{title}: a peak of {format_bytes(peak.example_bytes)}{formula}, modelled"]
        lines += [
            f"{each.name}, {each.nbytes} bytes: {each.line.code}" for each in peak.tensors[:_TENSORS_NAMED]
        ]
        for at, line in enumerate(lines):
            look = 'opacity=".7"' if at else 'font-weight="bold"'
            parts.append(
                f'<text x="6" y="{top + _LINE * (at + 1)}" {look}>{escaped(line[:_MOST_LETTERS])}</text>'
            )
        top += _LINE * len(lines) + 8 + _HEIGHT
        curves = [("whole", peak.timeline, "wait"), ("in chunks", in_chunks, "kernel")]
        for at, (label, held, colour) in enumerate(each for each in curves if each[1]):
            parts += _curve(held, max(peak.example_bytes, 1), top, COLOURS[colour])
            place = (
                f'x="{_LEFT - 8}" y="{top - _HEIGHT + 2 * _LINE * (at + 1)}" text-anchor="end" font-size="11"'
            )
            parts.append(f'<text {place} fill="{COLOURS[colour]}">{label} {format_bytes(max(held))}</text>')
        top += 8
    return Picture(_LEFT + _SPAN + 12, top, "".join(parts))


def _curve(held: Sequence[int], most: int, floor: int, colour: str) -> Iterator[str]:
    width = _SPAN / len(held)
    steps = "".join(
        f"V{floor - each / most * _HEIGHT:.1f}H{_LEFT + (at + 1) * width:.1f}" for at, each in enumerate(held)
    )
    yield f'<path d="M{_LEFT} {floor}{steps}V{floor}z" fill="{colour}" opacity=".6"/>'
