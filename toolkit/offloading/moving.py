"""Moves a storage between the GPU's memory and the host's, with all the tensors that are views of it.

`kind` is always the class of offloaded tensors, which itself calls on this module.
"""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from fxpasses.runtime import weight_access
from fxpasses.runtime.extensions import has_torch_extension
from fxpasses.runtime.host_memory import HostMemory
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.read_ahead import DiskMemory
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import bytes_of, is_dense, tensor_count, view_of
from fxpasses.runtime.weights import LEAST_BYTES, Budget, Weight, WeightBudgetWarning, weight_in, weight_of

from .torch_identity import can_change_class, change_class, is_offloaded, making_data_for, set_data

_PARKED = "_fxpasses_parked"


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Unlike `untyped_storage`, this does not count as taking an offloaded tensor's address."""
    return torch.Tensor.untyped_storage(tensor)


def copied_to_the_host(
    tensor: torch.Tensor, device: torch.device, budget: Budget, *, may_pin: bool = True
) -> torch.Tensor:
    """What `tensor.to(device)` gives for a CPU tensor, but in host memory of our own."""
    pool, layout = pool_of(device), torch.empty_like(tensor, device="meta")
    pool.add(budget)
    if may_pin or (memory := parked_memory(tensor)) is None:
        memory = pool.runtime.new_memory(layout.nbytes, device, may_pin=may_pin)
        _fill(memory, tensor, layout)
    storage, _ = pool.storage_over(memory, budget)
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, layout.shape, layout.stride())


def _fill(memory: HostMemory, tensor: torch.Tensor, layout: torch.Tensor) -> None:
    if is_dense(tensor):
        memory.fill(tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8))
    else:
        memory.bytes.view(tensor.dtype).as_strided(layout.shape, layout.stride()).copy_(tensor.detach())


