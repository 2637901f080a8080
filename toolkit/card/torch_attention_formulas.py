"""Formulas for torch's attention kernels. Each takes its op's arguments by name."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .errors import UnsupportedError

aten = torch.ops.aten
# Every whole number up to this is a float32.
_SEEDS = 2**24


def _scores(query: Tensor, key: Tensor, attn_bias: Tensor | None, settings: dict[str, Any]) -> Tensor:
    scale = settings.get("scale")
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if settings.get("is_causal"):
        shift = scores.shape[-1] - scores.shape[-2] if settings.get("ends_at_the_last_key") else 0
        scores = scores.masked_fill(
            torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + shift), -torch.inf
        )
    return scores if attn_bias is None else scores + attn_bias


def _attend(scores: Tensor, value: Tensor, dropout_p: float, seed: int) -> Tensor:
    weights = aten._safe_softmax(scores, -1)
    if dropout_p:
        is_kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
        weights = weights * is_kept / (1 - dropout_p)
    return weights @ value.repeat_interleave(scores.shape[1] // value.shape[1], 1)


def _attention(
    row_multiple: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    scores, dropout_p = _scores(query, key, attn_bias, settings), settings.get("dropout_p", 0)
    logsumexp = torch.nn.functional.pad(scores.logsumexp(-1), (0, -query.shape[2] % row_multiple))
    seed = int(torch.randint(_SEEDS, ())) if dropout_p else 0
    if dropout_p:
        # Backward needs the same mask, and of what it is given, only this is on the device for every op.
        logsumexp[0, 0, 0] = seed
    return _attend(scores, value, dropout_p, seed), logsumexp


def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    logsumexp: Tensor,
    attn_bias: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    dropout_p = settings["dropout_p"]
    seed = int(logsumexp.flatten()[0]) if dropout_p else 0

    def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        return _attend(_scores(query, key, bias, settings), value, dropout_p, seed)

    inputs = [query, key, value] if attn_bias is None else [query, key, value, attn_bias]
    return _gradients(forward, inputs, settings.get("grad_out", settings.get("grad_out_")))


def _gradients(forward: Callable[..., Tensor], inputs: list[Tensor], gradient: Any) -> tuple[Tensor, ...]:
    # Not autograd's engine, which would wait on the card's streams.
    return torch.func.vjp(forward, *inputs)[1](gradient)


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, **settings: Any
) -> tuple[Tensor, Tensor]:
    """Attends for the kernels that take positions before heads, and may have sequences packed into one."""
    lacked = ("dropout_p", "seqlen_k", "seqused_k", "alibi_slopes", "block_table", "window_size")
    for name in lacked:
        if torch.is_tensor(given := settings.get(name)) or given:
            raise UnsupportedError(f"values for a direct call of an attention kernel with {name}")
    starts: list[Any] = [settings.get(f"cum_seq_{side}", settings.get(f"cu_seqlens_{side}")) for side in "qk"]
    if starts[0] is None or not starts[0].numel():
        return _masked_attention(query, key, value, bias, settings)
    rows, columns = ([slice(*pair) for pair in itertools.pairwise(each.tolist())] for each in starts)
    queries, keys, values = (each.reshape(1, -1, *each.shape[-2:]) for each in (query, key, value))
    parts = [
        _masked_attention(queries[:, row], keys[:, column], values[:, column], None, settings)
        for row, column in zip(rows, columns, strict=True)
    ]
    outputs, logsumexps = zip(*parts, strict=True)
    return torch.cat(outputs, 1).reshape(*query.shape[:-1], -1), torch.cat(logsumexps, -1)


def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, settings: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    scores = _scores(query, key, bias, {"scale": settings.get("scale")})
    rows, columns = scores.shape[-2:]
    # The diagonal ends at the bottom right, but for the efficient kernel's first kind of mask.
    shift = 0 if settings.get("custom_mask_type") == 1 else columns - rows
    distances = torch.arange(columns) - torch.arange(rows)[:, None] - shift
    left, right = (settings.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if settings.get("is_causal") or settings.get("custom_mask_type") else right
    for reach, offsets in ((left, -distances), (right, distances)):
        if reach is not None and reach >= 0:
            scores = scores.masked_fill(offsets > reach, -torch.inf)
    return _attend(scores, value, 0, 0).transpose(1, 2), scores.logsumexp(-1)


def _one_by_one_backward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, **settings: Any
) -> tuple[Tensor, ...]:
    inputs = [query, key, value] if bias is None else [query, key, value, bias]
    gradient = settings.get("grad_out", settings.get("grad_out_"))
    return _gradients(lambda *each: _one_by_one(*each, **settings)[0], inputs, gradient)


# As `torch.nn.attention.bias` relies on.
_FLASH: dict[str, Any] = {"ends_at_the_last_key": True}
FORMULAS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": functools.partial(_attention, 1, **_FLASH),
    "aten::_scaled_dot_product_cudnn_attention": functools.partial(_attention, 1),
    "aten::_scaled_dot_product_efficient_attention": functools.partial(_attention, 32),
    "aten::_scaled_dot_product_flash_attention_backward": functools.partial(_attention_backward, **_FLASH),
    "aten::_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "aten::_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "aten::_flash_attention_forward": _one_by_one,
    "aten::_efficient_attention_forward": _one_by_one,
    "aten::_flash_attention_backward": _one_by_one_backward,
    "aten::_efficient_attention_backward": _one_by_one_backward,
}
