"""Draws the random numbers that Inductor's kernels draw, for all of a tensor or for some of its rows.

Each is a function of a seed and of its position. So a backward that draws a mask again gets the same one,
whichever of forward and backward runs in chunks.
"""

import math
from collections.abc import Sequence

import torch

from fxpasses.analysis.chunks.axes import Axis

_BLOCK = 1024


def new_seeds(count: int, device: torch.device) -> torch.Tensor:
    limits = torch.iinfo(torch.int64)
    return torch.randint(limits.min, limits.max, [count], device=device)


def drawn(shape: Sequence[int], seed: torch.Tensor, mode: str) -> torch.Tensor:
    """The `mode` is "rand" or "randn"."""
    return _filled(shape, seed, mode, 0, math.prod(shape), 0)


def drawn_rows(shape: Sequence[int], seed: torch.Tensor, mode: str, axis: Axis, rows: range) -> torch.Tensor:
    """Returns these rows of what `drawn` would."""
    own = list(shape)
    own[axis.dim] = shape[axis.dim] // axis.row_count * len(rows)
    row = math.prod(shape[axis.dim :]) // (axis.outer * axis.row_count)
    return _filled(own, seed, mode, rows.start * row, len(rows) * row, axis.row_count * row)


def _filled(
    shape: Sequence[int], seed: torch.Tensor, mode: str, first: int, run: int, stride: int
) -> torch.Tensor:
    # Imported late, since a build of torch may come without Triton.
    from .random_rows_kernel import draw

    result = torch.empty(shape, dtype=torch.float32, device=seed.device)
    if count := result.numel():
        draw[(-(-count // _BLOCK),)](result, seed, first, run, stride, count, mode == "randn", _BLOCK)
    return result
