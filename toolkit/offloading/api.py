"""`offload`, `offload_on_load` and `restore`."""

import gc
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from fxpasses.devices import device_named, with_index
from fxpasses.passes.infra.options import byte_count, share_in
from fxpasses.runtime.block import block_of
from fxpasses.runtime.device import Device, device_of
from fxpasses.runtime.stores.memory_limits import available_memory, total_memory
from fxpasses.runtime.stores.store import Store

from . import conversions, loads, torch_patches
from .adapters import compressed_tensors, diffusers, savers, torch_hub_kernels, transformers_cache
from .checkpoints import Checkpoint, filled_from, parking
from .inventory import (
    entries_of,
    packed_weights,
    refuse_a_budget_too_small,
    refuse_sharded,
    slots_of,
    tensors_in,
)
from .membership import offloader_of
from .offloader import Offloader, release
from .parts import models_in, size_of, tell_of_device, together
from .taking_over import take_over
from .tensor.torch_identity import is_offloaded, lose_class
from .tensor.torch_packed import unpack
from .tensor.torch_subclasses import parts_of
from .torch_earlier_graphs import keep_what_graphs_may_hold
from .training import gradients

Model = TypeVar("Model")


def offload(
    model: Model,
    max_weight_bytes: int | float | str | None = None,
    max_pinned_bytes: int | float | str | None = None,
    device: torch.device | str | int = "cuda",
    checkpoint: Checkpoint | None = None,
    compress: bool = False,
) -> Model:
    """Does what `model.to(device)` does, but keeps the weights that pass a budget in host memory.

    The model then gives the same values as on the GPU, compiled or not. It is changed in place, and returned.

    Args:
        model: Any module, a diffusers or transformers pipeline, or a list of those. All share the budget.
            Any placement by accelerate or diffusers, as with `device_map="auto"`, is removed.
        max_weight_bytes: The GPU memory that its weights may take, with their gradients and optimizer
            state, such as `"12GiB"` or `1.5e9`. A share, such as `"50%"` or `0.5`, is one of the GPU's
            memory. It is only a ceiling: weights give way whenever the program needs the room. By default
            they may fill the GPU, and all the models offloaded so share it.
        max_pinned_bytes: The host memory that all offloaded models together may pin, or a share of the
            machine's. Weights past it are kept on disk. By default it follows what is available.
        device: The GPU to run on.
        checkpoint: A safetensors file, or a folder of them, which is loaded as by `load_state_dict`
            into a model that may be on the meta device. For a pipeline, the folder that holds each part's.
            For a list, one for each member.
        compress: Whether to keep bfloat16 weights that are not trained at 71% of their size, with no loss.
    """
    models = models_in(model, "offload")
    _refuse_what_cannot_move(whole := together(models.items()))
    gpu, limit, pin_limit = _prepared(max_weight_bytes, max_pinned_bytes, device, compress)
    with loads.running(None):
        _collect_dropped_models(whole, device_of(gpu), has_no_budget=limit is None)
        take_over(model, park := parking(whole, device_of(gpu), pin_limit))
        with filled_from(checkpoint, model, park):
            _offload(models, limit, pin_limit, device_of(gpu), compress, is_filled=checkpoint is not None)
    tell_of_device(model, gpu)
    return model


@contextmanager
def offload_on_load(
    max_weight_bytes: int | float | str | None = None,
    max_pinned_bytes: int | float | str | None = None,
    device: torch.device | str | int = "cuda",
    compress: bool = False,
) -> Iterator[None]:
    """Offloads each model that is put on the GPU within the block, and keeps to the limits while it loads.

    Any loader will do, and runs as on a large GPU: `from_pretrained` with a `device_map`, a quantizer,
    `.to("cuda")`, or a trainer that loads a model for itself. The models stay offloaded after the block.

    Args:
        max_weight_bytes: As for `offload`. All the models of the block share it.
        max_pinned_bytes: As for `offload`.
        device: The GPU. With no index, each GPU that gets a model has these limits.
        compress: As for `offload`. The weights are compressed once they are all loaded.
    """
    gpu, limit, pin_limit = _prepared(max_weight_bytes, max_pinned_bytes, device, compress)
    gc.collect()
    device_of(gpu).runtime.run_deferred()
    device_of(gpu).runtime.host.measure()

    def new_offloader(gpu: torch.device) -> Offloader:
        shared = budget.offloader() if limit is None and (budget := device_of(gpu).default_budget()) else None
        size = device_of(gpu).driver.capacity(gpu) if limit is None else limit
        _set_limits(offloader := shared or Offloader(device_of(gpu), size), size, pin_limit, compress)
        if limit is None:
            device_of(gpu).default_budget = weakref.ref(offloader.budget)
        return offloader

    with loads.running(loads.Load(device_named(device), new_offloader, _place_loaded)):
        yield


