"""A modelled timeline as text."""

from collections.abc import Mapping

from fxpasses.analysis.timeline import Timeline

_WIDTH = 72
_MARKS = {"kernel": "#", "upload": "^", "download": "v"}


def draw_schedules(timelines: Mapping[str, Timeline]) -> str:
    """One lane for each stream, all on one scale."""
    longest = max(timeline.total for timeline in timelines.values()) or 1.0
    lines = []
    for title, timeline in timelines.items():
        lines.append(f"{title}: {timeline.total * 1e3:.3g} ms, modelled")
        for stream in ("upload", "compute", "download"):
            if spans := [span for span in timeline.spans if span.stream == stream]:
                moments = ((column + 0.5) / _WIDTH * longest for column in range(_WIDTH))
                marks = (next((_MARKS[s.kind] for s in spans if s.start <= t < s.end), " ") for t in moments)
                lines.append(f"  {stream:>8} stream |{''.join(marks)}|")
    return "\n".join([*lines, "  " + "   ".join(f"{mark} {kind}" for kind, mark in _MARKS.items())])
