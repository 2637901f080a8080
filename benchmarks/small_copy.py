"""One small copy, where there is nothing to gain."""

import torch

from .harness import Workload, compiled_variants
from .modelled import Example


def model(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.to("cuda", non_blocking=True) @ weight).relu()


def example() -> Example:
    return Example(model, (torch.randn(16, 64).pin_memory(), torch.randn(64, 64, device="cuda")), calls=8)


def workload() -> Workload:
    return Workload(
        "4 KiB, pinned, and one matmul", compiled_variants(model, *example().args), calls_per_sample=200
    )