def _place_loaded(offloader: Offloader, models: list[nn.Module]) -> None:
    device, budget = offloader.device, offloader.budget
    _watch_the_libraries()
    _refuse_what_cannot_move(whole := together(("", each) for each in models))
    dispatched = [
        each for each in models if any(hasattr(module, "hf_device_map") for module in each.modules())
    ]
    take_over(models, parking(whole, device, budget.pin_limit))
    refuse_a_budget_too_small(entries_of(slots_of(whole), device, budget.limit), budget.limit)
    keep_what_graphs_may_hold(tensors_in(whole), device, budget)
    for model in models:
        offloader.add(model, "")
    conversions.move_in(offloader, dispatched)


def _prepared(
    max_weight_bytes: Any, max_pinned_bytes: Any, device: Any, compress: Any
) -> tuple[torch.device, int | None, int | None]:
    """Checks the options, and patches torch. Returns the GPU, and the two limits in bytes."""
    pin_limit = _pin_limit(max_pinned_bytes)
    if not isinstance(compress, int):
        raise TypeError(f"compress must be True or False, not {compress!r}")
    gpu = _gpu_named(device)
    limit = _bytes_or_share(max_weight_bytes, "max_weight_bytes", lambda: torch.cuda.mem_get_info(gpu)[1])
    torch_patches.install()
    if device_of(gpu).driver.is_real:
        torch_patches.observe_the_allocator()
    _watch_the_libraries()
    return gpu, limit, pin_limit


def _watch_the_libraries() -> None:
    for adapter in (compressed_tensors, diffusers, savers, torch_hub_kernels, transformers_cache):
        adapter.watch()


def _set_limits(offloader: Offloader, limit: int, pin_limit: int | None, compress: bool) -> None:
    """What another model's call has asked of a shared budget stays."""
    budget = offloader.budget
    budget.set_limits(
        limit, budget.pin_limit if pin_limit is None else pin_limit, budget.compresses or compress
    )


def _collect_dropped_models(model: nn.Module, device: Device, *, has_no_budget: bool) -> None:
    """A pipeline is a cycle of references, and so holds its memory for a while after it has been dropped."""
    host = device.runtime.host
    is_short = host.slabs.used_bytes + size_of(model) > host.pin_limit
    if any(budget.is_in_force for budget in device.runtime.budgets()) and (is_short or has_no_budget):
        gc.collect()
    device.runtime.run_deferred()


def _offload(
    models: dict[str, nn.Module],
    limit: int | None,
    pin_limit: int | None,
    device: Device,
    compress: bool,
    is_filled: bool,
) -> None:
    _refuse_meta(whole := together(models.items()))
    shared = budget.offloader() if limit is None and (budget := device.default_budget()) else None
    everyone = slots_of(
        together([*models.items(), *(("", each) for each in (shared.models() if shared else ()))])
    )
    size = device.driver.capacity(device.torch_device) if limit is None else limit
    refuse_a_budget_too_small(entries_of(everyone, device, size, with_cpu=True), size)

    offloader = shared or Offloader(device, size)
    keep_what_graphs_may_hold(tensors_in(whole), device, offloader.budget)
    earlier = {model: offloader_of(model) for model in models.values()}
    devices = {part.device for part in tensors_in(whole)}
    budget = offloader.budget
    before = budget.limit, budget.pin_limit, budget.compresses
    try:
        _set_limits(offloader, size, pin_limit, compress)
        for name, model in models.items():
            if devices - {device.torch_device, torch.device("cpu")}:
                nn.Module.cpu(model)
            offloader.add(model, name)
        conversions.move_in(offloader, list(models.values()))
    except BaseException:
        budget.set_limits(*before)
        was_on_the_gpu = device.torch_device in devices
        for name, model in models.items():
            if earlier[model] and was_on_the_gpu:
                earlier[model].add(model, name)
                earlier[model].place(is_asked=True, arriving=[model])
            elif not (was_on_the_gpu or is_filled):
                _restore(model)
            elif is_filled or not _has_weights_on_the_host(model):
                _let_go(model)
        raise
    if limit is None:
        device.default_budget = weakref.ref(budget)


