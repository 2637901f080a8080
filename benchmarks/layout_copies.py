"""Programs with a `contiguous()` in front of a library call, on the CPU."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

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
def measure(seconds_each: float = 8) -> dict[str, Any]:
    figures = {}
    for name, function, args in _cases():
        torch.compiler.reset()
        variants = [torch.compile(function, backend=b, dynamic=False) for b in ("inductor", "fxpasses")]
        torch.testing.assert_close(*(variant(*args)[0] for variant in variants), atol=1e-3, rtol=1e-3)
        rounds, end = list[tuple[float, float]](), time.perf_counter() + seconds_each
        while time.perf_counter() < end:
            # Each goes first once, and a ratio is taken within its round, so that drift cancels.
            first, second, third, fourth = (_seconds(variants[index], args) for index in (0, 1, 1, 0))
            rounds.append((first + fourth, second + third))
        figures[name] = {
            "stock_ms": statistics.median(stock for stock, _ in rounds) * 500,
            "times_stock": statistics.median(stock / ours for stock, ours in rounds),
        }
    return {
        "kind": "measured",
        "description": "float32 inference; each model has 2 layers",
        "figures": figures,
    }


def _seconds(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start
