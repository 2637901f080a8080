"""An embedding table with lazy weight decay, and what checking its stamps costs."""

from typing import Any

import torch
from torch import nn

import fxpasses

from .on_the_host import paired_times


class LazyEmbedding(nn.Module):
    """A row is decayed when it is next used, for all the steps that it missed."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.iter = 0
        self.register_buffer("weight", torch.randn(rows, width))
        self.register_buffer("prev_iter", torch.zeros(rows, dtype=torch.int64))

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        self.iter += 1
        rows = self.weight[ids] * 0.99 ** (self.iter - self.prev_iter[ids] - 1)[:, None]
        error = rows - targets
        self.weight[ids] = rows - 0.1 * error
        self.prev_iter[ids] = self.iter
        return error.square().mean()


def measure(rows: int = 10**6, width: int = 128, batch: int = 16384) -> dict[str, Any]:
    model = LazyEmbedding(rows, width)
    fxpasses.persist_counters(model, names="iter")
    args = torch.randperm(rows)[:batch], torch.randn(batch, width)
    stock, ours = (torch.compile(model, backend=backend) for backend in ("inductor", "fxpasses"))
    milliseconds, ratio = paired_times(lambda: stock(*args), lambda: ours(*args))
    figures = {"checked": {"stock_ms": milliseconds, "percent_slower": 100 * (1 / ratio - 1)}}
    description = f"a step on {batch} of {rows} rows of width {width}, on the CPU"
    return {"kind": "measured", "description": description, "figures": figures}
