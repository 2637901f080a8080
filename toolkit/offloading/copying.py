"""Deep copies and pickles of offloaded tensors, neither of which takes memory on the GPU."""

import copy
import weakref
from typing import Any

import torch
from torch import nn

from fxpasses.runtime import weight_access
from fxpasses.runtime.torch_storages import bytes_of, view_of, with_flags_of
from fxpasses.runtime.weights import Weight, weight_of

from .moving import copied_to_the_host, storage_of
from .torch_identity import OWN_ATTRIBUTES


def as_plain(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """What the tensor would be if it were not offloaded and held `data`."""
    is_parameter = isinstance(tensor, nn.Parameter)
    result = nn.Parameter(data, tensor.requires_grad) if is_parameter else data.detach()
    vars(result).update(_users_attributes(tensor))
    return result.requires_grad_(tensor.requires_grad)


def _users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def deep_copy(tensor: Any, memo: dict[Any, Any]) -> torch.Tensor:
    """As torch's does, it keeps the sharing of memory among tensors, and gives a parameter its own."""
    weight, plain, is_parameter = weight_of(tensor), tensor.plain, isinstance(tensor, nn.Parameter)
    if not tensor.is_leaf:
        return torch.Tensor.__deepcopy__(tensor, memo)  # for torch's own error
    if weight is None or not tensor.numel():
        data = copy.deepcopy(plain, memo)
    elif is_parameter:
        values = weight_access.host_values(plain, weight)
        data = tensor.over(copied_to_the_host(values, plain.device, copy.deepcopy(weight.budget, memo)))
    else:
        if weight not in memo:
            values = weight_access.host_values(bytes_of(storage_of(plain), plain.device), weight)
            whole = copied_to_the_host(values, plain.device, copy.deepcopy(weight.budget, memo))
            memo[weight] = whole.untyped_storage()
        data = tensor.over(view_of(memo[weight], plain))
    if is_parameter:
        return nn.Parameter(data, tensor.requires_grad)
    data.requires_grad_(tensor.requires_grad).grad = copy.deepcopy(tensor.grad, memo)
    vars(data).update(copy.deepcopy(_users_attributes(tensor), memo))
    return data


def for_saving(tensor: Any) -> torch.Tensor:
    """A plain tensor on the CPU, which loads without fxpasses and without room on a GPU."""
    weight, plain = weight_of(tensor), tensor.plain
    if weight is None:
        return as_plain(tensor, plain)
    if weight.is_kept and not plain.dim():
        # Such as a fused optimizer's count of steps, which must load on the GPU.
        weight_access.use(weight, plain.device)
        return as_plain(tensor, plain.clone())
    storage = _saved_storage(weight, bytes_of(storage_of(plain), plain.device))
    data = torch.empty(0, dtype=plain.dtype, device="cpu")
    data.set_(storage, plain.storage_offset(), plain.shape, plain.stride())
    return as_plain(tensor, with_flags_of(plain, data))


def _saved_storage(weight: Weight, whole: torch.Tensor) -> torch.UntypedStorage:
    """The same one for all the views in one file, so that tied weights are written once and stay tied."""
    values, storage = weight_access.host_values(whole, weight), weight.saved_as()
    if storage is None or storage.is_shared() or storage.nbytes() != values.nbytes:
        # Never our own storage object, whose memory multiprocessing would swap for other memory.
        storage = torch.from_numpy(values.numpy()).untyped_storage()
        weight.saved_as = weakref.ref(storage)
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
