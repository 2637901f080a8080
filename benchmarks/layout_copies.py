"""Programs with a `contiguous()` in front of a library call, on the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from .on_the_host import paired_times

Case = tuple[str, Callable[..., Any], tuple[Any, ...]]


def transposed_weight(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.t().contiguous()


def attention(projected: torch.Tensor) -> torch.Tensor:
    heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous() for part in projected.chunk(3, -1))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _cases() -> Iterator[Case]:
    import transformers as hub

    for rows in (16, 1024):
        yield f"matmul, {rows} rows", transposed_weight, (torch.randn(rows, 2048), torch.randn(2048, 2048))
    for batch, positions in ((16, 64), (1, 1024)):
        yield f"attention, {positions}", attention, (torch.randn(batch, positions, 3 * 768),)
    ids = torch.randint(1000, (4, 64))
    yield "GPT-2", hub.GPT2Model(hub.GPT2Config(n_layer=2, use_cache=False)).eval(), (ids,)
    yield "BERT", hub.BertModel(hub.BertConfig(num_hidden_layers=2)).eval(), (ids,)
    yield "T5 encoder", hub.T5EncoderModel(hub.T5Config(num_layers=2)).eval(), (ids,)
    whisper = hub.WhisperModel(hub.WhisperConfig(encoder_layers=2, decoder_layers=1))
    yield "Whisper encoder", whisper.encoder.eval(), (torch.randn(1, 80, 3000),)


@torch.no_grad()
def measure() -> dict[str, Any]:
    figures = {}
    for name, function, args in _cases():
        torch.compiler.reset()
        variants = [torch.compile(function, backend=b, dynamic=False) for b in ("inductor", "fxpasses")]
        torch.testing.assert_close(*(variant(*args)[0] for variant in variants), atol=1e-3, rtol=1e-3)
        milliseconds, ratio = paired_times(*(functools.partial(variant, *args) for variant in variants))
        figures[name] = {"stock_ms": milliseconds, "times_stock": ratio}
    return {
        "kind": "measured",
        "description": "float32 inference; each model has 2 layers",
        "figures": figures,
    }
