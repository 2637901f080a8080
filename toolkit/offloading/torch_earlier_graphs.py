"""Protects the CUDA graphs that were captured before `offload` met a model that is on the GPU already."""

import gc
import sys

import torch

from fxpasses.runtime.block import Block
from fxpasses.runtime.budget import Budget, Role
from fxpasses.runtime.device import Device
from fxpasses.runtime.torch_storages import storage_of

from .tensor.copies import can_adopt
from .tensor.torch_identity import is_ordinary

_GENERAL_POOL = (0, 0)


def keep_what_graphs_may_hold(tensors: list[torch.Tensor], device: Device, budget: Budget) -> None:
    """Nothing tells which weights such a graph reads, so while one lives they all stay where they are."""
    unwatched = [each for each in tensors if is_ordinary(each) and can_adopt(each, device, 1)]
    if not (unwatched and device.driver.is_real and _graph_pools(device)):
        return
    # The allocator keeps a dead graph's pool until it is asked for it.
    gc.collect()
    device.driver.empty_cache()
    with device.lock:
        for tensor in unwatched if _graph_pools(device) else ():
            if can_adopt(tensor, device, 1):
                Block.adopt(storage_of(tensor), device, budget, Role.WEIGHT).give_out()


def _graph_pools(device: Device) -> set[tuple[int, int]]:
    """Leaves out Inductor's, which captures again when a weight has moved."""
    index = device.torch_device.index
    pools = {
        tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot() if each["device"] == index
    }
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and trees.get_manager(index, create_if_none_exists=False)
    others = pools - {_GENERAL_POOL, manager and manager.cuda_graphs_thread_pool}
    return {each for each in others if _has_a_user(each, index)}


def _has_a_user(pool: tuple[int, int], index: int) -> bool:
    """A dead graph's pool lasts while cuBLAS has a workspace in it. The allocator then refuses to lend it."""
    try:
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    except RuntimeError as error:
        return "use_count" not in str(error)
    torch._C._cuda_endAllocateToPool(index, pool)
    torch._C._cuda_releasePool(index, pool)
    return True
