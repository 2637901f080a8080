"""The modules that the files in released/ were saved from."""

import torch
from torch import nn


class Warmup(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


def layers(x, weight):
    return x.cuda() @ weight.cuda()


def stack():
    """With the same weights under any torch."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    for number, weight in enumerate(model.parameters()):
        weight.data = torch.arange(weight.numel()).add(number).sin().view(weight.shape) / 4
    return model


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 8, device=model[0].weight.device)).square().sum().backward()
        optimizer.step()


RACY = """\
import torch
with torch.cuda.stream(torch.cuda.Stream()):
    x = torch.ones(4, device="cuda")
x * 2
"""
