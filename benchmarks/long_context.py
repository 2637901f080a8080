"""Long prompts, long LoRA steps and long videos, compiled by block, with no option given.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.long_context NAME`, or with plain python on a
GPU. The card keeps to the wall clock, so most runs have only a few of the model's layers.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fxpasses
from fxpasses.testing import capture

from . import shapes
from .harness import seconds
from .host_usage import without_copying_values
from .large_models import offloaded
from .timing import GIB, GPU, forget, run_named, time_of

SHARE_TARGET, DECODE_TARGET, PEAK_TARGET = 0.75, 2, 0.1


def _ids(tokens: int) -> torch.Tensor:
    return torch.full((1, tokens), 7, device=GPU)


def _by_block(decoder: Any) -> None:
    for module in (*decoder.layers, decoder.norm):
        module.compile(backend="fxpasses")


def _share_of_the_bound(time: float, model: Any, tokens: int, matmuls: float, attentions: float) -> bool:
    square = torch.empty(8192, 8192, dtype=torch.bfloat16, device=GPU)
    rate, config = 2 * 8192**3 / time_of(lambda: square @ square), model.config
    attention = 2 * tokens * config.hidden_size * config.num_hidden_layers
    layers = sum(each.nbytes for name, each in model.named_parameters() if ".layers." in name)
    share = tokens * (matmuls * layers + attentions * attention) / rate / time
    print(f"  {tokens:,} tokens on {config.num_hidden_layers} layers: {time:.1f} s, {share:.0%} of the bound")
    return share >= SHARE_TARGET


@torch.no_grad()
def prompt(tokens: int, layers: int) -> bool:
    """The first call compiles, so it is made of a short prompt whose sizes are symbols."""
    model = offloaded(shapes.llama_3_8b(layers=layers), None)
    _by_block(model.model)
    model(_ids(1024), logits_to_keep=1), model(_ids(2048), logits_to_keep=1)
    return _share_of_the_bound(seconds(lambda: model(_ids(tokens), logits_to_keep=1)), model, tokens, 1, 1)


def lora(tokens: int, layers: int, card_share: float = 1.0) -> bool:
    """With checkpointing, a step is three passes of the matmuls and 4.5 of attention."""
    import peft

    torch.cuda.set_per_process_memory_fraction(card_share)
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(
        shapes.llama_3_8b(layers=layers), config, autocast_adapter_dtype=False
    ).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(each for each in offloaded(model, None).parameters() if each.requires_grad)
    _by_block(decoder := model.get_base_model().model)

    def step() -> None:
        decoder(_ids(tokens), use_cache=False).last_hidden_state.sum().backward()
        optimizer.step(), optimizer.zero_grad()

    return _share_of_the_bound([seconds(step) for _ in range(2)][-1], model, tokens, 3, 4.5)


@torch.no_grad()
def token(behind: int = 128_000) -> bool:
    """All 32 layers, uncompiled, with a cache that is filled and not computed."""

    def token_time(model: Any, **options: Any) -> float:
        cache = transformers.DynamicCache(config=model.config, **options)

        def fill(*_: Any) -> None:
            for layer in range(len(cache.layers)):
                cache.update(*torch.empty(2, 1, 8, behind, 128, dtype=torch.bfloat16, device=GPU), layer)

        with model.model.norm.register_forward_hook(fill):
            model(_ids(1), cache=cache)
        return [seconds(lambda: model(_ids(1), cache=cache).logits.cpu()) for _ in range(6)][-1]

    with without_copying_values():
        theirs = token_time(shapes.llama_3_8b(GPU, layers=32), offloading=True)
    forget()
    ours = token_time(offloaded(shapes.llama_3_8b(layers=32), None))
    print(
        f"  {ours:.2f} s, and transformers' offloaded cache {theirs:.2f}: {theirs / ours:.1f} times as fast"
    )
    return theirs >= DECODE_TARGET * ours


@torch.no_grad()
def video(blocks: int = 4) -> bool:
    """Wan 14B at 1024x1024 and 153 frames, in 12 GiB."""
    import diffusers

    torch.cuda.set_per_process_memory_fraction(12 * GIB / torch.cuda.mem_get_info()[1])
    model = offloaded(shapes.unwritten(lambda: diffusers.WanTransformer3DModel(num_layers=blocks)), None)
    model.compile_repeated_blocks(backend="fxpasses")
    blank = functools.partial(torch.empty, dtype=torch.bfloat16, device=GPU)
    time = [
        seconds(lambda: model(blank(1, 16, 39, 128, 128), blank(1), blank(1, 512, 4096))) for _ in range(2)
    ][-1]
    square, tokens = blank(8192, 8192), 39 * 64 * 64
    flops = tokens * (shapes.weight_bytes(model.blocks) + blocks * 4 * tokens * 5120)
    bound = flops / (2 * 8192**3) * time_of(lambda: square @ square)
    print(f"  {blocks} blocks: {time:.1f} s, {bound / time:.0%} of the bound")
    return True


@torch.no_grad()
def peaks() -> bool:
    """`peak_memory` beside the allocator's own peak, for the zoo's models in large batches."""
    from . import model_zoo

    errors = []
    for name in ("gpt2", "bert", "t5", "llama", "vit", "whisper", "resnet"):
        model = getattr(model_zoo, name)()
        inputs = [each.repeat(2**15, *[1] * (each.dim() - 1)).to(GPU) for each in model.inputs(4)]
        function = functools.partial(model.call, model.module.eval().to(GPU))
        modelled = fxpasses.analysis.peak_memory(capture(function, *inputs, stage="post_grad")).example_bytes
        (compiled := torch.compile(function))(*inputs)
        before, _ = torch.cuda.memory_allocated(), torch.cuda.reset_peak_memory_stats()
        compiled(*inputs)
        errors.append(modelled / (torch.cuda.max_memory_allocated() - before) - 1)
        print(f"  {name}: {modelled / 2**20:,.0f} MiB, {errors[-1]:+.0%}", flush=True)
        forget()
    return max(map(abs, errors)) <= PEAK_TARGET


RUNS: dict[str, Callable[[], bool]] = {
    "peaks": peaks,
    "token": token,
    "prompt": functools.partial(prompt, 1_000_000, 2),
    "lora": functools.partial(lora, 160_000, 6),
    # As tight as 32 layers of 160,000 tokens are on the whole card.
    "lora-deep": functools.partial(lora, 20_000, 32, 1 / 8),
    "video": video,
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "long_context", __doc__))
