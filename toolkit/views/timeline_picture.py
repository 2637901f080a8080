"""Schedules as lanes of bars, on one scale."""

import math
from collections.abc import Iterator, Mapping

from fxpasses.analysis.cost.timeline import HOST

from .picture import COLOURS, Picture, escaped
from .schedule import Arrow, Bar, Schedule, format_bytes, format_seconds

_LEFT, _SPAN, _LANE, _BAR, _TITLE = 120, 760, 34, 20, 26
# More would hide the bars.
_MOST_ARROWS = 120
_LEGEND = {"wait": "host blocked", "host": "host computing"}


def draw_timelines(schedules: Mapping[str, Schedule]) -> Picture:
    longest = max(schedule.seconds for schedule in schedules.values()) or 1.0
    scale = _SPAN / longest
    parts, top, most = [], 4, max(schedule.peak_bytes for schedule in schedules.values())
    for title, schedule in schedules.items():
        tops = {lane: top + _TITLE + index * _LANE for index, lane in enumerate(schedule.lanes)}
        end, bottom = _LEFT + schedule.seconds * scale, top + _TITLE + len(tops) * _LANE
        heading = f"{escaped(title)}: {format_seconds(schedule.seconds)}, {schedule.kind}"
        parts.append(f'<text x="6" y="{top + 14}" font-weight="bold" font-size="13">{heading}</text>')
        for lane, y in tops.items():
            parts.append(f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escaped(lane)}</text>')
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_SPAN}" height="{_BAR}" opacity=".06"/>')
        if all(bar.lane != HOST for bar in schedule.bars):
            parts.append(f'<text x="{_LEFT + 6}" y="{tops[HOST] + 14}" opacity=".6">never blocked</text>')
        parts += (part for bar in schedule.bars for part in _bar(bar, tops[bar.lane], scale))
        arrows = schedule.arrows if len(schedule.arrows) <= _MOST_ARROWS else []
        parts += (
            _arrow(arrow, tops, scale) for arrow in arrows if {arrow.source, arrow.target} <= tops.keys()
        )
        parts.append(
            f'<path d="M{end:.1f} {top + 20}V{bottom - 8}" stroke="currentColor" stroke-dasharray="3"/>'
        )
        if _LEFT + _SPAN - end > 110 and schedule.seconds:
            gain = f"{longest / schedule.seconds:.2f} times as fast"
            parts.append(
                f'<text x="{end + 8:.1f}" y="{bottom - _LANE + 14}" font-weight="bold">{gain}</text>'
            )
        if schedule.memory and most:
            parts += _memory_curve(schedule, bottom, scale, most)
            bottom += _LANE + 8
        top = bottom + 4
    parts += _time_axis(top - 8, longest)
    top += 20
    kinds = {"hazard" if bar.has_hazard else bar.kind for s in schedules.values() for bar in s.bars}
    x = _LEFT
    for kind in (kind for kind in COLOURS if kind in kinds):
        parts.append(f'<rect x="{x}" y="{top}" width="12" height="12" fill="{COLOURS[kind]}"/>')
        parts.append(f'<text x="{x + 17}" y="{top + 10}">{_LEGEND.get(kind, kind)}</text>')
        x += 112
    if any(0 < len(schedule.arrows) <= _MOST_ARROWS for schedule in schedules.values()):
        parts.append(f'<text x="{x}" y="{top + 10}">↓ a wait ends</text>')
    return Picture(_LEFT + _SPAN + 12, top + 20, "".join(parts))


def _memory_curve(schedule: Schedule, y: int, scale: float, most: int) -> Iterator[str]:
    floor = y + _LANE
    steps = "".join(
        f"H{_LEFT + time * scale:.1f}V{floor - held / most * _LANE:.1f}" for time, held in schedule.memory
    )
    yield f'<path d="M{_LEFT} {floor}{steps}H{_LEFT + schedule.seconds * scale:.1f}V{floor}z" opacity=".3"/>'
    yield f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">GPU memory</text>'
    peak = f"peak {format_bytes(schedule.peak_bytes)}"
    yield f'<text x="{_LEFT - 8}" y="{y + 29}" text-anchor="end" font-size="11" opacity=".7">{peak}</text>'


def _time_axis(y: int, longest: float) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(longest / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if longest / (power * factor) <= 8)
    yield f'<path d="M{_LEFT} {y}h{_SPAN}" stroke="currentColor" opacity=".6"/>'
    for time in (tick * step for tick in range(int(longest / step) + 1)):
        x = _LEFT + time / longest * _SPAN
        anchor = "end" if x > _LEFT + _SPAN - 20 else "middle"
        yield f'<path d="M{x:.1f} {y}v4" stroke="currentColor"/>'
        place = f'x="{x:.1f}" y="{y + 16}" text-anchor="{anchor}"'
        yield f'<text {place} font-size="11">{format_seconds(time)}</text>'


def _bar(bar: Bar, y: int, scale: float) -> Iterator[str]:
    x, width = _LEFT + bar.start * scale, (bar.end - bar.start) * scale
    size = f", {bar.nbytes:,} bytes" if bar.nbytes else ""
    tip = escaped(f"{bar.name}: {(bar.end - bar.start) * 1e6:.0f} µs{size}\n{bar.line}")
    colour = COLOURS["hazard" if bar.has_hazard else bar.kind]
    shape = f'x="{x:.1f}" y="{y}" width="{max(width - 1, 1.5):.1f}" height="{_BAR}" rx="2" fill="{colour}"'
    yield f"<rect {shape}><title>{tip}</title></rect>"
    label = "⚠ " * bar.has_hazard + ("blocked" if bar.kind == "wait" else bar.name)
    if width > 6.5 * len(label) + 6:
        look = 'text-anchor="middle" fill="#fff" font-size="11" pointer-events="none"'
        yield f'<text x="{x + width / 2:.1f}" y="{y + 14}" {look}>{escaped(label)}</text>'


def _arrow(arrow: Arrow, tops: dict[str, int], scale: float) -> str:
    source, target = tops[arrow.source], tops[arrow.target]
    y1, y2, head = (source + _BAR, target, -5) if source < target else (source, target + _BAR, 5)
    x1, x2 = _LEFT + arrow.start * scale, _LEFT + arrow.end * scale
    line = f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2 + head}" stroke="currentColor" fill="none"/>'
    return f'{line}<path d="M{x2:.1f} {y2}l-3 {head}h6z"/>'
