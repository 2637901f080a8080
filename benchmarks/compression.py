"""`compress=True` beside the same model without it, and beside the bound that holds without it.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.compression`, or with plain python on a GPU.
The timing card's weights have no exceptions, so they keep 69.1% of their bytes where real ones keep 70.8%.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import fxpasses
from fxpasses.card.environment import current_mode

from .experts import as_one_graph, qwen3_30b
from .harness import seconds
from .large_models import GIB, forget, forward, link_time, llama_3_8b, run_named, time_of, weight_bytes
from .offload import Way, bytes_past, compiled

DECODE_TARGET, BYTES_TARGET, OFFLOAD_TARGET, NOISE = 1.3, 0.76, 2, 1.02


def _step(
    make: Callable[[], Any], budget: int, tokens: int, way: Way, compress: bool
) -> tuple[float, float, int]:
    """The time of `offload` and of a step, and the bytes of that step."""
    forget()
    model = make()
    offloading = seconds(lambda: fxpasses.offload(model, budget, compress=compress))
    time = time_of(step := forward(compiled(model, way, "fxpasses"), tokens))
    if not current_mode():
        return offloading, time, fxpasses.placement(model).step_bytes
    before = fxpasses.testing.link_bytes()[0]
    step()
    return offloading, time, fxpasses.testing.link_bytes()[0] - before


def _both(
    make: Callable[[], Any], budget: int, tokens: int = 1, way: Way = "eager"
) -> tuple[list[float], float]:
    """Compressed over plain, for each figure of `_step`. And the compressed step's time."""
    plain, ours = (_step(make, budget, tokens, way, compress) for compress in (False, True))
    ratios = [mine / theirs for mine, theirs in zip(ours, plain, strict=True)]
    times = f"{ours[1] * 1e3:.1f} ms against {plain[1] * 1e3:.1f}, {1 / ratios[1]:.2f} times as fast"
    others = f"with {ratios[2]:.2f} of the bytes. offload takes {ratios[0]:.2f} as long"
    print(f"  {tokens:>5} tokens in {budget / GIB:.1f} GiB: {times}, {others}", flush=True)
    return ratios, ours[1]


def decode(way: Way, shares: tuple[float, ...] = (0.2, 0.5)) -> bool:
    """12 layers of Llama 3 8B. In a fifth of their bytes, little but `lm_head` is resident."""
    has_met, model = True, llama_3_8b("meta")
    for share in shares:
        budget = int(share * weight_bytes(model))
        (offloading, time, nbytes), ours = _both(llama_3_8b, budget, way=way)
        bound = link_time(bytes_past(budget, model))
        print(f"  {ours / bound:.2f} times the bound without compression", flush=True)
        has_met &= 1 / time >= DECODE_TARGET and nbytes <= BYTES_TARGET and offloading <= OFFLOAD_TARGET
    return has_met


def prefill() -> bool:
    budget = weight_bytes(llama_3_8b("meta")) // 2
    return all([_both(llama_3_8b, budget, tokens)[0][1] <= NOISE for tokens in (1024, 2048, 4096, 16384)])


def experts() -> bool:
    """4 layers of Qwen3 30B A3B. On the timing card every lookup misses."""
    budget = weight_bytes(qwen3_30b("meta", 4)) * 2 // 5
    return _both(functools.partial(qwen3_30b, "cpu", 4), budget)[0][2] <= BYTES_TARGET


def readme_example() -> bool:
    """All of Llama 3 8B under 12 GiB. So little then travels that the host bounds eager code."""
    _both(make := functools.partial(llama_3_8b, layers=32), 12 * GIB)
    times = []
    for compress in (True, False):
        forget()
        times.append(time_of(as_one_graph(fxpasses.offload(make(), 12 * GIB, compress=compress))))
    print(f"  1 token as one CUDA graph: {times[0] * 1e3:.1f} ms against {times[1] * 1e3:.1f}", flush=True)
    return times[1] / times[0] >= DECODE_TARGET


RUNS: dict[str, Callable[[], bool]] = {
    "decode": functools.partial(decode, "eager"),
    "decode-blocks": functools.partial(decode, "blocks", (0.5,)),
    "prefill": prefill,
    "experts": experts,
    "readme": readme_example,
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "compression", __doc__))
