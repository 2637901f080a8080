"""Programs as people write them, with no pass in mind. Each size is divided by `shrink`."""

from collections.abc import Callable

import torch
from torch import Tensor

from .harness import Example, Step, Workload, bf16_matrix

CALLS = 4


def _workload(description: str, example: Example, inputs: list[Tensor]) -> Workload:
    return Workload(description, example.variants(), inputs, calls_per_sample=CALLS, example=example)


def kept_results(shrink: int = 1) -> Workload:
    width = 4096 // shrink
    weight, x, kept = bf16_matrix(width, width, "cuda"), bf16_matrix(width // 2, width, "cuda"), []

    def embed(x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = x @ weight
        return hidden.cpu(), (hidden.relu() @ weight).argmax(-1)

    def keeping(step: Step) -> Step:
        def run() -> Tensor:
            kept.append(step()[0])
            return kept[-1]

        return run

    example = Example(embed, (x,))
    variants = {name: keeping(step) for name, step in example.variants().items()}
    description = "an embedding job that keeps each result on the host"
    return Workload(description, variants, [x], calls_per_sample=CALLS, example=example)


def small_pinned_inputs(shrink: int = 1) -> Workload:
    width = 4096 // shrink
    weight, x = (bf16_matrix(width, width, "cuda") for _ in range(2))
    batch = [bf16_matrix(64, width // 32, "pinned") for _ in range(32)]

    def step(batch: list[Tensor]) -> Tensor:
        features = torch.cat([tensor.to("cuda", non_blocking=True) for tensor in batch], 1)
        return features @ ((x @ weight) @ weight)

    description = "32 small pinned tensors, into a step that keeps the GPU busy"
    return _workload(description, Example(step, (batch,)), batch)


def small_pageable_inputs(shrink: int = 1) -> Workload:
    width = 2048 // shrink
    weight, batch = (
        bf16_matrix(width, 256, "cuda"),
        [bf16_matrix(64, width // 16, "pageable") for _ in range(16)],
    )

    def step(batch: list[Tensor]) -> Tensor:
        return torch.cat([tensor.to("cuda", non_blocking=True) for tensor in batch], 1) @ weight

    description = "16 small pageable tensors, into one matmul"
    return _workload(description, Example(step, (batch,)), batch)


def one_pinned_input(shrink: int = 1) -> Workload:
    width = 1024 // shrink
    weight, x = bf16_matrix(width, width, "cuda"), bf16_matrix(width // 2, width, "pinned")
    example = Example(lambda x: x.to("cuda", non_blocking=True) @ weight, (x,))
    return _workload("one pinned tensor, into one matmul", example, [x])


def scalar_metrics(shrink: int = 1, non_blocking: bool = False) -> Workload:
    width = 1024 // shrink
    weight, x = (bf16_matrix(width, width, "cuda") for _ in range(2))

    def step(x: Tensor) -> list[Tensor]:
        hidden = (x @ weight).float()
        return [
            (hidden - level / 20).abs().mean().to("cpu", non_blocking=non_blocking) for level in range(20)
        ]

    description = f"20 scalar metrics, each downloaded {'async' if non_blocking else 'with a wait'}"
    return _workload(description, Example(step, (x,)), [x])


def _block(x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.to("cuda", non_blocking=True)).relu()


def blocks(x: Tensor, weights: list[Tensor], block: Callable[[Tensor, Tensor], Tensor] = _block) -> Tensor:
    for weight in weights:
        x = block(x, weight)
    return x


def input_and_weights(shrink: int, place: str) -> tuple[Tensor, list[Tensor]]:
    width = 4096 // shrink
    return bf16_matrix(2 * width, width, "cuda"), [bf16_matrix(width, width, place) for _ in range(8)]


def pageable_weights(shrink: int = 1) -> Workload:
    x, weights = input_and_weights(shrink, "pageable")
    return _workload("8 layers whose weights are pageable", Example(blocks, (x, weights)), weights)


def graph_break_after_each_block(shrink: int = 1) -> Workload:
    x, weights = input_and_weights(shrink, "pinned")
    stock, ours = (torch.compile(_block, backend=name, dynamic=False) for name in ("inductor", "fxpasses"))
    variants = {
        "eager": lambda: blocks(x, weights),
        "stock": lambda: blocks(x, weights, stock),
        "fxpasses": lambda: blocks(x, weights, ours),
    }
    description = "8 layers with pinned weights, each compiled alone"
    example = Example(_block, (x, weights[0]))
    return Workload(description, variants, weights, calls_per_sample=CALLS, example=example)
