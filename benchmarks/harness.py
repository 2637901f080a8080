"""Checks the variants of one workload against eager, and times them against each other."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import fxpasses
from fxpasses.analysis import DeviceProfile
from fxpasses.analysis.torch_internals import tree_leaves
from fxpasses.explain.schedules import with_backward
from fxpasses.views.schedule import Schedule

Step = Callable[[], Any]
MIB = 2**20


@dataclass
class Example:
    """A function to compile, with what it is called on."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)

    def modelled(self, card: str | DeviceProfile) -> dict[str, Schedule]:
        options = self.options | {"fxpasses.profile": card}
        report = fxpasses.explain(self.function, *self.args, dynamic=False, options=options)
        return {"stock": report.before, "fxpasses": report.after}

    def variants(self, dynamic: bool | None = False, profile: DeviceProfile | None = None) -> dict[str, Step]:
        stock = torch.compile(self.function, dynamic=dynamic)
        options = self.options | ({"fxpasses.profile": profile} if profile else {})
        ours = torch.compile(self.function, backend="fxpasses", dynamic=dynamic, options=options or None)
        return {
            "eager": lambda: self.function(*self.args),
            "stock": lambda: stock(*self.args),
            "fxpasses": lambda: ours(*self.args),
        }


@dataclass
class Workload:
    description: str
    variants: dict[str, Step]
    # These get other values before each result is checked.
    inputs: Sequence[torch.Tensor]
    # The parts, each run alone; the slowest is the physical bound.
    parts: dict[str, Step] = field(default_factory=dict)
    # Calls that are queued back to back before the host waits.
    calls_per_sample: int = 1
    # The variants that read their inputs up to three calls early.
    prefetching: Collection[str] = ()
    # Of the error's norm, as a share of the result's.
    tolerance: float = 2e-2
    # The variants against which results are checked, and times are given.
    reference: str = "eager"
    baseline: str = "stock"
    # Where the workload is one compiled call, whose time the cost model can predict.
    example: Example | None = None


def check_results(workload: Workload) -> None:
    for name, step in workload.variants.items():
        # The first call compiles, which gives every stream time to finish.
        step()
        _change_values(workload.inputs)
        for _ in range(3 if name in workload.prefetching else 0):
            step()
        actual = _as_the_caller_reads(step())
        expected = _as_the_caller_reads(workload.variants[workload.reference]())
        for got, wanted in zip(actual, expected, strict=True):
            assert_near(got, wanted, workload.tolerance, name)


def assert_near(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, name: str) -> None:
    """Relative to the result's own size, since gradients can be smaller than any fixed tolerance."""
    size = float(expected.double().norm())
    if not 0 < size < torch.inf:
        raise AssertionError(f"{name} cannot be checked: the right result has a norm of {size}")
    error = float((actual.double() - expected.double()).norm()) / size
    if actual.shape != expected.shape or not error <= tolerance:
        raise AssertionError(f"{name} is wrong by {error:.1%} of the right result")


def _change_values(inputs: Sequence[torch.Tensor]) -> None:
    """Or a block that is read too early would still hold the right values, from the call before."""
    torch.cuda.synchronize()
    for tensor in inputs:
        tensor.detach().copy_(tensor.detach().roll(1))
    torch.cuda.synchronize()


def _as_the_caller_reads(result: Any) -> list[torch.Tensor]:
    """A caller waits for its own stream, and knows of no other."""
    tensors = [leaf.detach() for leaf in tree_leaves(result)]
    torch.cuda.current_stream().synchronize()
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def whole_call(forward: Step) -> Step:
    """With its backward, if it has one."""
    is_trained = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(forward()))
    return (lambda: with_backward(forward())) if is_trained else forward


def seconds(step: Step, calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def measure(workload: Workload, rounds: int, least_seconds: float = 0.0) -> dict[str, dict[str, float]]:
    """A short workload gets further rounds until `least_seconds` have passed."""
    steps = workload.variants | workload.parts
    memory = {name: _memory(step, workload.calls_per_sample) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    # Taking turns spreads the drift of clocks and temperature over all variants alike. The order varies,
    # since each finds the host's caches as the one before left them.
    order, end = random.Random(0), time.perf_counter() + least_seconds
    while len(samples[workload.baseline]) < rounds or time.perf_counter() < end:
        for name, step in order.sample(list(steps.items()), len(steps)):
            pinned_before = _pinned_bytes()
            step()
            samples[name].append(seconds(step, workload.calls_per_sample))
            memory[name]["pinned_mib"] += (_pinned_bytes() - pinned_before) / MIB
    times = {name: statistics.median(values) for name, values in samples.items()}
    figures = {name: {"ms": times[name] * 1e3} for name in steps}
    for name in workload.variants:
        figures[name][f"times_{workload.baseline}"] = times[workload.baseline] / times[name]
        if workload.parts:
            figures[name]["share_of_bound"] = max(times[part] for part in workload.parts) / times[name]
    return {name: figures[name] | memory[name] for name in steps}


def _memory(step: Step, calls: int) -> dict[str, float]:
    """Device memory above what is held between calls, and the pinned memory that torch had to add."""
    pinned = _pinned_bytes()
    seconds(step, 2)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    seconds(step, max(calls, 4))
    return {
        "peak_mib": (torch.cuda.max_memory_allocated() - allocated) / MIB,
        "reserved_mib": (torch.cuda.max_memory_reserved() - reserved) / MIB,
        "pinned_mib": (_pinned_bytes() - pinned) / MIB,
    }


def _pinned_bytes() -> int:
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


def bf16_matrix(rows: int, columns: int, place: str) -> torch.Tensor:
    """`place` is "cuda", "pinned" or "pageable". A product with it keeps the size of the values."""
    matrix = (torch.randn(rows, columns, device="cuda") / rows**0.5).bfloat16()
    if place == "cuda":
        return matrix
    if place == "pinned":
        return torch.empty_like(matrix, device="cpu", pin_memory=True).copy_(matrix)
    # The timing card's download writes nothing, and pages that were never written are far quicker to read.
    return torch.ones_like(matrix, device="cpu").copy_(matrix)
