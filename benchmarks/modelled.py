"""With no GPU: the cost model's timeline of the programs that would run."""

from collections.abc import Callable
from typing import Any

import torch

import fxpasses
from fxpasses.analysis.aliases import storage_owners
from fxpasses.analysis.transfers import transfer_at
from fxpasses.views.schedule import draw_schedules

Example = Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]


def model(example: Example) -> dict[str, Any]:
    with fxpasses.virtual_gpu(), torch.no_grad():
        function, args = example()
        programs = {
            "stock": fxpasses.emit(function, *args, pipeline=fxpasses.Pipeline([])),
            "fxpasses": fxpasses.emit(function, *args),
        }
    timelines = {name: program._timeline() for name, program in programs.items()}
    stock = timelines["stock"]
    bound = max(stock.busy(kind) for kind in ("kernel", "upload", "download"))
    figures = {
        name: {
            "ms": timeline.total * 1e3,
            "times_stock": stock.total / timeline.total,
            "share_of_bound": bound / timeline.total,
            "uploads_resident": _most_uploads_resident(programs[name]._wrappers[0].graph),
        }
        for name, timeline in timelines.items()
    }
    return {
        "kind": "modelled",
        "description": "an H100 over PCIe 5",
        "figures": figures,
        "drawing": draw_schedules(timelines),
    }


def _most_uploads_resident(graph: torch.fx.Graph) -> int:
    owners = storage_owners(graph)
    last_uses = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    uploads = [t.node for node in graph.nodes if (t := transfer_at(node)) and t.direction == "upload"]
    return max(sum(other <= upload <= last_uses[other] for other in uploads) for upload in uploads)
