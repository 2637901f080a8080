"""Quantized models of real shapes, against bounds in their stored bytes and beside diffusers' own ways.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.quantized`, or with plain python on a GPU.
`flux-gguf` and `flux-fp8` are meant for `--card laptop`.
"""

import concurrent.futures
import functools
import math
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import fxpasses
from fxpasses.card.environment import current_mode
from fxpasses.offloading.adapters.transformers_formats import packed_mxfp4

from . import shapes
from .harness import seconds
from .host_usage import without_copying_values
from .large_models import offloaded
from .pipelines import by_groups
from .timing import GPU, link_time, mapped_read_time, run_named, token_time

DECODE_TARGET = 1.1
# Tokens a second, by the share of hits.
EXPERTS_TARGETS = {0.82: 50, 0.88: 65}


def _bytes(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8)


def _llama_70b_in_nf4() -> Any:
    import bitsandbytes as bnb

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256, "num_hidden_layers": 80}
    config = transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes)
    model, code = shapes.language_model(config, "cpu"), bnb.functional.get_4bit_type("nf4", "cpu")
    for name, old in [each for each in model.named_modules() if each[0].endswith("_proj")]:
        count, shape = old.weight.numel(), old.weight.shape
        new = bnb.nn.Linear4bit(*shape[::-1], False, torch.bfloat16, False, "nf4", device="meta")
        state = bnb.functional.QuantState(torch.empty(count // 64), shape, code, 64, "nf4", torch.bfloat16)
        options = {"quant_type": "nf4", "module": new, "bnb_quantized": True}
        new.weight = bnb.nn.Params4bit(_bytes(count // 2, 1), False, state, 64, False, **options)
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
    with without_copying_values(), fxpasses.offload_on_load(max_pinned_bytes="256GiB"):
        return nn.Module.cuda(model)


def _time_past_the_card(model: Any) -> float:
    stored = sum(each.nbytes for each in fxpasses.placement(model).weights)
    return link_time(stored - model.get_input_embeddings().weight.nbytes - torch.cuda.mem_get_info()[1])


def decode_70b() -> bool:
    bound, time = _time_past_the_card(model := _llama_70b_in_nf4()), token_time(model)
    print(f"  a token: {time:.3f} s, {time / bound:.2f} times the bound", flush=True)
    return time <= DECODE_TARGET * bound


def qlora_70b() -> bool:
    """On 1,024 tokens, with checkpointing."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(_llama_70b_in_nf4(), config, autocast_adapter_dtype=False).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    ids = torch.full((1, 1024), 7, device=GPU)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step(), optimizer.zero_grad()

    with without_copying_values():
        time = [seconds(step) for _ in range(3)][-1]
    print(f"  a step: {time:.2f} s, and the link needs {2 * _time_past_the_card(model):.2f}", flush=True)
    return True


def gpt_oss_120b() -> bool:
    """As one CUDA graph. On the timing card every lookup misses, so the hits are modelled."""
    config = transformers.GptOssConfig()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    stacks = {name: each.shape for name, each in model.named_parameters() if each.dim() == 3}
    for name in stacks:
        delattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
    model.to_empty(device="cpu")
    for name, (experts, inputs, outputs) in stacks.items():
        blocks, scales = _bytes(experts, outputs, inputs // 32, 16), _bytes(experts, outputs, inputs // 32)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, packed_mxfp4(blocks, scales, torch.bfloat16))
    time = token_time(offloaded(model, None), is_compiled=True, backend="fxpasses")
    stored = sum(map(math.prod, stacks.values())) * 17 // 32
    copying = mapped_read_time(stored * config.num_experts_per_tok // config.num_local_experts)
    print(f"  a token: {time * 1e3:.1f} ms, with {fxpasses.placement(model).cache_bytes / stored:.0%} cached")
    speeds = {rate: 1 / (time - rate * copying) for rate in EXPERTS_TARGETS if current_mode()}
    for rate, speed in speeds.items():
        print(f"  modelled for {rate:.0%} of hits: {speed:.1f} tokens a second", flush=True)
    return all(speed >= EXPERTS_TARGETS[rate] for rate, speed in speeds.items())


def _in_gguf(transformer: Any) -> None:
    """As `from_single_file` makes it of a file in Q8_0."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    for name, old in [each for each in transformer.named_modules() if type(each[1]) is nn.Linear]:
        new = GGUFLinear(old.in_features, old.out_features, compute_dtype=torch.bfloat16, device="meta")
        blocks = _bytes(old.out_features, old.in_features // 32 * 34)
        new.weight, new.bias = GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType.Q8_0), old.bias
        transformer.set_submodule(name, new)
    transformer._keep_in_fp32_modules = None


def _in_fp8(transformer: Any) -> None:
    transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


def _image_time(quantize: Callable[[Any], None], place: Callable[[Any], Any]) -> float:
    """Of the second image, in 8 steps."""
    pipeline = shapes.flux()
    with without_copying_values():
        quantize(pipeline.transformer), place(pipeline)
        return [seconds(lambda: pipeline("a", num_inference_steps=8, output_type="pt")) for _ in range(2)][-1]


def flux(quantize: Callable[[Any], None]) -> bool:
    import diffusers

    ways = {
        "fxpasses": functools.partial(fxpasses.offload, max_pinned_bytes="256GiB"),
        "enable_model_cpu_offload": diffusers.DiffusionPipeline.enable_model_cpu_offload,
        "enable_sequential_cpu_offload": diffusers.DiffusionPipeline.enable_sequential_cpu_offload,
        "groups with streams, by block": functools.partial(by_groups, "block_level"),
        "groups with streams, by leaf": functools.partial(by_groups, "leaf_level"),
    }
    times = dict.fromkeys(ways, math.inf)
    for name, place in ways.items():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                times[name] = process.submit(_image_time, quantize, place).result()
                print(f"  {name}: {times[name]:.1f} s", flush=True)
            except Exception as error:
                print(f"  {name}: {type(error).__name__}: {str(error)[:80]}", flush=True)
    return times.pop("fxpasses") < min(times.values())


RUNS: dict[str, Callable[[], bool]] = {
    "decode-70b": decode_70b,
    "qlora-70b": qlora_70b,
    "gpt-oss-120b": gpt_oss_120b,
    "flux-gguf": functools.partial(flux, _in_gguf),
    "flux-fp8": functools.partial(flux, _in_fp8),
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "quantized", __doc__))
