"""24 bf16 layers whose weights stay in pinned host memory."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .harness import Example, Step, Workload, bf16_matrix

LAYERS, WIDTH = 24, 4096
# On an H100 a layer then takes about as long as its upload.
BATCH = 12288


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.hardtanh(F.linear(x, weight))


def model(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    for weight in weights:
        x = layer(x, weight.to("cuda", non_blocking=True))
    return x


def training_model(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    """The weights are frozen. Checkpointing makes backward upload them again, so that none is kept."""
    for weight in weights:
        x = checkpoint(model, x, [weight], use_reentrant=False)
    return x


def example(shrink: int = 1, compute_per_copy: float = 1.0) -> Example:
    layers, width = LAYERS if shrink == 1 else 3, WIDTH // shrink
    x = torch.randn(int(BATCH * compute_per_copy) // shrink, width, dtype=torch.bfloat16, device="cuda")
    return Example(model, (x, [bf16_matrix(width, width, "pinned") for _ in range(layers)]))


def layer_backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (gradient * (F.linear(x, weight).abs() < 1)) @ weight


class DoubleBuffered:
    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.weights, self.stream = weights, torch.cuda.Stream()
        self.layer, self.layer_backward = (torch.compile(f, dynamic=False) for f in (layer, layer_backward))

    def uploaded(self, weights: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        main = torch.cuda.current_stream()
        buffers = [torch.empty_like(weights[0], device="cuda") for _ in range(2)]
        free = [main.record_event()] * 2
        for index, weight in enumerate(weights):
            slot = index % 2
            self.stream.wait_event(free[slot])
            with torch.cuda.stream(self.stream):
                buffers[slot].copy_(weight, non_blocking=True)
            main.wait_stream(self.stream)
            yield buffers[slot]
            free[slot] = main.record_event()

    def infer(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.uploaded(self.weights):
            x = self.layer(x, weight)
        return x

    def train(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        """Like checkpointing, it keeps each layer's input and computes the rest again."""
        weights, inputs = self.uploaded([*self.weights, *reversed(self.weights)]), [x.detach()]
        for weight in itertools.islice(weights, len(self.weights)):
            inputs.append(self.layer(inputs[-1], weight))
        gradient = inputs.pop() * 2
        for weight in weights:
            gradient = self.layer_backward(gradient, inputs.pop(), weight)
        return (gradient / x.numel(),)


def _describe(x: torch.Tensor, weights: list[torch.Tensor]) -> str:
    return f"{len(weights)} bf16 layers of width {x.shape[1]}, batch {len(x)}"


def _upload_all(landing: torch.Tensor, weights: list[torch.Tensor]) -> None:
    for weight in weights:
        landing.copy_(weight, non_blocking=True)


def workload(shrink: int = 1, compute_per_copy: float = 1.0) -> Workload:
    made = example(shrink, compute_per_copy)
    x, weights = made.args
    resident, compute_only = [weight.cuda() for weight in weights], torch.compile(model, dynamic=False)
    return Workload(
        _describe(x, weights),
        made.variants() | {"by hand": functools.partial(DoubleBuffered(weights).infer, x)},
        weights,
        {"copy": lambda: _upload_all(resident[0], weights), "compute": lambda: compute_only(x, resident)},
    )


@torch.library.custom_op("fxpasses_benchmarks::clamp", mutates_args=())
def clamp(x: torch.Tensor) -> torch.Tensor:
    return F.hardtanh(x)


clamp.register_fake(torch.empty_like)


def with_a_custom_op(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    for weight in weights:
        x = clamp(F.linear(x, weight.to("cuda", non_blocking=True)))
    return x


def custom_op_workload(shrink: int = 1) -> Workload:
    x, weights = example(shrink).args
    without = {"without the op": Example(model, (x, weights)).variants()["fxpasses"]}
    variants = Example(with_a_custom_op, (x, weights)).variants() | without
    return Workload(f"{_describe(x, weights)}, each with a custom op", variants, weights)


def training_workload(shrink: int = 1) -> Workload:
    x, weights = example(shrink).args
    x.requires_grad_()

    def step(forward: Step) -> Step:
        return lambda: torch.autograd.grad(forward().float().square().mean(), x)

    resident = [weight.cuda() for weight in weights]
    compute_only = torch.compile(training_model, dynamic=False)
    forwards = Example(training_model, (x, weights)).variants()
    return Workload(
        f"{_describe(x, weights)}, forward and backward",
        {name: step(forward) for name, forward in forwards.items()}
        | {"by hand": functools.partial(DoubleBuffered(weights).train, x)},
        weights,
        {
            "copy": lambda: _upload_all(resident[0], weights * 2),
            "compute": step(lambda: compute_only(x, resident)),
        },
        # Rounding differs in each of the layers of the hand-written backward.
        tolerance=5e-2,
    )
