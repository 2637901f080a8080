"""Offloaded models of real shapes, each against a bound that none of fxpasses' choices can move.

The bound is the longer of the resident model's time and the link's time for the bytes past the budget.
Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.large_models`, or with plain python on a GPU.
"""

import argparse
import functools
import gc
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fxpasses
from fxpasses.card.environment import current_mode

from .harness import Step, seconds
from .offload import GPU, Way, bytes_past, compiled

GIB = 2**30
# Around the length at which copies and compute take equally long, on each card.
LENGTHS = (1024, 2048, 4096, 8192)
DECODE_TARGET, PREFILL_TARGET = 1.2, 1.25


def llama_3_8b(device: torch.device | str = "cpu", layers: int = 12) -> Any:
    """Its weights are never written, so they hold no useful values. The real model has 32 layers."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to_empty(device=device).eval()


def weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def time_of(step: Step) -> float:
    return statistics.median([seconds(step) for _ in range(6)][3:])


def link_time(nbytes: int) -> float:
    source = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    return nbytes / source.nbytes * time_of(lambda: source.to(GPU, non_blocking=True))


def forward(model: Any, tokens: int) -> Step:
    """As in `generate`, the host waits for the logits."""
    ids = torch.zeros(max(tokens // 1024, 1), min(tokens, 1024), dtype=torch.long, device=GPU)
    return torch.no_grad()(lambda: model(ids, use_cache=False, logits_to_keep=1).logits.cpu())


def forget() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def against_the_bound(way: Way, backend: str = "fxpasses", lengths: tuple[int, ...] = (1, *LENGTHS)) -> bool:
    """With half the weights' bytes as the budget. Tells whether each length has met its target."""
    resident = compiled(llama_3_8b(GPU), way, "inductor")
    resident_times = [time_of(forward(resident, tokens)) for tokens in lengths]
    del resident
    forget()
    model, has_met = llama_3_8b(), True
    copying = link_time(bytes_past(budget := weight_bytes(model) // 2, model))
    compiled(fxpasses.offload(model, budget), way, backend)
    for tokens, resident_time in zip(lengths, resident_times, strict=True):
        time = time_of(forward(model, tokens))
        ratio = time / max(resident_time, copying)
        has_met &= ratio <= (DECODE_TARGET if tokens == 1 else PREFILL_TARGET)
        times = f"{time * 1e3:6.1f} ms, resident {resident_time * 1e3:6.1f}, link {copying * 1e3:6.1f}"
        print(f"  {tokens:>5} tokens: {times}: {ratio:.2f} times the bound", flush=True)
    return has_met


def readme_example() -> bool:
    """All of Llama 3 8B under 12 GiB, a token at a time."""
    resident_time = time_of(forward(llama_3_8b(GPU, layers=32), 1))
    forget()
    model = llama_3_8b(layers=32)
    bound = max(link_time(bytes_past(12 * GIB, model)), resident_time)
    time = time_of(forward(fxpasses.offload(model, "12GiB"), 1))
    print(
        f"  Llama 3 8B in 12 GiB: {time * 1e3:.0f} ms a token, {time / bound:.2f} times the "
        f"{bound * 1e3:.0f} ms that the link allows. "
        f"Resident, in {weight_bytes(model) / GIB:.0f} GiB: {resident_time * 1e3:.0f} ms"
    )
    return True


def _with_diffusers(level: str, model: Any) -> None:
    from diffusers.hooks import apply_group_offloading

    options: dict[str, Any] = {"offload_type": level, "use_stream": True, "record_stream": True}
    if level == "block_level":
        # It looks for blocks among a module's own children.
        model.lm_head.to(GPU)
        apply_group_offloading(model.model, GPU, num_blocks_per_group=1, **options)
    else:
        apply_group_offloading(model, GPU, **options)


def _with_accelerate(model: Any) -> None:
    import accelerate

    limits = {0: weight_bytes(model) // 2, "cpu": 2 * weight_bytes(model)}
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=model._no_split_modules)
    accelerate.dispatch_model(model, places, main_device=GPU)


PEERS: dict[str, tuple[Callable[[Any], None], Way]] = {
    "diffusers, by block": (functools.partial(_with_diffusers, "block_level"), "eager"),
    "diffusers, by block, compiled": (functools.partial(_with_diffusers, "block_level"), "blocks"),
    "diffusers, by leaf": (functools.partial(_with_diffusers, "leaf_level"), "eager"),
    "diffusers, by leaf, compiled": (functools.partial(_with_diffusers, "leaf_level"), "blocks"),
    "accelerate": (_with_accelerate, "eager"),
}


def _time_and_peak(place: Callable[[Any], Any], way: Way, backend: str, tokens: int) -> tuple[float, int]:
    forget()
    before, model = torch.cuda.memory_allocated(), llama_3_8b()
    place(model)
    time = time_of(step := forward(compiled(model, way, backend), tokens))
    torch.cuda.reset_peak_memory_stats()
    seconds(step)
    return time, torch.cuda.max_memory_allocated() - before


def beside_peers() -> bool:
    """The peers set their own peak of allocated memory. fxpasses gets the budget that gives no higher one."""
    is_ahead, least = True, llama_3_8b("meta").lm_head.weight.nbytes + 2**20
    for tokens in (1, 4096):
        activations = _time_and_peak(lambda model: model.to(GPU), "eager", "", tokens)[1]
        activations -= weight_bytes(llama_3_8b("meta"))
        for name, (place, way) in PEERS.items():
            theirs, peak = _time_and_peak(place, way, "inductor", tokens)
            within = functools.partial(fxpasses.offload, max_weight_bytes=max(peak - activations, least))
            ours, our_peak = _time_and_peak(within, way, "fxpasses", tokens)
            is_ahead &= ours <= theirs
            print(
                f"  {tokens:>5} tokens, {name}: {theirs * 1e3:.0f} ms in {peak / GIB:.2f} GiB; "
                f"fxpasses {ours * 1e3:.0f} ms in {our_peak / GIB:.2f} GiB",
                flush=True,
            )
    return is_ahead


RUNS: dict[str, Callable[[], bool]] = {
    "eager": functools.partial(against_the_bound, "eager"),
    "blocks": functools.partial(against_the_bound, "blocks"),
    "whole": functools.partial(against_the_bound, "whole", lengths=(1, 4096)),
    "stock-backend": functools.partial(against_the_bound, "whole", "inductor", (1, 4096)),
    "peers": beside_peers,
    "readme": readme_example,
}


def run_named(runs: dict[str, Callable[[], bool]], module: str, description: str | None) -> int:
    """Does the runs that the command line names. Each tells whether it has met its target."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("names", nargs="*", type=str.lower, help=f"default: all of {', '.join(runs)}")
    names = parser.parse_args().names or list(runs)
    if unknown := set(names) - set(runs):
        parser.error(f"unknown run {min(unknown)!r}; the valid ones are {', '.join(runs)}")
    if not torch.cuda.is_available() or current_mode() == "computing":
        parser.error("this needs a GPU, or `fxpasses simulate --time`")
    missed = []
    # diffusers' hooks make each block a compile of its own.
    with torch._dynamo.config.patch(recompile_limit=256):  # noqa: TID251
        for name in names:
            print(f"{name}, on the {torch.cuda.get_device_name()}")
            missed += [name] * (not runs[name]())
            forget()
    return bool(missed)


if __name__ == "__main__":
    sys.exit(run_named(RUNS, "large_models", __doc__))
