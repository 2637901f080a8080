"""Offloaded mixtures of experts with Qwen3 30B A3B's shapes, against bounds that no choice of ours can move.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.experts`, or with plain python on a GPU.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import fxpasses
from fxpasses.card.environment import current_mode

from .large_models import offloaded
from .shapes import CHOSEN, EXPERTS, qwen3_30b, weight_bytes
from .timing import GIB, GPU, forget, forward, link_time, mapped_read_time, run_named, time_of, token_time

LAYERS = 48
DECODE_TARGET, PREFILL_TARGET = 1.1, 1.15
HIT_RATES = (0.5, 0.7)


def expert_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.dim() == 3)


def as_one_graph(model: Any) -> float:
    return token_time(model, is_compiled=True, backend="fxpasses")


def prefill(implementation: str, layers: int = 4) -> bool:
    """With two fifths of the weights' bytes as the budget.

    The bound is the longer of the resident model's time and the link's for the bytes past the budget.
    """
    resident, model = qwen3_30b(GPU, 4, implementation), qwen3_30b("cpu", layers, implementation)
    budget, table = weight_bytes(model) * 2 // 5, model.get_input_embeddings().weight.nbytes
    bound = max(
        time_of(forward(resident, 4096)) * layers / 4, link_time(weight_bytes(model) - table - budget)
    )
    del resident
    time = time_of(forward(offloaded(model, budget), 4096))
    print(f"  4,096 tokens: {time * 1e3:.1f} ms: {time / bound:.2f} times the bound", flush=True)
    return time / bound <= PREFILL_TARGET


def decode() -> bool:
    """With 4 layers, each token one CUDA graph. The bound is the resident graph, and then the misses."""
    resident, model = as_one_graph(qwen3_30b(GPU, 4)), qwen3_30b("cpu", 4)
    forget()
    time = as_one_graph(offloaded(model, weight_bytes(model) * 2 // 5))
    misses = missed_bytes(model)
    copied, read = (time / (resident + each(misses)) for each in (link_time, mapped_read_time))
    print(
        f"  1 token: {time * 1e3:.1f} ms, resident {resident * 1e3:.1f}: {copied:.2f} times the bound at a "
        f"copy's rate, and {read:.2f} at a kernel's",
        flush=True,
    )
    return copied <= DECODE_TARGET


def eager_decode() -> bool:
    """The same with no graph, where the host may wait for each lookup and send the misses itself."""
    resident, model = token_time(qwen3_30b(GPU, 4)), qwen3_30b("cpu", 4)
    time = token_time(offloaded(model, weight_bytes(model) * 2 // 5))
    ratio = time / (resident + link_time(missed_bytes(model)))
    print(
        f"  1 token: {time * 1e3:.1f} ms, resident {resident * 1e3:.1f}: {ratio:.2f} times the bound",
        flush=True,
    )
    return ratio <= DECODE_TARGET


def missed_bytes(model: Any) -> int:
    """Of a token. On the timing card every lookup misses."""
    report = fxpasses.placement(model)
    share = 1 if current_mode() else report.missed_bytes / report.chosen_bytes
    return int(share * expert_bytes(model) * CHOSEN / EXPERTS)


def full_shape() -> bool:
    """All 48 layers in 20 GiB. The resident model would not fit, so its layers share their experts."""
    import accelerate

    def say(name: str, seconds: float) -> None:
        print(f"  {name}: {seconds * 1e3:.1f} ms, {1 / seconds:.1f} tokens a second", flush=True)

    resident, experts = qwen3_30b("meta", LAYERS), qwen3_30b(GPU, 1).model.layers[0].mlp.experts
    for layer in resident.model.layers:
        del layer.mlp.experts
    for layer in resident.to_empty(device=GPU).model.layers:
        layer.mlp.experts = experts
    say("resident, eager", token_time(resident))
    say("resident, one CUDA graph", as_one_graph(resident))
    del resident, experts, layer
    forget()

    model = offloaded(qwen3_30b("cpu", LAYERS), 20 * GIB)
    copying = mapped_read_time(expert_bytes(model) * CHOSEN // EXPERTS)
    print(
        f"  the cache holds {fxpasses.placement(model).cache_bytes / expert_bytes(model):.0%} of the experts"
    )
    say("fxpasses, eager", token_time(model))
    say("fxpasses, one CUDA graph", time := as_one_graph(model))
    for rate in HIT_RATES if current_mode() else ():
        say(f"the same, modelled for {rate:.0%} of hits", time - rate * copying)
    del model
    forget()

    model, limits = qwen3_30b("cpu", LAYERS), {0: 20 * GIB, "cpu": 64 * GIB}
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=model._no_split_modules)
    say(
        "accelerate",
        theirs := token_time(accelerate.dispatch_model(model, places, main_device=GPU), tokens=1),
    )
    return time < theirs


RUNS: dict[str, Callable[[], bool]] = {
    "decode": decode,
    "eager-decode": eager_decode,
    "prefill": functools.partial(prefill, "auto"),
    "prefill-grouped-mm": functools.partial(prefill, "grouped_mm"),
    "prefill-24-layers": functools.partial(prefill, "auto", 24),
    "full-shape": full_shape,
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "experts", __doc__))
