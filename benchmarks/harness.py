"""Times the variants of one workload against each other, in one process."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Step = Callable[[], Any]
MIB = 2**20


@dataclass
class Workload:
    description: str
    # "eager" is the reference for results, and "stock" for speed.
    variants: dict[str, Step]
    # The parts, each run alone; the slowest is the physical bound.
    parts: dict[str, Step] = field(default_factory=dict)
    # Calls that are queued back to back before the host waits.
    calls_per_sample: int = 1
    tolerance: float = 2e-2
    # Further figures, from each variant's and part's.
    summarise: Callable[[dict[str, dict[str, float]]], dict[str, float]] = lambda figures: {}


def seconds(step: Step, calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(step: Step, samples: int = 9) -> float:
    return statistics.median([seconds(step) for _ in range(samples)])


def measure(workload: Workload, rounds: int = 31) -> dict[str, Any]:
    _check_results(workload)
    steps = workload.variants | workload.parts
    memory = {name: _memory(step, workload.calls_per_sample) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    # Taking turns spreads the drift of clocks and temperature over all variants alike.
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            samples[name].append(seconds(step, workload.calls_per_sample))
    times = {name: statistics.median(values) for name, values in samples.items()}
    figures = {name: {"ms": times[name] * 1e3} | memory[name] for name in steps}
    for name in workload.variants:
        figures[name]["times_stock"] = times["stock"] / times[name]
        if workload.parts:
            figures[name]["share_of_bound"] = max(times[part] for part in workload.parts) / times[name]
    result = {"kind": "measured", "description": workload.description, "figures": figures}
    return result | {"summary": workload.summarise(figures)}


def _check_results(workload: Workload) -> None:
    expected = workload.variants["eager"]()
    for name, step in workload.variants.items():
        actual = step()
        torch.cuda.synchronize()
        tolerance = workload.tolerance
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, msg=f"{name}: {{}}".format
        )


def _memory(step: Step, calls: int) -> dict[str, float]:
    """Above what is held between calls."""
    seconds(step, 2)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    seconds(step, max(calls, 8))
    return {
        "peak_mib": (torch.cuda.max_memory_allocated() - allocated) / MIB,
        "reserved_mib": (torch.cuda.max_memory_reserved() - reserved) / MIB,
    }


def compiled_variants(function: Callable[..., Any], *args: Any, **settings: Any) -> dict[str, Step]:
    stock = torch.compile(function, fullgraph=True, dynamic=settings.get("dynamic", False))
    ours = torch.compile(function, backend="fxpasses", fullgraph=True, **{"dynamic": False} | settings)
    return {"eager": lambda: function(*args), "stock": lambda: stock(*args), "fxpasses": lambda: ours(*args)}
