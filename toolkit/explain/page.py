"""A report as HTML, with no script and no link. Its colours go on any background."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from fxpasses.analysis import Hazard, SourceLine
from fxpasses.passes import Remark
from fxpasses.tracing.recording import Stage
from fxpasses.views.listing import Row, changes
from fxpasses.views.picture import COLOURS, Picture, escaped

_STYLE = f"""
.fxpasses {{font: 13px/1.45 sans-serif}}
.fxpasses h3 {{margin: 14px 0 4px !important; font-size: 15px; font-weight: bold !important}}
.fxpasses table {{border-collapse: collapse; margin: 0 !important; table-layout: auto !important}}
.fxpasses tr {{background: none !important}}
.fxpasses td, .fxpasses th {{padding: 2px 14px 2px 4px !important; text-align: left !important}}
.fxpasses td, .fxpasses th {{font-size: 13px; vertical-align: top}}
.fxpasses .figures td, .fxpasses .remarks td {{border-top: 1px solid #8884}}
.fxpasses .nodes td, .fxpasses .line {{font: 12px/1.5 monospace}}
.fxpasses .nodes td {{white-space: pre; padding-top: 0 !important; padding-bottom: 0 !important}}
.fxpasses .nodes td:nth-child(2) {{white-space: pre-wrap; min-width: 320px; text-indent: 2ch hanging}}
.fxpasses .nodes .added {{background: #2a52 !important}}
.fxpasses .nodes .removed {{background: #e442 !important}}
.fxpasses details {{overflow-x: auto}}
.fxpasses summary {{cursor: pointer}}
.fxpasses .remarks td {{white-space: pre-line}}
.fxpasses .quiet {{opacity: .7}}
.fxpasses .declined {{color: {COLOURS["upload"]}; font-weight: bold}}
.fxpasses .hazard {{border-left: 4px solid {COLOURS["hazard"]}; padding: 2px 10px; margin: 6px 0}}
"""
_CLASSES = {"+": "added", "-": "removed", " ": "same"}
_REMARKS_SHOWN = 8


def document(title: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    head += f"<title>{escaped(title)}</title>"
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def fragment(
    name: str,
    opening: Sequence[tuple[str, str]],
    table: Sequence[Sequence[str]],
    timeline: Picture,
    memory: Picture | None,
    hazards: Sequence[Hazard],
    remarks: Sequence[tuple[Remark, int]],
    stages: Sequence[Stage],
) -> str:
    answer = "".join(f"<tr>{_cells([label], 'th')}{_cells([text])}</tr>" for label, text in opening)
    heads, *sides = zip(*table, strict=True)
    figures = f"<tr>{_cells(heads, 'th')}</tr>" + "".join(f"<tr>{_cells(side)}</tr>" for side in sides)
    shown, rest = _remarks(remarks[:_REMARKS_SHOWN]), remarks[_REMARKS_SHOWN:]
    sections = [
        (name, f"<table>{answer}</table>"),
        ("Beside stock", f'<table class="figures">{figures}</table>'),
        ("Timeline", timeline.inline),
        ("Memory", memory.inline if memory else ""),
        ("Hazards", "".join(map(_hazard, hazards))),
        ("Remarks", shown + _folded(f"{len(rest)} more", _remarks(rest)) * bool(rest) if remarks else ""),
        ("Stages", "".join(map(_stage, stages))),
    ]
    # Without the classes, Jupyter's MathJax would take a `$` in the user's code for a formula.
    body = "".join(f"<h3>{escaped(title)}</h3>{content}" for title, content in sections if content)
    return f'<div class="fxpasses tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>{body}</div>'


def _cells(texts: Iterable[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escaped(text)}</{tag}>" for text in texts)


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _line(line: SourceLine) -> str:
    place = escaped(PurePath(line.place).name)
    return f'<span class="line"><span class="quiet">{place}</span> {escaped(line.code)}</span>'


def _hazard(hazard: Hazard) -> str:
    lines = escaped(str(hazard).partition("\n")[0]), _line(hazard.first), _line(hazard.second)
    return f'<div class="hazard">{"<br>".join(lines)}<br><b>Fix:</b> {escaped(hazard.fix)}</div>'


def _remarks(remarks: Sequence[tuple[Remark, int]]) -> str:
    def row(remark: Remark, count: int) -> str:
        verdict = "<td>done</td>" if remark.applied else '<td class="declined">declined</td>'
        advice = f"<br><b>To change it:</b> {escaped(remark.advice)}" * bool(remark.advice)
        text = escaped(remark.message) + (f" <b>({count} times)</b>" if count > 1 else "")
        name = f'<td style="white-space:nowrap">{escaped(remark.pass_name)}</td>'
        return f"<tr>{verdict}{name}<td>{text}{advice}<br>{_line(remark.line)}</td></tr>"

    return f'<table class="remarks">{"".join(row(*entry) for entry in remarks)}</table>'


def _nodes(runs: Iterable[tuple[str, list[Row]]]) -> str:
    def lines(mark: str, rows: list[Row]) -> str:
        if mark == "...":
            return f'<tr class="quiet"><td></td><td>… {len(rows)} unchanged</td></tr>'
        columns = ((mark, row.call, row.shape, row.strides, row.device, row.stream) for row in rows)
        return "".join(f'<tr class="{_CLASSES[mark]}">{_cells(texts)}</tr>' for texts in columns)

    heads = _cells(("", "node", "shape", "strides", "device", "stream"), "th")
    return f'<table class="nodes"><tr>{heads}</tr>{"".join(lines(*run) for run in runs)}</table>'


def _stage(stage: Stage) -> str:
    if stage.pass_name is None:
        title = f"<b>{escaped(stage.graph)}, {stage.stage}</b>: {len(stage.nodes)} nodes"
        return _folded(title, _nodes([(" ", stage.nodes)]))
    name = escaped(stage.pass_name)
    if stage.nodes == stage.before:
        return f'<div class="quiet" style="margin-left:32px">{name}: no change</div>'
    runs = list(changes(stage.before, stage.nodes))
    added, removed = (sum(len(rows) for mark, rows in runs if mark == sign) for sign in "+-")
    return f'<div style="margin-left:18px">{_folded(f"{name}: +{added} -{removed}", _nodes(runs))}</div>'
