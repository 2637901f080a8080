"""Follows each piece of `explain`'s advice, and times the call before and after on the device.

    fxpasses simulate --time -m benchmarks.advice

Each case gives a function, its arguments and its options: as first written, or with the advice followed.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

import fxpasses

Case = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
WIDTH, HALF = 2048, torch.bfloat16


def _rows(count: int, dtype: torch.dtype = HALF) -> torch.Tensor:
    return torch.empty(count, WIDTH, dtype=dtype, device="cuda")


def _weights(count: int, is_pinned: bool = True) -> list[torch.Tensor]:
    return [torch.empty(WIDTH, WIDTH, dtype=HALF, pin_memory=is_pinned) for _ in range(count)]


def _streamed(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    for weight in weights:
        x = x @ weight.to("cuda", non_blocking=True)
    return x


def pin(is_followed: bool) -> Case:
    return _streamed, (_rows(64), _weights(3, is_followed)), {}


def resident(is_followed: bool) -> Case:
    weights = [nn.Parameter(w.cuda() if is_followed else w, requires_grad=False) for w in _weights(3)]
    return _streamed, (_rows(64), weights), {}


def prefetch_budget(is_followed: bool) -> Case:
    options = {
        "fxpasses.max_prefetch_bytes": "1GiB" if is_followed else "1MiB",
        "fxpasses.always_overlap": True,
    }
    return _streamed, (_rows(12288), _weights(4)), options


def one_graph(is_followed: bool) -> Case:
    def blocks(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
        x = _streamed(x, weights[:1])
        if not is_followed:
            print(end="")
        x = _streamed(x, weights[1:2])
        if not is_followed:
            print(end="")
        return _streamed(x, weights[2:])

    return blocks, (_rows(8192), _weights(3)), {}


def tf32(is_followed: bool) -> Case:
    torch.set_float32_matmul_precision("high" if is_followed else "highest")
    return (lambda x, w: x @ w), (_rows(WIDTH, torch.float32), _rows(WIDTH, torch.float32)), {}


def compute_on_gpu(is_followed: bool) -> Case:
    x, w = torch.zeros(512, 512, pin_memory=True), torch.zeros(512, 512, pin_memory=True)
    return (lambda x, w: x.cuda() @ w.cuda()) if is_followed else (lambda x, w: (x @ w).cuda()), (x, w), {}


def cuda_graphs(is_followed: bool) -> Case:
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(64))).cuda()
    return model, (torch.empty(8, 8, device="cuda"),), {"triton.cudagraphs": is_followed}


def offload(is_followed: bool) -> Case:
    from accelerate import cpu_offload

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, dtype=HALF) for _ in range(6)))
    return fxpasses.offload(model, "26MiB") if is_followed else cpu_offload(model, "cuda"), (_rows(8),), {}


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (pin, resident, prefetch_budget, one_graph, tf32, compute_on_gpu, cuda_graphs, offload)
}


@contextmanager
def built(kind: str, is_followed: bool) -> Iterator[Case]:
    precision = torch.get_float32_matmul_precision()
    try:
        with torch.no_grad():
            yield CASES[kind](is_followed)
    finally:
        torch.set_float32_matmul_precision(precision)


def seconds_of(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> float:
    torch.compiler.reset()
    compiled, samples = torch.compile(function, backend="fxpasses", options=options), []
    for _ in range(105):
        start = time.perf_counter()
        compiled(*args)
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[5:])


def main() -> None:
    for kind in CASES:
        with built(kind, False) as (function, args, options):
            report = fxpasses.explain(function, *args, options=options)
            before = seconds_of(function, args, options)
        with built(kind, True) as case:
            after = seconds_of(*case)
        assert report.answer and report.answer.advice
        advice = report.answer.advice
        promised = report.after.seconds / advice.seconds
        print(f"{advice.kind:16} modelled {promised:5.2f}x, timed {before / after:5.2f}x")


if __name__ == "__main__":
    main()
