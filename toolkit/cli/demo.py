"""The model of `fxpasses demo`."""

import torch
from torch import nn


class HostLinear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter((torch.randn(width, width) / width**0.5).pin_memory())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(x @ self.weight.to("cuda", non_blocking=True))


def demo_model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    width = 2048
    return nn.Sequential(*(HostLinear(width) for _ in range(6))), (torch.randn(1792, width, device="cuda"),)