def restore(model: Model) -> Model:
    """Undoes `offload`, and returns the model as a plain one on the CPU.

    Args:
        model: What `offload` takes. A module that is not offloaded stays as it is.
    """
    given = models_in(model, "restore").values()
    models = [
        each
        for each in given
        if any(map(offloader_of, each.modules())) or any(map(is_offloaded, tensors_in(each)))
    ]
    _refuse_more_than_the_host_holds(together(("", each) for each in models))
    for each in models:
        _restore(each)
    if models:
        tell_of_device(model, torch.device("cpu"))
    return model


def _restore(model: nn.Module) -> None:
    nn.Module.cpu(model)
    _let_go(model)


def _let_go(model: nn.Module) -> None:
    release(model)
    for weight in packed_weights(slots_of(model)):
        unpack(weight)
    for tensor in tensors_in(model):
        if is_offloaded(tensor) and (block := block_of(tensor)) and block.store.is_resident:
            lose_class(tensor)
            block.note_plain_alias()
    for parameter in model.parameters():
        gradients.leave_gradients_of(parameter)


def _stores_of(model: nn.Module) -> set[Store]:
    return {block.store for part in tensors_in(model) if is_offloaded(part) and (block := block_of(part))}


def _has_weights_on_the_host(model: nn.Module) -> bool:
    return not all(store.is_resident for store in _stores_of(model))


def _refuse_more_than_the_host_holds(model: nn.Module) -> None:
    if (
        nbytes := sum(each.nbytes for each in _stores_of(model) if each.home.place == "disk")
    ) > available_memory():
        raise MemoryError(
            f"restore needs {nbytes:,} bytes of RAM for the weights that are on disk, and "
            f"{available_memory():,} are available. Save the model as it is, or drop it"
        )


def _pin_limit(value: Any) -> int | None:
    limit = _bytes_or_share(value, "max_pinned_bytes", total_memory)
    if limit and limit < mmap.PAGESIZE and not any(map(str.isalpha, str(value))):
        raise ValueError(
            f"max_pinned_bytes of {value!r} would be {limit} bytes, which is less than a page. "
            f'Give it a unit, as in "{limit}GiB"'
        )
    return limit


def _bytes_or_share(value: Any, name: str, whole: Callable[[], int]) -> int | None:
    if value is None:
        return None
    if (share := share_in(value, name)) is not None:
        return int(share * whole())
    if isinstance(value, float) and value == 1:
        raise ValueError(f'{name} of 1.0 could be one byte or all the memory: write "100%" for the latter')
    return byte_count(value, name)


def _refuse_what_cannot_move(model: nn.Module) -> None:
    refuse_sharded(model)
    for path, module in model.named_modules():
        where = f"the module {path}" if path else "the model"
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ValueError(f"{where} is a TorchScript module. Offload the one that it was made from")


def _refuse_meta(model: nn.Module) -> None:
    for slot in slots_of(model):
        if any(part.is_meta for part in parts_of(slot.tensor)):
            raise ValueError(
                f"{slot.full_name} is on the meta device, so it has no values to offload. "
                "Pass checkpoint= to fill it"
            )


def _gpu_named(device: torch.device | str | int) -> torch.device:
    if (named := device_named(device)).type != "cuda":
        raise ValueError(f"device must be the GPU that the model is to run on, not {device!r}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "offload needs a CUDA device. With none, run the program under `fxpasses simulate`"
        )
    return with_index(named)
