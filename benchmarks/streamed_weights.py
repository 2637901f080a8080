"""24 bf16 layers whose weights stay in pinned host memory."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .harness import MIB, Step, Workload, compiled_variants, median_seconds
from .modelled import Example

LAYERS, WIDTH = 24, 4096
# Where the cost model has copy and compute equal. A GPU run finds the balance by measuring.
MODELLED_BATCH = 11264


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


def example(compute_per_copy: float = 1.0, trains: bool = False) -> Example:
    weights = [torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16, pin_memory=True) for _ in range(LAYERS)]
    x = torch.empty(int(MODELLED_BATCH * compute_per_copy), WIDTH, dtype=torch.bfloat16, device="cuda")
    return Example(training_model if trains else model, (x.requires_grad_(trains), weights))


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


@functools.cache
def host_weights() -> list[torch.Tensor]:
    made = (torch.randn(WIDTH, WIDTH, device="cuda") / WIDTH**0.5 for _ in range(LAYERS))
    return [weight.bfloat16().cpu().pin_memory() for weight in made]


def workload(compute_per_copy: float = 1.0, trains: bool = False) -> Workload:
    weights = host_weights()
    resident = [weight.cuda() for weight in weights]

    def copy_only() -> None:
        for weight in weights:
            resident[0].copy_(weight, non_blocking=True)

    def batch(rows: int) -> torch.Tensor:
        return torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda")

    trial = functools.partial(model, batch(MODELLED_BATCH), resident)
    balance = median_seconds(copy_only) / median_seconds(trial)
    x = batch(256 * max(round(MODELLED_BATCH * balance * compute_per_copy / 256), 1))
    description = f"{LAYERS} layers of {WIDTH}x{WIDTH} bf16, batch {len(x)}"
    if trains:
        return _training(description, x.requires_grad_(), weights, resident, copy_only)
    compute_only = torch.compile(model, dynamic=False)

    def summarise(figures: dict[str, dict[str, float]]) -> dict[str, float]:
        extra = figures["fxpasses"]["peak_mib"] - figures["compute"]["peak_mib"]
        return {"layers_resident": extra * MIB / weights[0].nbytes}

    return Workload(
        description,
        compiled_variants(model, x, weights)
        | {"by hand": functools.partial(DoubleBuffered(weights).infer, x)},
        {"copy": copy_only, "compute": lambda: compute_only(x, resident)},
        summarise=summarise,
    )


def _training(
    description: str,
    x: torch.Tensor,
    weights: list[torch.Tensor],
    resident: list[torch.Tensor],
    copy_only: Step,
) -> Workload:
    def step(forward: Step) -> Step:
        return lambda: torch.autograd.grad(forward().float().square().mean(), x)

    compute_only = torch.compile(training_model, dynamic=False)
    return Workload(
        f"{description}, forward and backward",
        {name: step(forward) for name, forward in compiled_variants(training_model, x, weights).items()}
        | {"by hand": functools.partial(DoubleBuffered(weights).train, x)},
        {"copy": lambda: (copy_only(), copy_only()), "compute": step(lambda: compute_only(x, resident))},
    )
