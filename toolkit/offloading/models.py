"""`offload` and `restore`."""

from typing import Any, TypeVar

import torch
from torch import nn

from fxpasses.devices import device_named, with_index
from fxpasses.passes.infra.options import byte_count, share_in
from fxpasses.runtime.memory_limits import total_memory
from fxpasses.runtime.placement import Kind
from fxpasses.runtime.weights import Budget, weight_of

from . import gradients, optimizer_state
from .inventory import entries_of, refuse_a_budget_too_small, refuse_sharded, slots_of
from .keeper import Keeper, default_limit, keeper_of
from .torch_identity import is_offloaded
from .torch_subclasses import parts_of
from .torch_tensor import OffloadedTensor

Model = TypeVar("Model", bound=nn.Module)


def offload(
    model: Model,
    max_weight_bytes: int | float | str | None = None,
    max_pinned_bytes: int | float | str | None = None,
    device: torch.device | str | int = "cuda",
) -> Model:
    """Does what `model.to(device)` does, but keeps the weights that pass a budget in host memory.

    The model then gives the same values as on the GPU, compiled or not. It is changed in place, and returned.

    Args:
        model: Any module.
        max_weight_bytes: The GPU memory that its weights may take, with their gradients and optimizer
            state, such as `"12GiB"` or `1.5e9`. A share, such as `"50%"` or `0.5`, is one of the GPU's
            memory. By default, 70% of what is free.
        max_pinned_bytes: The host memory that all offloaded models together may pin, or a share of the
            machine's. Weights past it upload more slowly. By default it follows what is available.
        device: The GPU to run on.
    """
    _refuse_what_is_no_module(model, "offload")
    _refuse_what_cannot_move(model)
    pin_limit = _bytes_or_share(max_pinned_bytes, "max_pinned_bytes", total_memory)
    gpu = _gpu_named(device)
    limit = _bytes_or_share(max_weight_bytes, "max_weight_bytes", lambda: torch.cuda.mem_get_info(gpu)[1])
    limit = default_limit(gpu, _bytes_on(gpu, model)) if limit is None else limit
    refuse_a_budget_too_small(entries_of(model, gpu, limit, with_cpu=True), limit)

    earlier, devices = (
        keeper_of(model),
        {part.device for slot in slots_of(model) for part in parts_of(slot.tensor)},
    )
    if devices - {gpu, torch.device("cpu")} or (
        earlier and _must_start_again(model, earlier.budget, pin_limit)
    ):
        nn.Module.cpu(model)
    keeper = Keeper(model, Budget(limit, pin_limit), gpu)
    try:
        keeper.attach(model)
        if gpu in devices:
            keeper.place(takes_over=True)
        nn.Module.cuda(model, gpu)
        if keeper.budget.is_tight:
            optimizer_state.watch_those_made_before(OffloadedTensor)
    except BaseException:
        if gpu not in devices:
            restore(model)
        raise
    return model


def restore(model: Model) -> Model:
    """Undoes `offload`, and returns the model as a plain one on the CPU.

    Args:
        model: An offloaded module. Any other stays as it is.
    """
    _refuse_what_is_no_module(model, "restore")
    is_touched = any(is_offloaded(part) for slot in slots_of(model) for part in parts_of(slot.tensor))
    if is_touched or any(map(keeper_of, model.modules())):
        nn.Module.cpu(model)
        Keeper.detach(model)
        for parameter in model.parameters():
            gradients.leave_gradients_of(parameter)
    return model


class _GiveHostTensors:
    """Version 1 of a pickled offloaded model names this hook of `state_dict`, which has nothing to do."""

    def __call__(self, *arguments: Any) -> None:
        pass


def _must_start_again(model: nn.Module, budget: Budget, pin_limit: int | None) -> bool:
    """A cache that Inductor has captured can be resized only with its weight at another address."""
    weights = (
        weight_of(part) for slot in slots_of(model) for part in parts_of(slot.tensor) if is_offloaded(part)
    )
    is_pinned_down = any(weight and weight.is_captured for weight in weights)
    return budget.pin_limit != pin_limit or (not is_pinned_down and any(c.is_captured for c in budget.caches))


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
    weights = (
        (each, None if each.kind is Kind.FIXED else weight_of(each.tensors[0]))
        for each in entries_of(model, gpu, 0)
    )
    return sum(entry.nbytes for entry, weight in weights if not (weight and weight.host))


def _refuse_what_is_no_module(model: Any, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function} takes an nn.Module, such as a pipeline's unet, not a {type(model).__name__}"
        )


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
    for slot in slots_of(model):
        if any(part.is_meta for part in parts_of(slot.tensor)):
            raise ValueError(f"{slot.full_name} is on the meta device, so it has no values to offload")


def _gpu_named(device: torch.device | str | int) -> torch.device:
    if (named := device_named(device)).type != "cuda":
        raise ValueError(f"device must be the GPU that the model is to run on, not {device!r}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "offload needs a CUDA device. With none, run the program under `fxpasses simulate`"
        )
    return with_index(named)
