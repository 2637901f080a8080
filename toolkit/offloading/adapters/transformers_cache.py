"""Keeps in host memory the layers of transformers' attention caches that the GPU has no room for.

A dynamic layer gets other tensors with each token anyway, so it simply gets ones in host memory when the room
runs out. A static one keeps its tensors for life, so its place is chosen when they are made.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fxpasses.offloading.tensor.torch_streamed import streamed
from fxpasses.runtime import host_tensors
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import Device, device_of
from fxpasses.runtime.host_tensors import is_on_the_host
from fxpasses.runtime.torch_storages import storage_of

from .patching import wrap

_MODULE, _NAMES = "transformers.cache_utils", ("keys", "values")
# A layer that takes less of the GPU is not worth moving.
_LEAST_SHARE = 1 / 4096
# A static cache that would take more of the room keeps only half of that.
_MOST_STATIC_SHARE = 0.8
# Each with the thread that uses it. Another would race with its updates.
_caches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def watch() -> None:
    wrap(_MODULE, "Cache.__init__", _new_cache)
    wrap(_MODULE, "Cache.update", _update_the_cache)
    wrap(_MODULE, "DynamicLayer.update", _append)
    wrap(_MODULE, "DynamicLayer.crop", _crop)
    wrap(_MODULE, "StaticLayer.lazy_initialization", _make_static_tensors)
    wrap(_MODULE, "CacheLayerMixin.reorder_cache", _reorder)
    for path in ("DynamicLayer.batch_repeat_interleave", "DynamicLayer.batch_select_indices"):
        wrap(_MODULE, path, _choose_sequences)
    giving_way.LAST_RESORTS["attention caches"] = _give


def note_caches(values: Iterable[Any]) -> None:
    """For a call's arguments, since a copied cache has had no `__init__`."""
    kind = getattr(sys.modules.get(_MODULE), "Cache", ())
    _caches.update((each, threading.get_ident()) for each in values if isinstance(each, kind))


