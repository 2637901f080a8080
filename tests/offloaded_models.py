"""Tiny models from transformers and diffusers, each with a way to run it."""

import copy

import pytest
import torch

import fxpasses
from fxpasses.runtime.weights import weight_of

WIDTH, WORDS = 32, 64
DECODER = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True, "head_dim": 16}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4, "num_hidden_layers": 2}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": 3, "n_head": 2, "n_positions": 16},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": WORDS,
            "d_model": WIDTH,
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "vocab_size": WORDS,
            "d_model": WIDTH,
            "num_mel_bins": 8,
            "max_source_positions": 8,
            "max_target_positions": 16,
        }
        | {
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
        }
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        | {"suppress_tokens": None, "begin_suppress_tokens": None},
    ),
}


def transformer(name, **changes):
    kind = getattr(pytest.importorskip("transformers"), CONFIGS[name][0])
    return kind(kind.config_class(**CONFIGS[name][1] | changes)).eval()


def inputs_for(name):
    ids = torch.randint(3, WORDS, (2, 5), device="cuda")
    return (
        {"input_features": torch.randn(2, 8, 16, device="cuda")} if name == "whisper" else {"input_ids": ids}
    )


def weight_bytes(model):
    return sum(tensor.numel() * tensor.itemsize for tensor in model.parameters())


def resident_and_offloaded(model, share=0.5, **options):
    resident = copy.deepcopy(model).cuda()
    return resident, fxpasses.offload(model, int(weight_bytes(model) * share), **options)


def bytes_at(model, place):
    return sum(weight.nbytes for weight in fxpasses.placement(model).weights if weight.place == place)


def is_in_host_memory(tensor):
    weight = weight_of(tensor)
    return weight is not None and weight.host is not None


def layers(count=6, width=64):
    blocks = (torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(count))
    return torch.nn.Sequential(*blocks).requires_grad_(False)
