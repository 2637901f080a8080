"""Activations and attention caches in pinned host memory, as plain CUDA tensors that never move.

Every op is right on one as it is. It is freed only once the device has finished all that is queued.
While there are any, a large cache on the GPU gets room to grow too, since its copies would evict weights.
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
# The same for one on the GPU, whose room costs more and whose copy less. And its least share of the GPU.
_TOKENS_FOR_EACH_SPARE_ON_THE_GPU, _LEAST_SHARE_TO_GROW = 256, 1 / 512
# Shorter runs are gathered by a kernel.
_LEAST_RUN_BYTES = 2**18
# By their size. These compare bit for bit, as floats do not.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class _Record:
    # None for a cache on the GPU.
    store: PinnedStore | None
    # Of a cache: its layout with all its room, and how many tokens some tensor may be a view of.
    room: torch.Tensor | None = None
    filled: int = 0


# Lets a compiled call see at a glance that none of its inputs can be one.
alive: weakref.WeakSet[_Record] = weakref.WeakSet()


def _record_of(tensor: object) -> _Record | None:
    is_plain = isinstance(tensor, torch.Tensor) and has_storage(tensor)
    return getattr(storage_of(tensor), _RECORD, None) if is_plain else None  # type: ignore[arg-type]


def is_on_the_host(tensor: object) -> bool:
    return (record := _record_of(tensor)) is not None and record.store is not None


def may_have_room(tensor: object) -> bool:
    """Whether its memory is ours, and so may have gaps for a cache to grow into."""
    return _record_of(tensor) is not None


def grows_in_place(tensor: object, device: Device) -> bool:
    """Whether it is a cache that `appended` should get."""
    if not (alive and type(tensor) is torch.Tensor and tensor.dim() == 4):
        return False
    is_large = tensor.nbytes >= _LEAST_SHARE_TO_GROW * device.driver.capacity(device.torch_device)
    return tensor.device == device.torch_device and (is_large or is_on_the_host(tensor))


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
    store = (record.store if (record := _record_of(source)) else None) or store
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


def as_a_cache(
    values: torch.Tensor, device: Device, more_tokens: int = 0, *, stays: bool = False
) -> torch.Tensor | None:
    """Returns keys or values with room to grow, in host memory unless it `stays`. None if pinning fails."""
    batch, heads, length, width = values.shape
    spare = (length + more_tokens) // (_TOKENS_FOR_EACH_SPARE_ON_THE_GPU if stays else _TOKENS_FOR_EACH_SPARE)
    room = length + more_tokens + max(spare, _LEAST_SPARE)
    layout = torch.empty(batch, heads, room, width, dtype=values.dtype, device="meta")
    whole = torch.empty_like(layout, device=values.device) if stays else empty_on_the_host(layout, device)
    if whole is None:
        return None
    record = vars(storage_of(whole)).setdefault(_RECORD, _Record(None))
    record.room, record.filled = layout, length
    return alone(whole.narrow(TOKENS, 0, length).copy_(values))


def _is_shared(cache: torch.Tensor) -> bool:
    """For the result of `alone`: whether the program still holds a tensor over its memory."""
    return tensor_count(storage_of(cache)) > 1


def in_place_of(old: torch.Tensor, new: torch.Tensor, device: Device) -> torch.Tensor:
    """Returns the new cache in host memory, which is the old one's unless that is shared."""
    if old.shape == new.shape and not _is_shared(old):
        return old.copy_(new)
    return new if (moved := as_a_cache(new, device)) is None else moved


def reordered(cache: torch.Tensor, order: torch.Tensor, device: Device) -> torch.Tensor:
    """Returns `cache[order]` in host memory, which is the cache's own unless that is shared.

    Beams share all but their last tokens, so each head is written only from the first token that changes.
    """
    order = order.to(cache.device)
    if order.shape != cache.shape[:1] or _is_shared(cache):
        new = cache.index_select(0, order)
        return new if (moved := as_a_cache(new, device)) is None else moved
    for head in cache.view(_WORDS[cache.itemsize]).unbind(1):
        before = on_the_gpu(head)
        after = before.index_select(0, order)
        first = min(after.ne(before).any((0, 2)).nonzero()[:1, 0].tolist(), default=head.shape[1])
        head[:, first:].copy_(after[:, first:])
    return cache


def cropped(cache: torch.Tensor, length: int) -> torch.Tensor:
    """Returns a cache's first tokens. Unless it is shared, later ones take the place of the rest."""
    if (record := _record_of(cache)) and not _is_shared(cache):
        record.filled = length
    return alone(cache.narrow(TOKENS, 0, length))


def alone(view: torch.Tensor) -> torch.Tensor:
    """Returns the view as a tensor that keeps no other alive, so that holders can be counted."""
    return view_of(storage_of(view), view)


def appended(past: torch.Tensor, new: torch.Tensor, device: Device) -> torch.Tensor | None:
    """Returns the concatenation of a cache that `grows_in_place` and new tokens, and writes only those.

    None if this is no such pair, or if more memory cannot be pinned.
    """
    record = _record_of(past) or _Record(None)
    if not grows_in_place(past, device) or (record.store and record.room is None):
        return None
    if new.dim() != 4 or _all_but_tokens(new) != _all_but_tokens(past):
        return None
    room, length, count = record.room, past.shape[TOKENS], new.shape[TOKENS]
    if (
        room is None
        or not _is_the_start(past, room)
        or not record.filled == length <= room.shape[TOKENS] - count
    ):
        if room is None and device.cache:
            device.cache.room.measure_the_next_call()
        moved = as_a_cache(past, device, count, stays=record.store is None)
        return None if moved is None else appended(moved, new, device)
    record.filled = length + count
    whole = view_of(storage_of(past), room, 0, past.device)
    whole.narrow(TOKENS, length, count).copy_(new)
    return alone(whole.narrow(TOKENS, 0, record.filled))


def _all_but_tokens(cache: torch.Tensor) -> tuple[object, ...]:
    return cache.shape[:TOKENS], cache.shape[-1], cache.dtype


def _is_the_start(past: torch.Tensor, room: torch.Tensor) -> bool:
    is_alike = _all_but_tokens(past) == _all_but_tokens(room) and past.stride() == room.stride()
    return is_alike and not past.storage_offset()
