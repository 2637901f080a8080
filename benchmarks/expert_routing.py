"""How much of what a real mixture of experts chooses crosses the link, with room for 14 of its 32 experts.

Run it as `fxpasses simulate -m benchmarks.expert_routing`. With `--layers 2` the model itself decodes, cut to
its first layers. Else the whole model's routing is replayed through the real cache, on small experts.
"""

import argparse
import inspect
import sys
import textwrap
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

import fxpasses
from fxpasses.testing import link_bytes

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS, CHOSEN, ROOM, TOKENS, TARGET = 32, 8, 14, 320, 0.3
# Python's own manual and source, which every machine has.
TEXTS = {
    "prose": " ".join(topics["objects"].split()),
    "code": inspect.getsource(textwrap.TextWrapper._wrap_chunks),
}


def routing_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The chosen experts, by layer and token."""
    chosen: list[torch.Tensor] = []
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [
        each.register_forward_pre_hook(lambda _, args: chosen.append(args[1].clone())) for each in modules
    ]
    model(ids, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen)


def share_sent(model: nn.Module, step: Callable[[int], object], tokens: int) -> float:
    """Offloads the model, and counts from its first token, when the cache is empty."""
    sizes = [(weight.nbytes, weight.dim() == 3) for weight in model.parameters()]
    experts = sum(nbytes for nbytes, is_a_stack in sizes if is_a_stack)
    fxpasses.offload(model, sum(nbytes for nbytes, _ in sizes) - experts + experts * ROOM // EXPERTS)
    before = link_bytes()[0]
    for token in range(tokens):
        step(token)
    return (link_bytes()[0] - before) / (tokens * experts * CHOSEN // EXPERTS)


def replayed(routing: torch.Tensor) -> float:
    stacks = nn.ParameterList(torch.zeros(EXPERTS, 64, 64) for _ in routing).requires_grad_(False)
    chosen = routing.cuda()

    def step(token: int) -> object:
        return [stack[ids[token]] for stack, ids in zip(stacks, chosen, strict=True)]

    return share_sent(stacks, step, routing.shape[1])


def decoded(model: Any, ids: torch.Tensor) -> float:
    import transformers

    ids, past = ids.cuda(), transformers.DynamicCache(config=model.config)

    def step(token: int) -> object:
        return model.model(ids[:, token, None], past_key_values=past).last_hidden_state.cpu()

    return share_sent(fxpasses.restore(model), step, ids.shape[1])


@torch.no_grad()
def main() -> int:
    import transformers

    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_routing", description=__doc__)
    parser.add_argument("--layers", type=int)
    layers = parser.parse_args().layers
    options = {"num_hidden_layers": layers} if layers else {"dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **options)
    tokenizer, shares = transformers.AutoTokenizer.from_pretrained(NAME), []
    for kind, text in TEXTS.items():
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
        shares.append(decoded(model, ids) if layers else replayed(routing_of(model, ids)))
        print(f"{kind}: {shares[-1]:.1%} of the chosen experts' bytes cross the link", flush=True)
    return int(max(shares) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