def _new_cache(make: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
    make(cache, *args, **kwargs)
    if not torch.compiler.is_compiling():
        note_caches([cache])


def _own_caches() -> list[Any]:
    return [
        cache
        for cache, thread in list(_caches.items())
        if thread == threading.get_ident() and not getattr(cache, "offloading", True)
    ]


def _movable(device: Device) -> Iterator[tuple[Any, str]]:
    least = _LEAST_SHARE * device.driver.capacity(device.torch_device)
    for layer in (each for cache in _own_caches() for each in cache.layers):
        # Another library's layer may keep its tensors for life.
        is_dynamic = (
            isinstance(layer, sys.modules[_MODULE].DynamicLayer) and type(layer).__module__ == _MODULE
        )
        for name in _NAMES if is_dynamic else ():
            tensor = vars(layer).get(name)
            is_plain = type(tensor) is torch.Tensor and tensor.dim() == 4 and not tensor.requires_grad
            if (
                is_plain
                and tensor.device == device.torch_device
                and storage_of(tensor).nbytes() >= least
                and not is_on_the_host(tensor)
            ):  # type: ignore[union-attr,arg-type]
                yield layer, name


def _give(nbytes: int, device: Device) -> None:
    """A sliding window is a view of all the prompt's keys, so those go first."""

    def is_mostly_unused(place: tuple[Any, str]) -> bool:
        return 2 * getattr(*place).nbytes < storage_of(getattr(*place)).nbytes()

    for place in sorted(_movable(device), key=is_mostly_unused, reverse=True):
        if nbytes <= 0:
            return
        # Any stream may have made it, or be about to reuse its memory.
        device.synchronize()
        tensor, is_a_window = getattr(*place), is_mostly_unused(place)
        with torch.inference_mode(tensor.is_inference()):
            moved = host_tensors.as_a_cache(tensor, device)
            device.synchronize()
            if moved is None:
                return
            nbytes -= storage_of(tensor).nbytes()
            setattr(*place, moved)
            del tensor
            if is_a_window:
                setattr(*place, host_tensors.on_the_gpu(moved))


def _update_the_cache(update: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
    results = update(cache, *args, **kwargs)
    if torch.compiler.is_compiling() or not host_tensors.alive:
        return results
    return tuple(streamed(each) if is_on_the_host(each) else each for each in results)


def _append(update: Any, layer: Any, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (host_tensors.alive and key_states.is_cuda):
        return update(layer, key_states, value_states, *args, **kwargs)
    device = device_of(key_states.device)
    if not any(host_tensors.grows_in_place(getattr(layer, name), device) for name in _NAMES):
        return update(layer, key_states, value_states, *args, **kwargs)

    def grow(name: str, new: torch.Tensor) -> None:
        past = getattr(layer, name)
        grown = None if new.requires_grad or past.requires_grad else host_tensors.appended(past, new, device)
        setattr(layer, name, torch.cat([past, new], -2) if grown is None else grown)

    for name, new in zip(_NAMES, (key_states, value_states), strict=True):
        giving_way.retrying(functools.partial(grow, name, new), None, device)
    return layer.keys, layer.values


def _crop(crop: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    names = _names_on_the_host(layer) if not layer.is_sliding else []
    olds = {name: host_tensors.alone(getattr(layer, name)) for name in names}
    crop(layer, *args, **kwargs)
    for name in names:
        length = vars(layer).pop(name).shape[-2]
        setattr(layer, name, host_tensors.cropped(olds.pop(name), length))


def _names_on_the_host(layer: Any) -> list[str]:
    if torch.compiler.is_compiling() or not host_tensors.alive:
        return []
    return [name for name in _NAMES if is_on_the_host(getattr(layer, name))]


def _reorder(reorder: Any, layer: Any, beam_idx: torch.Tensor) -> None:
    if not (names := _names_on_the_host(layer)):
        return reorder(layer, beam_idx)
    for name in _NAMES:
        device = device_of(getattr(layer, name).device)
        if name in names:
            giving_way.make_room(3 * getattr(layer, name)[:, 0].nbytes, device)
            setattr(layer, name, host_tensors.alone(getattr(layer, name)))
            setattr(layer, name, host_tensors.reordered(getattr(layer, name), beam_idx, device))
        else:
            setattr(layer, name, getattr(layer, name).index_select(0, beam_idx.to(device.torch_device)))


def _choose_sequences(choose: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """The library's own leaves its result on the GPU."""
    names = _names_on_the_host(layer)
    olds = {name: host_tensors.alone(getattr(layer, name)) for name in names}
    choose(layer, *args, **kwargs)
    for name in names:
        if not is_on_the_host(new := getattr(layer, name)):
            setattr(layer, name, host_tensors.in_place_of(olds.pop(name), new, device_of(new.device)))


def _make_static_tensors(make: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    make(layer, *args, **kwargs)
    if torch.compiler.is_compiling() or not layer.keys.is_cuda:
        return
    device = device_of(layer.keys.device)
    layers: list[Any] = next(
        (cache.layers for cache in _own_caches() if any(each is layer for each in cache.layers)), []
    )
    static = [each for each in layers if isinstance(each, sys.modules[_MODULE].StaticLayer)]
    if not (device.budgets and static) or device.driver.is_capturing():
        return
    token_bytes = (layer.keys.nbytes + layer.values.nbytes) // max(layer.max_cache_len, 1)
    held = token_bytes * sum(
        each.max_cache_len for each in static if each.is_initialized and not is_on_the_host(each.keys)
    )
    room = giving_way.free_bytes(device, with_weights=True) + held
    if (
        token_bytes * sum(each.max_cache_len for each in static) > _MOST_STATIC_SHARE * room
        and 2 * held > room
    ):
        for name in _NAMES:
            if (
                tensor := host_tensors.empty_on_the_host(getattr(layer, name).to("meta"), device)
            ) is not None:
                setattr(layer, name, tensor.zero_())
