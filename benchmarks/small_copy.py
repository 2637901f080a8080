"""One small copy, where there is nothing to gain."""

import torch

from .harness import Example, Workload


def model(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.to("cuda", non_blocking=True) @ weight).relu()


def workload(shrink: int = 1) -> Workload:
    """It is too small to shrink."""
    x, weight = torch.randn(16, 64).pin_memory(), torch.randn(64, 64, device="cuda")
    landing = x.cuda()
    by_hand = {"by hand": lambda: (landing.copy_(x, non_blocking=True) @ weight).relu_()}
    example = Example(model, (x, weight))
    variants = example.variants() | by_hand
    return Workload("4 KiB, pinned, and one matmul", variants, [x], calls_per_sample=200, example=example)
