"""Tells which weights of a model may be compressed, and compresses them wherever they are."""

from typing import Any

import torch
from torch import nn

from fxpasses.runtime import weight_access
from fxpasses.runtime.compression import converting
from fxpasses.runtime.compression.codec import BLOCK_BYTES
from fxpasses.runtime.placement import Kind
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.torch_storages import bytes_of, is_dense
from fxpasses.runtime.weights import Budget, Weight

from . import moving
from .inventory import Entry
from .operands import values_in

WOULD_NOT_SHRINK = "it would not shrink"
# The names under which libraries pass a model its main input.
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "hidden_states", "sample", "pixel_values")


def why_not(entry: Entry, budget: Budget) -> str:
    """The reason for which the weight cannot be compressed. Empty if it can."""
    weight, dtypes = entry.weight, {tensor.dtype for tensor in entry.tensors}
    if dtypes != {torch.bfloat16}:
        return f"{entry.tensors[0].dtype} does not pay"
    if entry.kind is Kind.SMALL:
        return "it is small"
    if entry.kind is Kind.FIXED or (weight and weight.is_captured and not weight.payload):
        return "it cannot move"
    if weight and (weight.why_plain or not weight.is_trusted):
        return weight.why_plain or converting.USED_OTHERWISE
    if budget.is_training and entry.is_trained:
        return "it is trained"
    if not all(isinstance(tensor, nn.Parameter) for tensor in entry.tensors):
        return "it is no parameter"
    if any(isinstance(slot.module, nn.EmbeddingBag) for slot in entry.slots):
        return "its reader takes rows in place"
    if entry.expert_count and entry.nbytes % (entry.expert_count * BLOCK_BYTES):
        return f"an expert is no multiple of {BLOCK_BYTES:,} bytes"
    return "" if converting.can_compress_on(budget.keepers[0].device) else "Triton cannot run here"


def compressed_from_the_cpu(
    tensor: torch.Tensor, device: torch.device, budget: Budget, place: str
) -> torch.Tensor | None:
    """What `tensor.to(device)` gives, but compressed. None if it would not shrink."""
    dense = tensor if is_dense(tensor) else tensor.clone()
    source, pool = dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8), pool_of(device)
    memory = converting.compressed(
        lambda start, stop: source[start:stop].to(device), len(source), pool, budget, place
    )
    if memory is None:
        return None
    storage, _ = pool.storage_over(memory, budget)
    return torch.empty(0, dtype=dense.dtype, device=device).set_(storage, 0, dense.shape, dense.stride())


def compress(weight: Weight, holders: list[torch.Tensor], kind: type, place: str) -> Weight | None:
    """As `moving.move`, to a compressed weight whose payload is in that place."""
    pool = pool_of(device := holders[0].device)
    weight_access.use(weight, device, only_reads=True)
    torch.accelerator.synchronize(device.index)

    def read(start: int, stop: int) -> torch.Tensor:
        if weight.host:
            return weight.host.uploaded(device, start, stop)
        return bytes_of(moving.storage_of(holders[0]), device)[start:stop]

    memory = converting.compressed(read, weight.nbytes, pool, weight.budget, place)
    if memory is None:
        return None
    return moving.rebind(weight, holders, kind, pool.storage_over(memory, weight.budget)[0])


def tokens_in(args: Any, kwargs: dict[str, Any]) -> int:
    """A guess at the rows of a call's matmuls: the ids, or the vectors, in its main input."""
    named = [kwargs.get(name) for name in _MAIN_INPUTS]
    main = next(iter(values_in(torch.Tensor, (args, named, kwargs))), None)
    if main is None or main.is_nested or not main.numel():
        return 1
    return main.numel() // (main.shape[-1] if main.is_floating_point() and main.dim() else 1)
