"""distilgpt2 with its weights on the host."""

import sys
from typing import Any

import torch

from .harness import Example, Workload
from .host_weights import FromTheHost

NAME = "distilbert/distilgpt2"
SEQUENCES, LENGTH = 8, 128


def load() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained(NAME)
    except OSError:
        print(f"{NAME} cannot be downloaded, so these are random weights of its shape", file=sys.stderr)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model.eval().requires_grad_(False)


def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, use_cache=False).logits


def made_of(model: Any, shrink: int = 1) -> Example:
    ids = torch.randint(model.config.vocab_size, (SEQUENCES, max(LENGTH // shrink, 2))).pin_memory()
    return Example(FromTheHost(model, _logits, host_weights=True), (ids,))


def workload(shrink: int = 1) -> Workload:
    example = made_of(load(), shrink)
    description = f"float32, weights on the host, {example.args[0].numel()} tokens"
    return Workload(description, example.variants(), example.args, tolerance=1e-4)
