"""Deep copies and pickles of offloaded tensors, neither of which takes memory on the GPU."""

import copy
import weakref
from typing import Any

import torch
from torch import nn

from fxpasses.runtime import access, moves
from fxpasses.runtime.block import Block, block_of
from fxpasses.runtime.budget import Role
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.torch_storages import bytes_of, with_flags_of

from .torch_identity import OWN_ATTRIBUTES, gain_class, plain_alias, plain_class_of

_LOCATION = "_fxpasses_location"
# Gives the CPU storage that stands for each block in a pickle that is being written.
_saved_as: weakref.WeakKeyDictionary[Block, weakref.ref[torch.UntypedStorage]] = weakref.WeakKeyDictionary()


def as_plain(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns what the tensor would be if it were not offloaded and held `data`."""
    is_parameter = isinstance(tensor, nn.Parameter)
    result = nn.Parameter(data, tensor.requires_grad) if is_parameter else _classed_as(tensor, data.detach())
    vars(result).update(_users_attributes(tensor))
    return result.requires_grad_(tensor.requires_grad)


def _classed_as(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return data if (kind := plain_class_of(tensor)) is torch.Tensor else data.as_subclass(kind)


def _users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def _whole(block: Block) -> torch.Tensor:
    return access.host_values(bytes_of(block.inner, block.store.device), block)


def deep_copy(tensor: Any, memo: dict[Any, Any]) -> torch.Tensor:
    """As torch's does, it keeps the sharing of memory among tensors, and gives a parameter its own."""
    block, is_parameter = block_of(tensor), isinstance(tensor, nn.Parameter)
    if not tensor.is_leaf:
        return torch.Tensor.__deepcopy__(tensor, memo)  # for torch's own error

    def on_the_host(values: torch.Tensor, block: Block) -> torch.Tensor:
        offloader = block.budget.offloader()
        budget = copy.deepcopy(offloader, memo).budget if offloader else block.budget
        with block.device.lock:
            return moves.from_the_cpu(values, block.device, budget, Role.COPY, Home("pinned"))

    if block is None or not tensor.numel():
        data = copy.deepcopy(plain_alias(tensor), memo)
    elif is_parameter:
        data = gain_class(on_the_host(access.host_values(tensor, block), block))
    else:
        if block not in memo:
            memo[block] = on_the_host(_whole(block), block)
        data = gain_class(block_of(memo[block]).view(tensor))  # type: ignore[union-attr]
    if is_parameter:
        return nn.Parameter(data, tensor.requires_grad)
    data = _classed_as(tensor, data)
    data.requires_grad_(tensor.requires_grad).grad = copy.deepcopy(tensor.grad, memo)
    vars(data).update(copy.deepcopy(_users_attributes(tensor), memo))
    return data


def for_saving(tensor: Any) -> torch.Tensor:
    """Returns a plain tensor on the CPU, which loads without fxpasses.

    A weight or an optimizer's state also loads on the CPU, since together they would not fit on the GPU.
    Any other loads on its device, as a tensor that is not offloaded does.
    """
    if (block := block_of(tensor)) is None:
        return as_plain(tensor, plain_alias(tensor))
    storage = _saved_storage(block)
    is_of_the_model = block.role is Role.WEIGHT or block.usage.name or isinstance(tensor, nn.Parameter)
    if not (is_of_the_model or (block.role is Role.STATE and tensor.dim())):
        setattr(storage, _LOCATION, str(tensor.device))
    data = torch.empty(0, dtype=tensor.dtype, device="cpu")
    data.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return as_plain(tensor, with_flags_of(tensor, data))


def location_of(storage: Any) -> str | None:
    """Returns the device on which a storage of `for_saving` is to load, if that is not the CPU."""
    return getattr(storage, _LOCATION, None)


def _saved_storage(block: Block) -> torch.UntypedStorage:
    """The same one for all the views in one file, so that tied weights are written once and stay tied."""
    values, storage = _whole(block), _saved_as[block]() if block in _saved_as else None
    if storage is None or storage.is_shared() or storage.nbytes() != values.nbytes:
        # Never our own storage object, whose memory multiprocessing would swap for other memory.
        storage = torch.from_numpy(values.numpy()).untyped_storage()
        _saved_as[block] = weakref.ref(storage)
    elif storage.data_ptr() != values.data_ptr():
        bytes_of(storage, values.device).copy_(values)
    return storage


def for_another_process(tensor: Any) -> Any:
    """The other process gets a copy, where a GPU's tensor would be shared with it."""
    if tensor.requires_grad:
        raise RuntimeError(
            "a trainable offloaded weight cannot be shared with another process: call offload in each process"
        )
    return tensor.__reduce_ex__(2)
