"""One small copy, where there is nothing to gain."""

import torch

from .harness import Workload, compiled_variants
from .modelled import Example


def model(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.to("cuda", non_blocking=True) @ weight).relu()


def example() -> Example:
    return Example(model, (torch.randn(16, 64).pin_memory(), torch.randn(64, 64, device="cuda")), calls=8)


def workload() -> Workload:
    x, weight = example().args
    landing = x.cuda()
    by_hand = {"by hand": lambda: (landing.copy_(x, non_blocking=True) @ weight).relu_()}
    variants = compiled_variants(model, x, weight) | by_hand
    return Workload("4 KiB, pinned, and one matmul", variants, calls_per_sample=200)
