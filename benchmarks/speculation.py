"""`speculate`: the time of a round on real shapes, and the acceptance on a real pretrained model.

The timing card has no values, so the two are apart:

    fxpasses simulate --time --card rtx4090 -m benchmarks.speculation 32b 32b-compressed 7b
    fxpasses simulate -m benchmarks.speculation acceptance 0.4 prose code sampling
    fxpasses simulate -m benchmarks.speculation missing-bits
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers

import fxpasses
from fxpasses.runtime import low_bit
from fxpasses.runtime.planning.drafts import Acceptance, Shape
from fxpasses.speculation import generating

from . import shapes
from .large_models import offloaded
from .timing import GPU, run_named, token_time

SUBSPECS_TREE, SUBSPECS_TOKENS = Shape(6, 48), 29
# As `Acceptance` counts them. It is the mean of what `acceptance 0.25 prose code` finds, in 4 bits.
OUR_MISSES = 0.87
BYTES_TARGET, TOKENS = 1 / 6, 48
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {
    "prose": ("Explain why the sky is blue.", {}),
    "code": ("Write a Python function that sorts a list by insertion.", {}),
    "sampling": ("Tell a short story about a lighthouse.", {"do_sample": True, "temperature": 0.6}),
}


def _qwen_2_7b() -> Any:
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064, "num_hidden_layers": 28}
    return shapes.language_model(
        transformers.Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **sizes), "cpu"
    )


def _round_time(model: Any, shape: Shape) -> float:
    times, run = [], generating._Speculation._round

    def timed(*arguments: Any) -> bool:
        start = time.perf_counter()
        run(*arguments), torch.cuda.synchronize(), times.append(time.perf_counter() - start)
        return len(times) == 4

    with (
        mock.patch.object(generating, "shape_for", lambda *_: shape),
        mock.patch.object(generating._Speculation, "_round", timed),
    ):
        model.generate(
            torch.full((1, 128), 7, device=GPU), max_new_tokens=512, custom_generate=fxpasses.speculate
        )
    return statistics.median(times[1:])


def speed(make: Callable[[], Any], gigabytes: float | None, target: float, **options: Any) -> bool:
    """A round is simulated, and the tokens that it gives are modelled."""
    torch.cuda.set_per_process_memory_fraction(
        gigabytes * 2**30 / torch.cuda.mem_get_info()[1] if gigabytes else 1.0
    )
    model = offloaded(make(), None, **options)
    plain, seconds = token_time(model, tokens=2), _round_time(model, SUBSPECS_TREE)
    ours = Acceptance(OUR_MISSES, 1).tokens_from(SUBSPECS_TREE)
    print(f"  plain {1 / plain:.2f} tokens a second. A round takes {seconds:.2f} s: ", end="")
    print(
        f"{SUBSPECS_TOKENS / seconds:.1f} at SubSpec's 29 tokens, and {ours / seconds:.1f} at our {ours:.1f}",
        flush=True,
    )
    return SUBSPECS_TOKENS / seconds >= target


def acceptance(share: float, kinds: list[str]) -> bool:
    """SmolLM2-135M-Instruct in float32, with this share of its bytes. The prompt's pass counts too."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    assistant = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16).to(GPU)
    fxpasses.offload(model, int(shapes.weight_bytes(model) * share))
    rounds, note, shares = [], Acceptance.note, []

    def sent(inputs: Any, **options: Any) -> tuple[list[int], int]:
        torch.manual_seed(0)
        before = fxpasses.testing.link_bytes()[0]
        ids = model.generate(**inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS, **options)
        return ids.tolist(), fxpasses.testing.link_bytes()[0] - before

    def noting(own: Acceptance, shape: Shape, accepted: int, *, has_missed: bool) -> None:
        rounds.append((shape, accepted, has_missed)), note(own, shape, accepted, has_missed=has_missed)

    for kind in kinds:
        text, options = PROMPTS[kind]
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(GPU)
        (wanted, plain), rounds[:] = sent(inputs, **options), []
        with mock.patch.object(Acceptance, "note", noting):
            ids, ours = sent(inputs, custom_generate=fxpasses.speculate, **options)
        shares.append(ours / plain if ids == wanted else 1)
        misses = sum(each[2] for each in rounds) / sum(
            (count + missed) / shape.width for shape, count, missed in rounds
        )
        print(
            f"  {kind}: {TOKENS / len(rounds):.1f} tokens a round, {misses:.2f} misses, "
            f"{ours / plain:.0%} of the bytes, same tokens: {ids == wanted}",
            flush=True,
        )
        peers = {
            "prompt lookup": {"prompt_lookup_num_tokens": 10},
            "itself in bfloat16 as the assistant": {"assistant_model": assistant},
        }
        for peer, way in peers.items() if (kind, share) == ("prose", 0.4) else ():
            print(f"    {peer}: {sent(inputs, **way)[1] / plain:.0%}", flush=True)
    return max(shares) <= BYTES_TARGET


def _rank(values: torch.Tensor) -> torch.Tensor:
    """Numbers the bfloat16 values in their order."""
    bits = values.bfloat16().view(torch.int16).int()
    return torch.where(bits < 0, -(bits & 0x7FFF) - 1, bits)


@torch.no_grad()
def missing_bits() -> None:
    """Measures a lossless code that sends each weight's place among the values that its 4-bit copy allows."""
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
    count, fixed, ideal = 0, 0.0, 0.0
    for weight in (each.to(GPU) for each in model.model.layers.parameters() if each.dim() == 2):
        scales = low_bit._rounded(lost := weight.float())[1]
        step = scales[..., 0].T.float().repeat_interleave(low_bit._GROUP, 1)
        copy = weight - lost
        choices = _rank(copy + step / 2) - _rank(copy - step / 2) + 1
        spacing = torch.ldexp(torch.ones_like(step), weight.float().frexp().exponent - 8)
        count += weight.numel()
        fixed += float(choices.log2().ceil().sum())
        ideal += float((step / spacing).log2().clamp(min=0).sum())
    print(f"{fixed / count:.1f} bits a weight in whole bits, and {ideal / count:.1f} by an entropy coder")


RUNS: dict[str, Callable[[], bool]] = {
    "32b": functools.partial(speed, shapes.qwen_2_32b, None, 13),
    "32b-compressed": functools.partial(speed, shapes.qwen_2_32b, None, 13, compress=True),
    "7b": functools.partial(speed, _qwen_2_7b, 8, 50),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["acceptance"]:
        sys.exit(not acceptance(float(sys.argv[2]), sys.argv[3:]))
    if sys.argv[1:] == ["missing-bits"]:
        sys.exit(missing_bits())
    sys.exit(run_named(RUNS, "speculation", __doc__))
