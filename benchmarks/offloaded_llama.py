"""transformers' Llama with its weights on the host, beside the libraries that offload it."""

import copy
from typing import Any

import torch

from .harness import Example, Workload
from .host_weights import FromTheHost


def _hidden_states(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, use_cache=False).last_hidden_state


def _model_and_ids(shrink: int) -> tuple[Any, torch.Tensor]:
    import transformers

    # TinyLlama's layers.
    layers, width = 8 if shrink == 1 else 1, 2048 // shrink
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=5632 // shrink,
        num_attention_heads=max(width // 64, 1),
        num_key_value_heads=max(width // 512, 1),
        vocab_size=32000 // shrink,
    )
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    return model, torch.randint(config.vocab_size, (8, 1024 // shrink)).pin_memory()


def example(shrink: int = 1) -> Example:
    model, ids = _model_and_ids(shrink)
    return Example(FromTheHost(model, _hidden_states, host_weights=True), (ids,))


def workload(shrink: int = 1) -> Workload:
    import accelerate
    from diffusers.hooks import apply_group_offloading

    (model, ids), gpu = _model_and_ids(shrink), torch.device("cuda", 0)
    hooked, grouped, resident = (copy.deepcopy(model) for _ in range(3))
    accelerate.cpu_offload(hooked, gpu)
    apply_group_offloading(grouped, gpu, offload_type="leaf_level", use_stream=True, record_stream=True)
    compute_only = torch.compile(FromTheHost(resident, _hidden_states, host_weights=False), dynamic=False)
    offloaded = FromTheHost(model, _hidden_states, host_weights=True)
    peers = {
        "accelerate": lambda: _hidden_states(hooked, ids.to(gpu, non_blocking=True)),
        "diffusers": lambda: _hidden_states(grouped, ids.to(gpu, non_blocking=True)),
    }
    return Workload(
        f"{len(model.layers)} bf16 layers of width {model.config.hidden_size}, {ids.numel()} tokens",
        Example(offloaded, (ids,)).variants() | peers,
        [ids],
        {
            "copy": lambda: [weight.to(gpu, non_blocking=True).shape for weight in model.parameters()],
            "compute": lambda: compute_only(ids),
        },
        tolerance=5e-2,
    )
