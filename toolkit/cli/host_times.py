"""Measures the host's times of a device profile, as differences between small compiled functions.

An op that is timed in a loop of its own stays in the processor's caches, and seems several times cheaper
than it is among the other lines of a compiled function.
"""

import random
import statistics
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxpasses.passes import CoalesceTransfers, LowerTransfers, OverlapTransfers, Pass
from fxpasses.passes.infra.switches import config

FEW, MANY = 4, 24


def measure_host_times(rounds: int = 200) -> dict[str, Any]:
    """By the names of `DeviceProfile`'s fields."""
    with config.patch(disable=False):
        return host_times_from(median_seconds(probes(), rounds))


def probes() -> dict[str, Callable[[], Any]]:
    """Each layer is an upload and a matmul."""
    packing, overlapping = CoalesceTransfers(always_coalesce=True), OverlapTransfers(always_overlap=True)
    return {
        "few": _compiled(FEW, []),
        "many": _compiled(MANY, []),
        "many of one weight": _compiled(MANY, [], _layers_of_one_weight),
        "many with kernels": _compiled(MANY, [], _layers_with_kernels),
        "few packed": _compiled(FEW, [packing]),
        "many packed": _compiled(MANY, [packing]),
        "many overlapped": _compiled(MANY, [overlapping]),
    }


def host_times_from(taken: dict[str, float]) -> dict[str, Any]:
    each_input = max(taken["many"] - taken["many of one weight"], 0) / (MANY - 1)
    each_layer = (taken["many"] - taken["few"]) / (MANY - FEW)
    launch = (each_layer - each_input) / 2
    each_packed = (taken["many packed"] - taken["few packed"]) / (MANY - FEW) - each_layer + launch
    times = {
        "entry_time": taken["few"] - FEW * each_layer - each_input,
        "input_time": each_input,
        "launch_time": launch,
        "triton_launch_time": (taken["many with kernels"] - taken["many"]) / MANY,
        "packed_tensor_time": each_packed,
        "packing_time": taken["few packed"] - taken["few"] + (FEW - 1) * launch - FEW * each_packed,
        "copy_stream_time": (taken["many overlapped"] - taken["many"]) / MANY + launch,
    }
    # Noise can outweigh a small difference.
    return {name: max(seconds, 0.0) for name, seconds in times.items()}


def _layers(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = x @ weight.to("cuda", non_blocking=True)
    return x


def _layers_of_one_weight(x: Tensor, weights: list[Tensor]) -> Tensor:
    return _layers(x, [weights[0]] * len(weights))


def _layers_with_kernels(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = _layers(x, [weight]).relu()
    return x


def _compiled(count: int, passes: list[Pass], layers: Callable[..., Tensor] = _layers) -> Callable[[], Any]:
    # Dynamo keeps only a few versions of one function's code, and tries each in turn.
    function = types.FunctionType(layers.__code__.replace(), globals())
    options: dict[str, Any] = {"fxpasses.pipeline": [LowerTransfers(), *passes]}
    compiled = torch.compile(function, backend="fxpasses", dynamic=False, options=options)
    x, weights = torch.eye(16).cuda(), [torch.eye(16).pin_memory() for _ in range(count)]
    return lambda: compiled(x, weights)


def median_seconds(steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The steps take turns, so that a slow spell of the host falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in random.sample(list(steps.items()), len(steps)):
            step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
