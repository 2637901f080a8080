"""Counts against the budget the tensors that a program makes of its weights, or puts in their place."""

import torch

from fxpasses.runtime.block import Block, block_of
from fxpasses.runtime.budget import LEAST_BYTES, Budget, Role
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import Device
from fxpasses.runtime.torch_storages import storage_of

from .companions import with_companions
from .torch_identity import gain_class, is_offloaded, is_ordinary


def can_adopt(tensor: torch.Tensor, device: Device, least_bytes: int = LEAST_BYTES) -> bool:
    """Whether it is a tensor on the device that has no block, and is worth one."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device != device.torch_device:
        return False
    is_worth_it = storage_of(tensor).nbytes() >= least_bytes and block_of(tensor) is None
    return is_worth_it and not device.driver.is_capturing()


def adopt_result(result: torch.Tensor, source: Block, *, is_a_step: bool = False) -> torch.Tensor:
    """Counts what an op has just made of the source as a copy, which gains our class. Older ones make room.

    If it `is_a_step` of some computation on the source, the other steps of that stay.
    """
    if type(result) is torch.Tensor and can_adopt(result, source.device):
        adopt_new(result, source.device, source.budget, source, is_a_step=is_a_step)
    return result


def adopt_new(
    tensor: torch.Tensor,
    device: Device,
    budget: Budget,
    source: Block | None = None,
    *,
    is_a_step: bool = False,
) -> None:
    """Counts as a copy a plain tensor that the current stream has just made, and gives it our class."""
    with device.lock:
        block = Block.adopt(storage_of(tensor), device, budget, Role.COPY, is_new=True)
        cache_of(device).add_copy(block, source, is_a_step=is_a_step)
    gain_class(tensor)


def adopt(tensor: torch.Tensor, device: Device, budget: Budget) -> None:
    """Counts a tensor of the program's as a copy until the next plan, for a model in which it is a weight."""
    if is_ordinary(tensor) and can_adopt(tensor, device):
        with device.lock:
            block = Block.adopt(storage_of(gain_class(tensor)), device, budget, Role.COPY)
            cache_of(device).add_copy(block)


def arm(tensor: torch.Tensor, device: Device, budget: Budget) -> None:
    """Gives a weight that has just come a block, so that any later request for its address is seen."""
    for part in () if torch.nn.parameter.is_lazy(tensor) else with_companions(tensor):
        if is_ordinary(part) and can_adopt(part, device, least_bytes=1):
            with device.lock:
                Block.adopt(storage_of(part), device, budget, Role.WEIGHT)


def replace(old: Block, tensor: torch.Tensor) -> None:
    """For a tensor that was over the old block, and has been given other memory."""
    adopt(tensor, old.device, old.budget)
    if old.usage.name:
        arm(tensor, old.device, old.budget)
    hand_over(old, tensor)


def hand_over(old: Block, tensor: torch.Tensor) -> None:
    """If the old block is a weight's, notes that the tensor is that weight from now on."""
    if old.usage.name:
        old.budget.outdate(f"{old.name} has been replaced")
        if (new := block_of(tensor)) and new.budget is old.budget and not new.usage.name:
            new.succeed(old)


def keep_on_the_gpu(gradient: torch.Tensor, weight: Block) -> None:
    """Counts a gradient that the program has given, whose address it may have taken before."""
    if is_ordinary(gradient) and not is_offloaded(gradient) and can_adopt(gradient, weight.device, 1):
        with weight.device.lock:
            Block.adopt(storage_of(gradient), weight.device, weight.budget, Role.GRADIENT).give_out()


def empty_on_the_host(layout: torch.Tensor, device: Device, budget: Budget, role: Role) -> torch.Tensor:
    """Makes an offloaded tensor laid out as the dense one given, which the current stream may fill."""
    with device.lock:
        store = device.runtime.host.new_store_for(device.current_stream(), layout.nbytes)
        return gain_class(Block.over(store, device, budget, role, layout))


def empty_in_the_budget(layout: torch.Tensor, device: Device, budget: Budget, role: Role) -> torch.Tensor:
    """Makes a plain tensor on the GPU if the budget has room for it, and else one in host memory."""
    if not budget.has_room_for(layout.nbytes):
        return empty_on_the_host(layout, device, budget, role)
    count(tensor := torch.empty_like(layout, device=device.torch_device), device, budget, role)
    return tensor


def count(tensor: torch.Tensor, device: Device, budget: Budget, role: Role) -> Block | None:
    """Counts a gradient or an optimizer's tensor where it is, for as long as it lives."""
    with device.lock:
        if (
            (block := block_of(tensor)) is None
            and storage_of(tensor).nbytes()
            and tensor.device == device.torch_device
        ):
            block = Block.adopt(storage_of(tensor), device, budget, role)
        elif block and block.role is Role.COPY:
            block.assign(block.budget, role)
    return block
