"""`virtual_gpu`: CUDA code on the CPU, with real values and checked ordering."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxpasses.card.patching import patched
from fxpasses.emulator.gpu import VirtualGpu, open_gpu, opened

from .torch_compiling import compile_by_emitting


@contextmanager
def virtual_gpu(devices: int = 1) -> Iterator[VirtualGpu]:
    """Runs the CUDA code in a `with` block on the CPU, and records its copies and its hazards.

    Args:
        devices: How many GPUs the code sees.

    >>> with virtual_gpu() as gpu:
    ...     total = torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum()
    >>> [hazard.kind for hazard in gpu.hazards]
    ['host-race']
    """
    with opened(devices) as gpu, patched({torch: {"compile": compile_by_emitting}}):
        yield gpu


def some_gpu() -> AbstractContextManager[Any]:
    """Opens a virtual GPU, unless there is a GPU already."""
    return nullcontext() if open_gpu() or torch.cuda.is_available() else virtual_gpu()
