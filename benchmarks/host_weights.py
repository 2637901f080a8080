"""Runs an unmodified module on a GPU, with its inputs, and perhaps its weights, coming from the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class FromTheHost(nn.Module):
    """`call(model, *inputs)` gets what is uploaded here with plain `.to` calls."""

    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor], *, host_weights: bool) -> None:
        super().__init__()
        self.inner, self.host_weights = _Calling(model, call), host_weights
        for parameter in model.parameters():
            parameter.data = parameter.data.pin_memory() if host_weights else parameter.data.cuda()
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.cuda())

    def forward(self, *inputs: Any) -> torch.Tensor:
        inputs = tuple(value.to(torch.device("cuda"), non_blocking=True) for value in inputs)
        if not self.host_weights:
            return self.inner(*inputs)
        weights = {name: p.to("cuda", non_blocking=True) for name, p in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, weights, inputs)


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Any) -> torch.Tensor:
        return self.call(self.model, *inputs)
