"""Runs a model as its own draft, with low-bit copies in place of the matrices that travel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxpasses.offloading.low_bit_copies import LowBitCopies, Matrix
from fxpasses.offloading.tensor.torch_tensor import OffloadedTensor
from fxpasses.runtime.block import block_of
from fxpasses.runtime.torch_storages import storage_of

SLICES = 16


def matrices_of(model: nn.Module) -> list[Matrix]:
    """Returns the weights of its linear layers that may travel, each once."""
    found = {}
    for module in model.modules():
        is_transposed, weight = type(module).__name__ == "Conv1D", getattr(module, "weight", None)
        if (is_transposed or isinstance(module, nn.Linear)) and type(weight) is OffloadedTensor:
            is_whole = weight.dim() == 2 and storage_of(weight).nbytes() == weight.nbytes and block_of(weight)
            if is_whole and weight.is_floating_point() and weight.itemsize > 1:
                found[id(weight)] = Matrix(weight, is_transposed)
    return list(found.values())


@contextmanager
def head_in_slices(model: Any) -> Iterator[None]:
    """Sends the largest matrix a slice at a time, so that the copies can have most of its window."""
    head = model.get_output_embeddings()
    if not is_sliced(model, getattr(head, "weight", None)):
        yield
        return

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        logits = torch.cat([nn.functional.linear(inputs, each) for each in head.weight.chunk(SLICES)], -1)
        return logits if head.bias is None else logits + head.bias

    head.forward = forward
    try:
        yield
    finally:
        del head.forward


def is_sliced(model: Any, weight: Any) -> bool:
    head = model.get_output_embeddings()
    return type(head) is nn.Linear and "forward" not in vars(head) and head.weight is weight


class _LowBit(TorchFunctionMode):
    def __init__(self, copies: LowBitCopies) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: Any = None
        if function is nn.functional.linear and len(args) > 1 and not kwargs:
            operands = (*args, None)[:3]
        elif function is torch.addmm and len(args) == 3 and not kwargs:
            operands = *args[1:], args[0]
        if operands and isinstance(operands[1], nn.Parameter) and (copy := self._copies.of(operands[1])):
            return copy.linear(operands[0], operands[2])
        return function(*args, **kwargs or {})


@contextmanager
def as_a_draft(copies: LowBitCopies) -> Iterator[None]:
    """Compiled blocks run uncompiled meanwhile, since their graphs would fetch the weights themselves."""
    with torch.compiler.set_stance("force_eager"), _LowBit(copies):
        yield
