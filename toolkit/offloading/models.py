"""`offload` and `restore`."""

import gc
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from fxpasses.devices import device_named, with_index
from fxpasses.passes.infra.options import byte_count, share_in
from fxpasses.runtime.compression_choice import Compression
from fxpasses.runtime.memory_limits import available_memory, total_memory
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.weights import Budget, weight_of

from . import gradients, optimizer_state
from .checkpoints import Checkpoint, filled_from
from .inventory import entries_of, refuse_a_budget_too_small, refuse_sharded, slots_of, tensors_in
from .keeper import Keeper, default_limit, keeper_of
from .pipelines import models_in, size_of, tell_of_device, together
from .torch_identity import is_offloaded
from .torch_subclasses import parts_of
from .torch_tensor import OffloadedTensor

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
        max_weight_bytes: The GPU memory that its weights may take, with their gradients and optimizer
            state, such as `"12GiB"` or `1.5e9`. A share, such as `"50%"` or `0.5`, is one of the GPU's
            memory. By default, all the models offloaded so share up to 70% of what is free.
        max_pinned_bytes: The host memory that all offloaded models together may pin, or a share of the
            machine's. Weights past it are kept on disk. By default it follows what is available.
        device: The GPU to run on.
        checkpoint: A safetensors file, or a folder of them, from which to fill a model that was built on the
            meta device. For a pipeline, the folder that holds each part's. For a list, one for each member.
        compress: Whether to keep bfloat16 weights that are not trained at 71% of their size, with no loss.
    """
    models = models_in(model, "offload")
    _refuse_what_cannot_move(together(models.items()))
    pin_limit = _bytes_or_share(max_pinned_bytes, "max_pinned_bytes", total_memory)
    if not isinstance(compress, int):
        raise TypeError(f"compress must be True or False, not {compress!r}")
    gpu = _gpu_named(device)
    limit = _bytes_or_share(max_weight_bytes, "max_weight_bytes", lambda: torch.cuda.mem_get_info(gpu)[1])
    _collect_dropped_models(together(models.items()), gpu, has_no_budget=limit is None)
    with filled_from(checkpoint, model, gpu, pin_limit):
        _offload(models, limit, pin_limit, gpu, compress, is_filled=checkpoint is not None)
    tell_of_device(model, gpu)
    return model


def _collect_dropped_models(model: nn.Module, gpu: torch.device, *, has_no_budget: bool) -> None:
    """A pipeline is a cycle of references, and so holds its memory for a while after it has been dropped."""
    pool, nbytes = pool_of(gpu), size_of(model)
    is_short = pool.runtime.pins.nbytes + nbytes > pool.runtime.pin_limit
    if any(budget.keepers for budget in pool.budgets) and (is_short or has_no_budget):
        gc.collect()


def _offload(
    models: dict[str, nn.Module],
    limit: int | None,
    pin_limit: int | None,
    gpu: torch.device,
    compress: bool,
    is_filled: bool,
) -> None:
    whole, pool = together(models.items()), pool_of(gpu)
    _refuse_meta(whole)
    shared = pool.default_budget() if limit is None else None
    sharers = [keeper.model for keeper in shared.keepers] if shared else []
    everyone = together([*models.items(), *(("", each) for each in sharers)])
    if limit is None:
        pool.reset_uploads()
    size = default_limit(gpu, _bytes_on(gpu, everyone)) if limit is None else limit
    refuse_a_budget_too_small(entries_of(everyone, gpu, size, with_cpu=True), size)

    if sharers and pool.runtime.driver.has_graphs():
        _leave_plain_weights_where_they_are([each for each in sharers if each not in models.values()], gpu)
    earlier = {model: keeper.budget for model in models.values() if (keeper := keeper_of(model))}
    devices = {part.device for part in tensors_in(whole)}
    for model in models.values():
        if devices - {gpu, torch.device("cpu")} or (
            model in earlier and _must_start_again(model, earlier[model])
        ):
            nn.Module.cpu(model)
        Keeper.detach(model)
    budget = shared if shared and shared.keepers else Budget(size)
    before = budget.limit, budget.pin_limit, budget.compression
    budget.compression = budget.compression or (Compression() if compress else None)
    budget.limit, budget.pin_limit = size, budget.pin_limit if pin_limit is None else pin_limit
    if limit is None and budget is not shared:
        pool.default_budget = weakref.ref(budget)
    keepers = [Keeper(model, budget, gpu, name=name) for name, model in models.items()]
    try:
        for keeper, model in zip(keepers, models.values(), strict=True):
            keeper.attach(model)
        with keepers[0].arrival_of(keepers, takes_over=True):
            for model in models.values():
                nn.Module.cuda(model, gpu)
        if budget.is_tight:
            optimizer_state.watch_those_made_before(OffloadedTensor)
    except BaseException:
        budget.limit, budget.pin_limit, budget.compression = before
        for name, model in models.items():
            if model in earlier and gpu in devices:
                (keeper := Keeper(model, earlier[model], gpu, name=name)).attach(model)
                keeper.place(takes_over=True)
            elif gpu not in devices and not is_filled:
                _restore(model)
            elif is_filled or not _has_offloaded_weights(model):
                _let_go(model)
        raise


def _leave_plain_weights_where_they_are(models: list[nn.Module], gpu: torch.device) -> None:
    """A model that fitted has plain tensors, whose capture in a CUDA graph we cannot have seen."""
    for entry in entries_of(together(("", each) for each in models), gpu, 0):
        if entry.weight and not is_offloaded(entry.tensors[0]):
            entry.weight.is_captured = True


def restore(model: Model) -> Model:
    """Undoes `offload`, and returns the model as a plain one on the CPU.

    Args:
        model: What `offload` takes. A module that is not offloaded stays as it is.
    """
    given = models_in(model, "restore").values()
    models = [each for each in given if _has_offloaded_weights(each) or any(map(keeper_of, each.modules()))]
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
    Keeper.detach(model)
    for parameter in model.parameters():
        gradients.leave_gradients_of(parameter)


def _has_offloaded_weights(model: nn.Module) -> bool:
    return any(is_offloaded(part) for part in tensors_in(model))


def _refuse_more_than_the_host_holds(model: nn.Module) -> None:
    parts = (part for part in tensors_in(model) if is_offloaded(part))
    memories = {weight.host for part in parts if (weight := weight_of(part)) and weight.host}
    if (nbytes := sum(each.nbytes for each in memories if not each.is_pinned)) > available_memory():
        raise MemoryError(
            f"restore needs {nbytes:,} bytes of RAM for the weights that are on disk, and "
            f"{available_memory():,} are available. Save the model as it is, or drop it"
        )


class _GiveHostTensors:
    """Version 1 of a pickled offloaded model names this hook of `state_dict`, which has nothing to do."""

    def __call__(self, *arguments: Any) -> None:
        pass


def _must_start_again(model: nn.Module, budget: Budget) -> bool:
    """A cache that Inductor has captured can be resized only with its weight at another address."""
    weights = (weight_of(part) for part in tensors_in(model) if is_offloaded(part))
    is_pinned_down = any(weight and weight.is_captured for weight in weights)
    return not is_pinned_down and any(cache.is_captured for cache in budget.caches)


def _bytes_or_share(value: Any, name: str, whole: Any) -> int | None:
    if value is None:
        return None
    if (share := share_in(value, name)) is not None:
        return int(share * whole())
    if isinstance(value, float) and value == 1:
        raise ValueError(f'{name} of 1.0 could be one byte or all the memory: write "100%" for the latter')
    return byte_count(value, name)


def _bytes_on(gpu: torch.device, model: nn.Module) -> int:
    """What the model takes of the GPU's own memory."""
    kept = (entry.stored or entry for entry in entries_of(model, gpu, 0))
    return sum(each.nbytes for each in kept if not getattr(each, "host", None))


def _refuse_what_cannot_move(model: nn.Module) -> None:
    refuse_sharded(model)
    for path, module in model.named_modules():
        where = f"the module {path}" if path else "the model"
        if hasattr(module, "_hf_hook"):
            raise ValueError(f"{where} has accelerate's hooks. Load it with no device_map, or remove them")
        if "group_offloading" in getattr(getattr(module, "_diffusers_hook", None), "hooks", ()):
            raise ValueError(f"{where} has diffusers' group offloading. Use that or fxpasses.offload")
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
