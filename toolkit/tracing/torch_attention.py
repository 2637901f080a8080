"""Traces attention as the fused call that torch would choose on a card, with no driver to ask."""

import atexit
import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from fxpasses.analysis.cost.cards import load_card
from fxpasses.analysis.torch_internals import size_hint
from fxpasses.card.environment import environment_for
from fxpasses.card.errors import CardError
from fxpasses.card.patching import patched
from fxpasses.emulator.cards import Card

aten = torch.ops.aten
_ATTENTION, _COMPOSITE = aten.scaled_dot_product_attention.default, DispatchKey.CompositeImplicitAutograd
_SWITCHES = ("flash", "mem_efficient", "math", "cudnn")
_ALIGNMENT = 8


@contextmanager
def attention_as_on(card: Card) -> Iterator[None]:
    def attend(*args: Any, **kwargs: Any) -> Tensor:
        return _attend(card, *args, **kwargs)

    kernels = {"py_kernels": _ATTENTION.py_kernels | {_COMPOSITE: attend}, "_dispatch_cache": {}}
    with patched({_ATTENTION: kernels}):
        yield


def _attend(
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Follows `scaled_dot_product_attention`, in torch's native/transformers/attention.cpp."""
    tensors = [query, key, value, attn_mask]
    settings: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if not query.is_cuda:
        return _ATTENTION._op_dk(_COMPOSITE, *tensors, **settings, enable_gqa=enable_gqa)
    backend = _choice(card, tensors, settings | {"scale": None, "enable_gqa": enable_gqa})
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    if backend == SDPBackend.MATH:
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, **settings, enable_gqa=enable_gqa)[0]
    if query.dim() == 3:
        return _FUSED[backend](query[None], key[None], value[None], attn_mask, **settings)[0]
    return _FUSED[backend](query, key, value, attn_mask, **settings)


def _will_need_backward(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any) -> Tensor:
    keeps_sums = _will_need_backward(query, key, value)
    return aten._scaled_dot_product_cudnn_attention(query, key, value, mask, keeps_sums, **settings)[0]


def _flash(query: Tensor, key: Tensor, value: Tensor, mask: None, **settings: Any) -> Tensor:
    width = query.shape[-1]
    if missing := -width % _ALIGNMENT:
        query, key, value = (pad(tensor, (0, missing)) for tensor in (query, key, value))
    if settings["scale"] is None:
        settings["scale"] = int(width) ** -0.5
    return aten._scaled_dot_product_flash_attention(query, key, value, **settings)[0][..., :width]


def _efficient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any) -> Tensor:
    if query.shape[1] != key.shape[1]:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if mask is not None:
        if mask.stride(-1) != 1 or any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
            mask = pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    keeps_sums = _will_need_backward(query, key, value, mask)
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, keeps_sums, **settings)[0]


_FUSED: dict[SDPBackend, Callable[..., Tensor]] = {
    SDPBackend.CUDNN_ATTENTION: _cudnn,
    SDPBackend.FLASH_ATTENTION: _flash,
    SDPBackend.EFFICIENT_ATTENTION: _efficient,
}


def _choice(card: Card, tensors: list[Tensor | None], settings: dict[str, Any]) -> SDPBackend:
    def described(tensor: Tensor) -> list[Any]:
        sizes = [[*map(size_hint, numbers)] for numbers in (tensor.shape, tensor.stride())]
        return [*sizes, str(tensor.dtype).removeprefix("torch."), _will_need_backward(tensor)]

    question = {
        "tensors": [None if tensor is None else described(tensor) for tensor in tensors],
        "settings": settings,
        "switches": {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _SWITCHES},
        "order": torch._C._get_sdp_priority_order(),
        "is_deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    return _ask(card.capability, json.dumps(question))


@functools.cache
def _ask(capability: int, question: str) -> SDPBackend:
    try:
        process = _process_on_the_card(capability)
    except CardError as error:
        warnings.warn(f"attention is traced as matmuls, since {error}", stacklevel=2)
        return SDPBackend.MATH
    assert process.stdin and process.stdout
    print(question, file=process.stdin, flush=True)
    choice, error_text = json.loads(process.stdout.readline())
    if error_text:
        raise RuntimeError(error_text)
    return SDPBackend(choice)


@functools.cache
def _process_on_the_card(capability: int) -> subprocess.Popen[str]:
    """The rules differ with each card, torch and cuDNN, so torch itself is asked. It ends with its input."""
    figures = dataclasses.asdict(load_card()) | {"capability": capability, "total_memory": 2**50}
    folder = tempfile.TemporaryDirectory(prefix="fxpasses-")
    atexit.register(folder.cleanup)
    environment = environment_for(figures, 1, False, Path(folder.name), None)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-m", "fxpasses_card.torch_attention_choice"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    )
