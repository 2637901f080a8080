"""Activations and attention caches in pinned host memory, as plain CUDA tensors that never move.

Every op is right on one as it is. It is freed only once the device has finished all that is queued.
"""

import itertools
import math
import weakref
from dataclasses import dataclass

import torch

from .device import Device
from .stores.pinned import PinnedStore
from .stores.store import Store
from .torch_storages import dense_bytes, has_storage, is_dense, span_of, storage_of, tensor_count, view_of

_RECORD = "_fxpasses_host_record"
# The dimension of a cache's tokens. It gets room for one part in this many more, and for at least so many.
TOKENS, _TOKENS_FOR_EACH_SPARE, _LEAST_SPARE = 2, 8, 256
# Shorter runs are gathered by a kernel.
_LEAST_RUN_BYTES = 2**18
# By their size. These compare bit for bit, as floats do not.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class _Record:
    store: PinnedStore
    # Of a cache: its layout with all its room, and how many tokens some tensor may be a view of.
    room: torch.Tensor | None = None
    filled: int = 0


# Lets a compiled call see at a glance that none of its inputs can be one.
alive: weakref.WeakSet[_Record] = weakref.WeakSet()


def _record_of(tensor: object) -> _Record | None:
    is_plain = isinstance(tensor, torch.Tensor) and has_storage(tensor)
    return getattr(storage_of(tensor), _RECORD, None) if is_plain else None  # type: ignore[arg-type]


def is_on_the_host(tensor: object) -> bool:
    return _record_of(tensor) is not None


def empty_on_the_host(layout: torch.Tensor, device: Device) -> torch.Tensor | None:
    """Returns a tensor laid out as this meta one. None if so much cannot be pinned and mapped."""
    host, gpu = device.runtime.host, device.torch_device
    with device.lock:
        device.check_itself()
        if (store := host.new_pinned(storage_of(layout).nbytes(), gpu)) is None or not store.is_addressable:
            return None
        host.slabs.earlier_streams(gpu, holds_the_host=True)
    storage = device.driver.twin_of(store.storage, gpu)
    setattr(storage, _RECORD, record := _Record(store))
    alive.add(record)
    return view_of(storage, layout, 0, gpu)


def copy_to(target: torch.Tensor, source: torch.Tensor, store: Store | None = None) -> torch.Tensor:
    """`target.copy_(source)`, for which only the source's own bytes cross the link from its store."""
    store = record.store if (record := _record_of(source)) else store
    order = sorted(range(source.dim()), key=source.stride, reverse=True)
    sources, targets = source.permute(order), target.permute(order)
    # The leading dimensions part the runs of bytes that lie side by side in both.
    leading = (
        next(
            at
            for at in range(len(order) + 1)
            if sources[(0,) * at].is_contiguous() and targets[(0,) * at].is_contiguous()
        )
        if source.numel()
        else 0
    )
    is_long = math.prod(sources.shape[leading:]) * source.itemsize >= _LEAST_RUN_BYTES
    if (
        not store
        or not (source.numel() and is_dense(sources[(0,) * leading]))
        or (store.is_addressable and not is_long)
    ):
        return target.copy_(source)
    places = itertools.product(*map(range, sources.shape[:leading]))
    store.upload([(dense_bytes(targets[at]), span_of(sources[at])[0]) for at in places])
    return target


def on_the_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an upload of a tensor in host memory, and any other as it is."""
    if not is_on_the_host(tensor):
        return tensor
    repeated = [at for at, stride in enumerate(tensor.stride()) if not stride]
    own = tensor[tuple(slice(1 if at in repeated else None) for at in range(tensor.dim()))]
    return copy_to(torch.empty_like(own), own).expand(tensor.shape)


def as_a_cache(values: torch.Tensor, device: Device, more_tokens: int = 0) -> torch.Tensor | None:
    """Returns keys or values in host memory, with room to grow. None if that cannot be pinned."""
    batch, heads, length, width = values.shape
    room = length + more_tokens + max((length + more_tokens) // _TOKENS_FOR_EACH_SPARE, _LEAST_SPARE)
    layout = torch.empty(batch, heads, room, width, dtype=values.dtype, device="meta")
    if (whole := empty_on_the_host(layout, device)) is None:
        return None
    record = _record_of(whole)
    assert record
    record.room, record.filled = layout, length
    return _alone(whole.narrow(TOKENS, 0, length).copy_(values))


def in_place_of(old: torch.Tensor, new: torch.Tensor, device: Device) -> torch.Tensor:
    """Returns the new cache in host memory, which is the old one's if the caller has let go of that."""
    storage, layout = (
        storage_of(old),
        torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device="meta"),
    )
    del old
    if layout.shape == new.shape and not tensor_count(storage):
        return view_of(storage, layout, 0, new.device).copy_(new)
    return new if (moved := as_a_cache(new, device)) is None else moved


def reordered(old: torch.Tensor, order: torch.Tensor, device: Device) -> torch.Tensor:
    """Returns `old[order]` in host memory, which is the old cache's if the caller has let go of that.

    Beams share all but their last tokens, so each head is written only from the first token that changes.
    """
    cache, order = _alone(old), order.to(old.device)
    del old
    if order.shape != cache.shape[:1] or tensor_count(storage_of(cache)) > 1:
        new = cache.index_select(0, order)
        return new if (moved := as_a_cache(new, device)) is None else moved
    for head in cache.view(_WORDS[cache.itemsize]).unbind(1):
        before = on_the_gpu(head)
        after = before.index_select(0, order)
        first = min(after.ne(before).any((0, 2)).nonzero()[:1, 0].tolist(), default=head.shape[1])
        head[:, first:].copy_(after[:, first:])
    return cache


def cropped(old: torch.Tensor, length: int) -> torch.Tensor:
    """Returns a cache's first tokens. If the caller has let go of the rest, later ones take their place."""
    record, result = _record_of(old), _alone(old.narrow(TOKENS, 0, length))
    del old
    if record and tensor_count(storage_of(result)) == 1:
        record.filled = length
    return result


def _alone(view: torch.Tensor) -> torch.Tensor:
    """Returns the view as a tensor that keeps no other alive, so that holders can be counted."""
    return view_of(storage_of(view), view)


def appended(past: torch.Tensor, new: torch.Tensor, device: Device) -> torch.Tensor | None:
    """Returns the concatenation of a cache in host memory and new tokens, for which only those are written.

    None if this is no such pair, or if more memory cannot be pinned.
    """
    record = _record_of(past)
    if record is None or record.room is None or (new.dim(), new.dtype) != (past.dim(), past.dtype):
        return None
    room, length, count = record.room, past.shape[TOKENS], new.shape[TOKENS]
    if any(
        each.shape[:TOKENS] + each.shape[-1:] != room.shape[:TOKENS] + room.shape[-1:] for each in (past, new)
    ):
        return None
    is_its_start = past.stride() == room.stride() and not past.storage_offset()
    is_free = length == record.filled
    if not (is_its_start and is_free and length + count <= room.shape[TOKENS]):
        moved = as_a_cache(past, device, count)
        return None if moved is None else appended(moved, new, device)
    record.filled = length + count
    whole = view_of(storage_of(past), room, 0, past.device)
    whole.narrow(TOKENS, length, count).copy_(new)
    return _alone(whole.narrow(TOKENS, 0, record.filled))
