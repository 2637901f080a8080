"""Offloaded mixtures of experts with Qwen3 30B A3B's shapes, against bounds that no choice of ours can move.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.experts`, or with plain python on a GPU.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fxpasses
from fxpasses.card.environment import current_mode

from .harness import Step
from .host_usage import without_copying_values
from .large_models import GIB, forget, forward, link_time, run_named, time_of, weight_bytes
from .offload import GPU

EXPERTS, CHOSEN, LAYERS = 128, 8, 48
DECODE_TARGET = 1.1
HIT_RATES = (0.5, 0.7)


def qwen3_30b(device: torch.device | str, layers: int, implementation: str | None = None) -> Any:
    """Its weights are never written, so they hold no useful values."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128, "vocab_size": 151936}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes, **routing)
        options = {"dtype": torch.bfloat16, "experts_implementation": implementation}
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    return model.to_empty(device=device).eval()


def expert_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.dim() == 3)


def against_the_bound(implementation: str) -> bool:
    """With 4 layers and two fifths of their bytes as the budget.

    A token's bound is the resident model's time plus the link's for all that it chooses. A prompt's is the
    longer of the resident model's time and the link's for the bytes past the budget.
    """
    resident, model = qwen3_30b(GPU, 4, implementation), qwen3_30b("cpu", 4, implementation)
    budget, table = weight_bytes(model) * 2 // 5, model.get_input_embeddings().weight.nbytes
    bounds = {
        4096: max(time_of(forward(resident, 4096)), link_time(weight_bytes(model) - table - budget)),
        1: time_of(forward(resident, 1)) + link_time(expert_bytes(model) * CHOSEN // EXPERTS),
    }
    del resident
    fxpasses.offload(model, budget)
    for tokens, bound in bounds.items():
        time = time_of(forward(model, tokens))
        print(f"  {tokens:>5} tokens: {time * 1e3:6.1f} ms: {time / bound:.2f} times the bound", flush=True)
    return time / bound <= DECODE_TARGET


def as_one_graph(model: Any) -> Step:
    ids = torch.zeros(1, 1, dtype=torch.long, device=GPU)
    with torch.no_grad():
        model(ids, use_cache=False)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(ids, use_cache=False).logits
    # The model is named so that it lives as long as the graph.
    return lambda: (model, graph.replay(), logits.cpu())[-1]


def full_shape() -> bool:
    """All 48 layers in 20 GiB. The resident model would not fit, so its layers share their weights."""
    import accelerate

    def say(name: str, seconds: float) -> None:
        print(f"  {name}: {seconds * 1e3:.1f} ms, {1 / seconds:.1f} tokens a second", flush=True)

    resident = qwen3_30b(GPU, 1)
    resident.model.layers.extend([resident.model.layers[0]] * (LAYERS - 1))
    resident.config.num_hidden_layers = LAYERS
    say("resident, eager", time_of(forward(resident, 1)))
    say("resident, one CUDA graph", time_of(as_one_graph(resident)))
    del resident
    forget()

    model = qwen3_30b("cpu", LAYERS)
    with without_copying_values():
        fxpasses.offload(model, 20 * GIB, max_pinned_bytes=64 * GIB)
    copying = link_time(expert_bytes(model) * CHOSEN // EXPERTS)
    print(
        f"  the cache holds {fxpasses.placement(model).cache_bytes / expert_bytes(model):.0%} of the experts"
    )
    say("fxpasses, eager", time_of(forward(model, 1)))
    say("fxpasses, one CUDA graph", time := time_of(as_one_graph(model)))
    for rate in HIT_RATES if current_mode() else ():
        say(f"the same, modelled for {rate:.0%} of hits", time - rate * copying)
    del model
    forget()

    model, limits = qwen3_30b("cpu", LAYERS), {0: 20 * GIB, "cpu": 64 * GIB}
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=model._no_split_modules)
    say(
        "accelerate", theirs := time_of(forward(accelerate.dispatch_model(model, places, main_device=GPU), 1))
    )
    return time < theirs


RUNS: dict[str, Callable[[], bool]] = {
    "auto": functools.partial(against_the_bound, "auto"),
    "grouped-mm": functools.partial(against_the_bound, "grouped_mm"),
    "full-shape": full_shape,
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "experts", __doc__))
