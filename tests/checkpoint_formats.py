"""Writes a small checkpoint in each quantized format, with the format's own library.

Each function takes a folder, and returns the other arguments with which `from_pretrained` loads it.
"""

import importlib
import json
import re
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from against_stock import llama

# Or it compiles its kernels in plain torch for each shape.
with mock.patch("torch.compile", lambda function, **_: function):
    pytest.importorskip("bitsandbytes")

FORMATS = {}


def listed(function):
    FORMATS[function.__name__] = function
    return function


def dense(**options):
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=6, initializer_range=0.05)
    return llama(**sizes | options)


def mixture(kind, **options):
    sizes = dict(vocab_size=128, hidden_size=128, intermediate_size=128, num_hidden_layers=3, head_dim=32)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, num_experts_per_tok=2, initializer_range=0.1)
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, model, state, quantization):
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    state = {name: each.contiguous() for name, each in state.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})


def quantized_as_it_loads(folder, config, dtype=torch.float32):
    dense().to(dtype).save_pretrained(folder)
    return {"quantization_config": config}


def quantized_before(folder, config):
    options = quantized_as_it_loads(folder / "dense", config)
    kind = transformers.AutoModelForCausalLM
    kind.from_pretrained(folder / "dense", device_map="cuda", **options).save_pretrained(folder)
    return {}


@listed
def nf4_as_it_loads(folder):
    return quantized_as_it_loads(
        folder, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    )


@listed
def fp4_with_nested_scales(folder):
    return quantized_before(
        folder, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    )


@listed
def int8_as_it_loads(folder):
    return quantized_as_it_loads(folder, transformers.BitsAndBytesConfig(load_in_8bit=True))


@listed
def int8(folder):
    return quantized_before(folder, transformers.BitsAndBytesConfig(load_in_8bit=True))


@listed
def torchao_as_it_loads(folder):
    config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
    return quantized_as_it_loads(folder, transformers.TorchAoConfig(config), torch.bfloat16)


def compressed(model, scheme):
    from compressed_tensors import ModelCompressor, quantization

    groups = {"all": quantization.preset_name_to_scheme(scheme, ["Linear"])}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, weight in model.named_parameters():
        if name.endswith(("_scale", "zero_point")):
            weight.data.copy_(torch.rand(weight.shape) / 100 + 0.01 if name.endswith("_scale") else 0)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    return compressor


def with_compressed_tensors(folder, scheme):
    compressor = compressed(model := dense().bfloat16(), scheme)
    model.save_pretrained(folder), compressor.update_config(folder)
    return {}


@listed
def compressed_tensors_w4a16(folder):
    return with_compressed_tensors(folder, "W4A16")


@listed
def compressed_tensors_fp8(folder):
    return with_compressed_tensors(folder, "FP8_DYNAMIC")


@listed
def compressed_tensors_experts(folder):
    """The library compresses a linear layer for each matrix of each expert, as such checkpoints have."""
    model = mixture("qwen3_moe", num_experts=16, moe_intermediate_size=128, head_dim=64).bfloat16()
    model.save_pretrained(folder)
    state, layers = safetensors.torch.load_file(folder / "model.safetensors"), torch.nn.ModuleList()
    names = [name.removesuffix(".weight") for name in state if name.endswith("_proj.weight")]
    for name in names:
        layers.append(torch.nn.Linear(128, len(weight := state.pop(f"{name}.weight")), bias=False))
        layers[-1].weight.data = weight.clone()
    compressor = compressed(layers, "W4A16")
    for name, layer in zip(names, layers, strict=True):
        state |= {f"{name}.{key}": each for key, each in layer.state_dict().items()}
    compressor.quantization_config.ignore = ["lm_head"]
    save(folder, model, state, {}), compressor.update_config(folder)
    return {}


@listed
def fp8_in_blocks(folder):
    """As on a GPU with no FP8, since the card lacks the hub's kernel."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(128, 128))
    quantize, state = Fp8Quantize(mock.Mock(quantization_config=config)), {}
    for name, weight in (model := dense().bfloat16()).state_dict().items():
        state |= quantize.convert({name: [weight]}) if name.endswith("_proj.weight") else {name: weight}
    save(folder, model, state, config.to_dict())
    return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}


@listed
def mxfp4_experts(folder):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    model, state = mixture("gpt_oss", num_local_experts=32).bfloat16(), {}
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            scales, blocks = to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
            state[f"{name}_scales"] = scales.view(torch.uint8)
            state[f"{name}_blocks"] = blocks.view(torch.uint8).view(*scales.shape, 16)
        else:
            state[name] = weight
    save(folder, model, state, {"quant_method": "mxfp4"})
    # As with no `kernels` package. The card could not run the hub's.
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}


def write_gguf(folder, model, architecture, state):
    gguf, config = pytest.importorskip("gguf"), model.config
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    names = gguf.get_tensor_name_map(
        next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 99
    )
    writer.add_name("test"), writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size), writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads), writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_vocab_size(config.vocab_size), writer.add_key_length(config.head_dim)
    if experts := getattr(config, "num_experts", 0):
        writer.add_expert_count(experts), writer.add_expert_used_count(config.num_experts_per_tok)
    for name, weight in state.items():
        is_quantized = weight.dim() > 1 and not name.endswith("mlp.gate.weight")
        kind = gguf.GGMLQuantizationType[("Q8_0" if "attn" in name else "Q4_0") if is_quantized else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return {"gguf_file": "model.gguf"}


@listed
def gguf(folder):
    return write_gguf(folder, model := dense(), "llama", model.state_dict())


@listed
def gguf_experts(folder):
    # transformers does not read an expert's size from the file.
    model, state = mixture("qwen3_moe", num_experts=16, hidden_size=64), {}
    for name, weight in model.state_dict().items():
        if name.endswith("gate_up_proj"):
            halves = zip(("gate_proj.weight", "up_proj.weight"), weight.chunk(2, 1), strict=True)
            state |= {name.replace("gate_up_proj", half): each.contiguous() for half, each in halves}
        else:
            state[re.sub("down_proj$", "down_proj.weight", name)] = weight
    return write_gguf(folder, model, "qwen3moe", state)


def packed_by_gptqmodel(folder, module, kind, quantization):
    pytest.importorskip("gptqmodel")
    kind = getattr(importlib.import_module(f"gptqmodel.nn_modules.qlinear.{module}"), kind)
    state = (model := dense().half()).state_dict()
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            sizes = dict(in_features=layer.in_features, out_features=layer.out_features)
            new = kind(
                bits=4, group_size=128, sym=True, desc_act=False, bias=False, register_buffers=True, **sizes
            )
            scales = layer.weight.detach().view(layer.out_features, -1, 128).abs().amax(2) / 7
            new.pack(layer, scales, torch.full_like(scales, 8), torch.arange(layer.in_features).int() // 128)
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": each for key, each in new.state_dict().items()}
    save(folder, model, state, {"bits": 4, "group_size": 128} | quantization)
    return {}


@listed
def gptq(folder):
    options = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "backend": "torch"}
    return packed_by_gptqmodel(folder, "torch", "TorchLinear", options)


@listed
def awq(folder):
    options = {"quant_method": "awq", "version": "gemm", "backend": "torch_awq"}
    return packed_by_gptqmodel(folder, "torch_awq", "AwqTorchLinear", options)


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("model.*"))
