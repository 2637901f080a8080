"""An embedding table with lazy weight decay, and what checking its stamps costs."""

import functools
from typing import Any

import torch
from torch import nn

import fxpasses

from .on_the_host import paired_times


class LazyEmbedding(nn.Module):
    """A row is decayed when it is next used, for all the steps that it missed."""

    def __init__(self, rows: int, width: int, has_head: bool = False) -> None:
        super().__init__()
        self.iter = 0
        self.register_buffer("weight", torch.randn(rows, width))
        self.register_buffer("prev_iter", torch.zeros(rows, dtype=torch.int64))
        self.register_buffer("head", torch.randn(width, width) / width**0.5 if has_head else None)

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        self.iter += 1
        rows = self.weight[ids] * 0.99 ** (self.iter - self.prev_iter[ids] - 1)[:, None]
        error = (rows if self.head is None else rows @ self.head) - targets
        self.weight[ids] = rows - 0.1 * (error if self.head is None else error @ self.head.t())
        self.prev_iter[ids] = self.iter
        return error.square().mean()


def measure(rows: int = 10**6, width: int = 128, batch: int = 16384) -> dict[str, Any]:
    args, figures = (torch.randperm(rows)[:batch], torch.randn(batch, width)), {}
    for name, has_head in {"with a linear head": True, "the table alone": False}.items():
        model = LazyEmbedding(rows, width, has_head)
        fxpasses.persist_counters(model, names="iter")
        steps = (functools.partial(torch.compile(model, backend=b), *args) for b in ("inductor", "fxpasses"))
        milliseconds, ratio = paired_times(*steps)
        figures[name] = {"stock_ms": milliseconds, "percent_slower": 100 * (1 / ratio - 1)}
    description = f"a step on {batch} of {rows} rows of width {width}, on the CPU"
    return {"kind": "measured", "description": description, "figures": figures}