def parked_on_disk(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a CPU tensor that takes no RAM. If it is to be offloaded to the disk, it is there already."""
    layout = torch.empty_like(tensor, device="meta")
    _fill(memory := DiskMemory(layout.nbytes, pool_of(device).runtime.disk, None), tensor, layout)
    parked = torch.frombuffer(memory.pages, dtype=tensor.dtype, count=tensor.numel())
    setattr(storage_of(parked), _PARKED, memory)
    return parked.as_strided(layout.shape, layout.stride())


def parked_memory(tensor: torch.Tensor) -> HostMemory | None:
    return getattr(storage_of(tensor), _PARKED, None)


def empty_on_the_host(layout: torch.Tensor, device: torch.device, budget: Budget) -> torch.Tensor:
    """A plain tensor laid out as the dense one given, which the current stream may fill."""
    pool, caller = pool_of(device), torch.accelerator.current_stream(device.index)
    with pool.lock:
        storage, weight = pool.on_the_host(layout.nbytes, budget, may_reuse=True)
    assert weight.host
    weight.streams = {caller.stream_id: caller}
    for stream in weight.host.earlier_streams:
        caller.wait_stream(stream)
    return torch.empty(0, dtype=layout.dtype, device=device).set_(storage, 0, layout.shape, layout.stride())


def empty_in_the_budget(
    layout: torch.Tensor, device: torch.device, budget: Budget, kind: Any
) -> torch.Tensor:
    """A plain tensor on the GPU if the budget has room for it, and else an offloaded one in host memory."""
    if not budget.has_room_for(layout.nbytes):
        return kind.over(empty_on_the_host(layout, device, budget))
    budget.keep(tensor := torch.empty_like(layout, device=device))
    return tensor


def holders_of(weight: Weight, in_the_model: Iterable[torch.Tensor] = ()) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in (*in_the_model, *weight.views.values())}.values())


def can_move(weight: Weight, holders: list[torch.Tensor]) -> bool:
    """Only if these are all its views. One that stayed behind would no longer see the others' writes."""
    if weight.is_captured or not holders:
        return False
    known = sum(1 + ("plain" in vars(tensor)) for tensor in holders)
    can_all_change = all(is_offloaded(tensor) or can_change_class(tensor) for tensor in holders)
    return can_all_change and tensor_count(storage_of(holders[0])) == known


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether every use of the tensor's memory will come past us, so that work on it may stay unfinished."""
    weight = weight_of(tensor) if is_offloaded(tensor) else None
    if weight is None or not weight.is_trusted or not _do_fences_hold(tensor.device):
        return False
    return can_move(weight, holders_of(weight, [tensor]))


def _do_fences_hold(device: torch.device) -> bool:
    return not (pool_of(device).has_captured or has_torch_extension())


def move(weight: Weight, holders: list[torch.Tensor], kind: type, *, may_pin: bool = True) -> Weight:
    """Moves it to the side where it is not, and gives what it is there."""
    device = holders[0].device
    stream = weight_access.use(weight, device, only_reads=True)
    source = bytes_of(storage_of(holders[0]), device)
    is_of_this_stream = weight.streams is not None and weight.streams.keys() == {stream.stream_id}
    if not is_of_this_stream:
        torch.accelerator.synchronize(device.index)
    if weight.host:
        storage = weight.host.uploaded(device).untyped_storage()
        stream.synchronize()
        Weight(storage, weight.budget)
    else:
        # Autocast keeps a cast of every trained weight, and forward should not wait for each to leave.
        is_beside = is_of_this_stream and weight.budget.workspace > 0 and _do_fences_hold(device)
        copy = weight_access.downloaded(source, weight.budget, is_beside=is_beside, may_pin=may_pin)
        storage = copy.untyped_storage()
        moved = weight_in(storage)
        assert moved
        if is_of_this_stream:
            moved.landing = moved.landing or stream.record_event()
        else:
            stream.synchronize()
    return rebind(weight, holders, kind, storage)


def move_within_the_host(weight: Weight, holders: list[torch.Tensor], kind: type, *, may_pin: bool) -> Weight:
    """To plain memory that is pinned or on disk, from any other of the host's."""
    assert weight.host
    pool = pool_of(device := holders[0].device)
    weight_access.use(weight, device, only_reads=True)
    torch.accelerator.synchronize(device.index)
    memory = pool.runtime.new_memory(weight.nbytes, device, may_pin=may_pin)
    weight.host.copy_to(memory)
    return rebind(weight, holders, kind, pool.storage_over(memory, weight.budget)[0])


def rebind(weight: Weight, holders: list[torch.Tensor], kind: type, storage: torch.UntypedStorage) -> Weight:
    """Makes the holders views of another storage, which has the weight's values. Gives that one's weight."""
    moved = weight_in(storage)
    assert moved
    moved.is_read_by_a_matmul, moved.why_plain = weight.is_read_by_a_matmul, weight.why_plain
    moved.expert_count, moved.whole_reads = weight.expert_count, weight.whole_reads
    for tensor in holders:
        with making_data_for(tensor):
            data = view_of(storage, tensor)
        if is_offloaded(tensor):
            set_data(tensor, data)
        else:
            change_class(tensor, kind, data)
    return moved


def adopt(tensor: torch.Tensor, budget: Budget, kind: type, *, is_new: bool = False) -> None:
    """Counts a plain tensor on the GPU against the budget, until the next placement. Older ones make room.

    `is_new` says that the current stream has just made it.
    """
    storage = storage_of(tensor)
    if weight_of(tensor) or storage.nbytes() < LEAST_BYTES or is_capturing(tensor.device):
        return
    weight = Weight(storage, budget)
    if is_new:
        stream = torch.accelerator.current_stream(tensor.device.index)
        weight.streams = {stream.stream_id: stream}
    with pool_of(tensor.device).lock:
        _make_room(weight.nbytes, budget, kind)
        budget.unplaced.append(weakref.ref(weight))


def keep_or_move(tensor: torch.Tensor, budget: Budget, kind: type) -> None:
    """Counts a gradient or an optimizer's tensor against the budget, or with no room moves it to the host."""
    weight = weight_of(tensor)
    if weight and (weight.host or weight.name):
        return
    is_counted = weight is not None and weight.is_kept
    nbytes = storage_of(tensor).nbytes()
    if nbytes >= LEAST_BYTES and budget.free_bytes < (0 if is_counted else nbytes):
        weight = weight or Weight(storage_of(tensor), budget)
        if can_move(weight, holders := holders_of(weight, [tensor])):
            move(weight, holders, kind)
            return
    budget.keep(tensor)


def _make_room(nbytes: int, budget: Budget, kind: type) -> None:
    room = budget.room_for_copies - nbytes
    waiting = [
        weight for each in budget.unplaced if (weight := each()) and not (weight.name or weight.is_kept)
    ]
    room -= sum(weight.nbytes for weight in waiting)
    while waiting and room < 0:
        room += (oldest := waiting.pop(0)).nbytes
        if not oldest.is_exposed and (holders := _all_holders(oldest)):
            move(oldest, holders, kind)
    budget.unplaced.clear()
    budget.unplaced.extend(map(weakref.ref, waiting))


def _all_holders(weight: Weight) -> list[torch.Tensor] | None:
    if can_move(weight, holders := holders_of(weight)):
        return holders
    in_the_models = (tensor for keeper in weight.budget.keepers for tensor in keeper.tensors_over(weight))
    holders = holders_of(weight, in_the_models)
    return holders if can_move(weight, holders) else None


def bring_to_the_gpu(tensor: torch.Tensor, kind: type, reason: str) -> Weight:
    """For what host memory cannot serve. The model's next call sends a weight back."""
    weight = weight_of(tensor)
    assert weight
    if not (holders := _all_holders(weight)):
        raise RuntimeError(
            f"{reason}, and {weight.name or 'this tensor'} cannot move to the GPU while a CUDA graph "
            "or a tensor from outside the model refers to it"
        )
    warnings.warn(
        f"{reason}, so it is moved to the GPU, outside the budget", WeightBudgetWarning, stacklevel=1
    )
    return move(weight, holders, kind)
