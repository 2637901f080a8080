"""What the ops on offloaded weights do when they run."""

from typing import NamedTuple

import torch

from . import streams
from .in_flight import overlap
from .weight_queue import Weight, WeightQueue

# The host gathers rows about this many times slower than the link carries a whole table.
_GATHER_SLOWDOWN = 16
# Each piece of a table costs a pass over all the rows that are wanted.
_MOST_PIECES = 16


class _Owner(NamedTuple):
    queue: WeightQueue
    # The weights in one storage, by their address and their bytes.
    weights: dict[tuple[int, int], Weight]


# By the address of a storage. An op's operand is all that tells it which model it serves.
_owners: dict[int, _Owner] = {}


def enrol(queue: WeightQueue, weight: Weight) -> None:
    owner = _owners.setdefault(weight.host.untyped_storage().data_ptr(), _Owner(queue, {}))
    owner.weights.setdefault((weight.host.data_ptr(), weight.host.nbytes), weight)


def dismiss(queue: WeightQueue) -> None:
    queue.clear()
    for address in [address for address, owner in list(_owners.items()) if owner.queue is queue]:
        del _owners[address]


def drop_queued_uploads() -> None:
    for owner in list(_owners.values()):
        owner.queue.clear()


def span_of(view: torch.Tensor) -> torch.Tensor:
    """All the memory from its first element to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.as_strided([length if view.numel() else 0], [1])


def _look_up(span: torch.Tensor) -> tuple[WeightQueue | None, Weight | None]:
    owner = _owners.get(span.untyped_storage().data_ptr())
    return (owner.queue, owner.weights.get((span.data_ptr(), span.nbytes))) if owner else (None, None)


def fetch(
    weight: torch.Tensor, device: torch.device, for_backward: bool = False, *, may_share: bool = False
) -> torch.Tensor:
    """Compiled code may overwrite or return the result, so only eager code shares a cached weight."""
    span = span_of(weight)
    queue, whole = _look_up(span)
    if whole and whole.is_cached:
        uploaded = whole.cached_on(device) if may_share else whole.cached_on(device).clone()
    elif queue is None or streams.is_capturing(device):
        # A CUDA graph cannot wait for a copy that began outside it.
        uploaded = span.to(device, non_blocking=queue is not None)
    else:
        uploaded = queue.take(whole) if whole else queue.take_part(span)
    return uploaded.as_strided(weight.shape, weight.stride())


def fetch_rows(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    queue, whole = _look_up(span_of(table))
    shape, flat = (*indices.shape, *table.shape[1:]), indices.reshape(-1)
    is_much = len(flat) * _GATHER_SLOWDOWN > len(table)
    if queue and whole and (whole.is_cached or (is_much and 2 * table.nbytes <= queue.window)):
        return fetch(table, indices.device, may_share=True).index_select(0, flat).view(shape)
    if queue and is_much and table.is_contiguous() and 2 * table.nbytes <= _MOST_PIECES * queue.window:
        return _rows_piece_by_piece(table, flat, queue).view(shape)
    return table.index_select(0, flat.cpu()).to(indices.device, non_blocking=True).view(shape)


def _rows_piece_by_piece(table: torch.Tensor, indices: torch.Tensor, queue: WeightQueue) -> torch.Tensor:
    """A table that there is no room for passes through the GPU, which takes the rows from each piece."""
    torch._assert_async(((indices >= 0) & (indices < len(table))).all(), "an index is outside the embedding")
    rows, step = None, max(queue.window // 2 // table[0].nbytes, 1)
    for first in range(0, len(table), step):
        piece = table[first : first + step]
        found = fetch(piece, queue.device).index_select(0, (indices - first).clamp(0, len(piece) - 1))
        rows = found if rows is None else torch.where((indices >= first)[:, None], found, rows)
    assert rows is not None
    return rows


def is_enrolled(tensor: torch.Tensor) -> bool:
    """Whether it is a weight or a view of one, and not a gradient or an optimizer's state."""
    return tensor.untyped_storage().data_ptr() in _owners


def prepare_to_write(weight: torch.Tensor) -> None:
    if owner := _owners.get(weight.untyped_storage().data_ptr()):
        owner.queue.clear()
        for each in owner.weights.values():
            if overlap(span_of(weight), each.host):
                each.note_write()
        # Uploads that were handed out, on any stream, may still read it.
        torch.accelerator.synchronize(owner.queue.device.index)


def store_(weight: torch.Tensor, value: torch.Tensor) -> None:
    prepare_to_write(weight)
    weight.copy_(value)
