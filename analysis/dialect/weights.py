"""The uses of a weight that `fxpasses.offload` manages. Where it lies is known only at run time."""

from collections.abc import Iterator
from typing import Any

import torch

from .op import Op, Tensor, Viewed, Written

# How an op uses a weight. It reads each element many times as a matmul does, or once as a cast does, or only
# some as a gather does. Or nothing is known of it, and it may even write. A watched one is unknown too,
# and gets an upload whose changes are stored when that is released.
REPEATED, ONCE, PART, UNKNOWN, WATCHED = ACCESSES = "repeated", "once", "part", "unknown", "watched"


def fake_copy(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


class Fetch(Op, name="fetch", returns="Tensor", fake=fake_copy, is_capturable=True):
    """The values of a weight, or of a view of one, where the op that reads them is quickest."""

    weight: Tensor
    access: str
    # It only tells calls apart: merged with forward's, backward's would keep the weight on the GPU.
    for_backward: bool
    # The reader's other operand, which keeps a compiler from fetching every weight at the graph's start.
    after: Tensor | None
    # False if some of the model is not pinned, so that a CUDA graph cannot hold its uploads.
    is_pinned: bool

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.access not in ACCESSES:
            yield f"access must be one of {ACCESSES}"


class ReleaseWeights(Op, name="release_weights", has_side_effect=True, is_capturable=True):
    """Lets later uploads have the room of those whose readers all come before it."""

    device: torch.device


class Store(Op, name="store_"):
    """Overwrites a weight, so that no later upload overtakes the write."""

    weight: Written
    value: Tensor


class NoteWrite(Op, name="note_write", has_side_effect=True, is_capturable=True):
    """Tells the runtime of torch's own write to the weight, with which a graph that changes it ends."""

    weight: Tensor


class HostGradient(Op, name="host_gradient", returns="Tensor", fake=None, is_traced_by_autograd=True):
    """The weight itself, whose gradient backward then parks. Autograd traces through it."""

    weight: Viewed


class ParkGradient(Op, name="park_gradient", returns="Tensor", fake=fake_copy):
    """The gradient, in host memory if its weight is. The download runs beside the rest of backward."""

    gradient: Tensor
    weight: Tensor
