"""Formulas for the ops that torch has only for CUDA, or whose CPU kernels keep other things for backward.

Each takes its op's arguments by name, and returns as many of its results as have a meaning.
"""

import functools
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
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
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
    seed = int(torch.randint(_SEEDS, ()))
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


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, ...]:
    i, f, g, o = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    cell = _biased(grad_hy * o * (1 - cy.tanh() ** 2), grad_cy)
    parts = [cell * g * i * (1 - i), cell * cx * f * (1 - f), cell * i * (1 - g * g)]
    gates = torch.cat([*parts, grad_hy * cy.tanh() * o * (1 - o)], 1)
    return gates, cell * f, gates.sum(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor, ...]:
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    grad_n, grad_z = grad_hy * (1 - z) * (1 - n * n), grad_hy * (hx - n) * z * (1 - z)
    grad_r = grad_n * hidden_n * r * (1 - r)
    inputs, hidden = torch.cat([grad_r, grad_z, grad_n], 1), torch.cat([grad_r, grad_z, grad_n * r], 1)
    return inputs, hidden, grad_hy * z, inputs.sum(0), hidden.sum(0)


def _embedding_bag(**arguments: Any) -> tuple[Tensor, ...]:
    """The CPU's fast path leaves out each index's bag and each bag's size, which CUDA's backward reads."""
    output, _, _, max_indices = aten._embedding_bag(**arguments)
    indices, offsets = arguments["indices"], arguments["offsets"]
    bags = torch.bucketize(torch.arange(len(indices)), offsets, right=True) - 1
    sizes = torch.bincount(bags[indices != arguments.get("padding_idx", -1)], minlength=len(offsets))
    return output, bags, sizes, max_indices


def _rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    **rest: Any,
) -> tuple[Tensor, ...]:
    dims, normalized = tuple(range(-len(normalized_shape), 0)), input * rstd
    scaled = grad_out if weight is None else grad_out * weight
    grad_input = rstd * (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True))
    return grad_input, (grad_out * normalized).sum_to_size(*normalized_shape)


def _histogram(self: Tensor, **bins_and_range: Any) -> Tensor:
    """The CPU's kernel takes no integers."""
    return aten.histc.default(self if self.is_floating_point() else self.double(), **bins_and_range)


def _scaled_grouped_mm(
    self: Tensor, mat2: Tensor, scale_a: Any, scale_b: Any, offs: Tensor | None = None, **settings: Any
) -> Tensor:
    """With a scale for each row, and for each column of each group. The second version takes lists."""
    row_scales, column_scales = (each[0] if isinstance(each, list) else each for each in (scale_a, scale_b))
    if (self.dim(), mat2.dim(), row_scales.dim(), column_scales.dim()) != (2, 3, 1, 2) or offs is None:
        raise UnsupportedError("values for this form of a scaled grouped matmul")
    result, ends = torch.zeros(len(self), mat2.shape[2]), offs.tolist()
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        result[rows] = (
            self[rows].float() @ mat2[group].float() * row_scales[rows, None] * column_scales[group]
        )
    return result


def _with_out_dtype(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda out_dtype, **arguments: op(**arguments)


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": functools.partial(_attention, 1),
    "aten::_scaled_dot_product_cudnn_attention": functools.partial(_attention, 1),
    "aten::_scaled_dot_product_efficient_attention": functools.partial(_attention, 32),
    "aten::_scaled_dot_product_flash_attention_backward": _attention_backward,
    "aten::_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "aten::_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::_embedding_bag": _embedding_bag,
    "aten::histc": _histogram,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::log_sigmoid_backward": lambda grad_output, self, buffer: grad_output * (-self).sigmoid(),
    "aten::_scaled_grouped_mm": _scaled_grouped_mm,
    "aten::_scaled_grouped_mm_v2": _scaled_grouped_mm,
    "aten::mm.dtype": _with_out_dtype(aten.mm.default),
    "aten::bmm.dtype": _with_out_dtype(aten.bmm.default),
    "aten::addmm.dtype": _with_out_dtype(aten.addmm.default),
    "aten::baddbmm.dtype": _with_out_dtype(aten.baddbmm.default),
}
