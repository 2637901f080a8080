"""With no GPU: the cost model's timeline of the programs that would run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import fxpasses
from fxpasses.analysis.aliases import storage_owners
from fxpasses.analysis.transfers import transfer_at
from fxpasses.views.schedule import draw_schedules, schedule_of


@dataclass
class Example:
    """Of the right sizes and places; the values do not matter."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    calls: int = 1


def model(make_example: Callable[[], Example]) -> dict[str, Any]:
    with fxpasses.virtual_gpu():
        example = make_example()
        programs = {
            "stock": fxpasses.emit(example.function, *example.args, pipeline=fxpasses.Pipeline([])),
            "fxpasses": fxpasses.emit(example.function, *example.args, options=example.options),
        }
    timelines = {name: program._timeline(example.calls) for name, program in programs.items()}
    bound = max(timelines["fxpasses"].busy(kind) for kind in ("kernel", "upload", "download"))
    figures = {
        name: {
            "ms": timeline.total / example.calls * 1e3,
            "times_stock": timelines["stock"].total / timeline.total,
            "share_of_bound": bound / timeline.total,
            "copies": sum(span.kind != "kernel" for span in timeline.spans) / example.calls,
            "uploads_resident": _most_uploads_resident(programs[name]._wrappers[0].graph),
        }
        for name, timeline in timelines.items()
    }
    drawing = draw_schedules({name: schedule_of(timeline) for name, timeline in timelines.items()})
    return {"kind": "modelled", "description": "an H100 over PCIe 5", "figures": figures, "drawing": drawing}


def _most_uploads_resident(graph: torch.fx.Graph) -> int:
    owners = storage_owners(graph)
    last_uses = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    uploads = [t.node for node in graph.nodes if (t := transfer_at(node)) and t.direction == "upload"]
    return max(
        (sum(other <= upload <= last_uses[other] for other in uploads) for upload in uploads), default=0
    )
