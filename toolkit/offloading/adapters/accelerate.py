"""What fxpasses knows of accelerate: the hooks with which it places a model's weights, and where those wait.

Its own `remove_hook_from_module` leaves a weight that was loaded as offloaded on the meta device.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef


def _hooks_in(hook: Any) -> list[Any]:
    from accelerate.hooks import SequentialHook

    is_a_sequence = isinstance(hook, SequentialHook)
    return [each for member in hook.hooks for each in _hooks_in(member)] if is_a_sequence else [hook]


def _hooked(model: nn.Module) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Yields each module that has hooks, with those. Any other model needs no accelerate."""
    return ((each, _hooks_in(each._hf_hook)) for each in model.modules() if "_hf_hook" in vars(each))


def _absent_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor, Any]]:
    """Yields the module, the name and the meta tensor of each, and the hook that has its values."""
    for module, hooks in _hooked(model):
        for hook in (each for each in hooks if getattr(each, "weights_map", None) is not None):
            recurse = {"recurse": hook.place_submodules, "remove_duplicate": False}
            for name, tensor in [*module.named_parameters(**recurse), *module.named_buffers(**recurse)]:
                if tensor.is_meta:
                    yield module, name, tensor, hook


def bring_back_weights(model: nn.Module, park: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Gives each weight that a hook holds its values on the CPU. The hooks still work afterwards."""
    # Tied weights are one meta tensor until the first call, and in RAM they share their values for good.
    made: dict[object, torch.Tensor] = {}
    for module, name, old, hook in list(_absent_weights(model)):
        if type(old) not in (torch.Tensor, nn.Parameter):
            _bring_back_quantized(module, name, hook)
            continue
        stored = hook.weights_map[name]
        keys = id(old), (StorageWeakRef(stored.untyped_storage()), *_layout(stored))
        if (new := made.get(keys[0], made.get(keys[1]))) is None:
            new = park(stored.detach().to("cpu", old.dtype))
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        made |= dict.fromkeys(keys, new)
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, new)


def _bring_back_quantized(module: nn.Module, name: str, hook: Any) -> None:
    """Has accelerate make the weight as it does for a call, and then sends that to the CPU."""
    from accelerate.utils import set_module_tensor_to_device

    values, (path, _, attribute) = hook.weights_map, name.rpartition(".")
    # bitsandbytes keeps the scales of 8 bits under this name.
    scales = name.removesuffix("weight") + "SCB"
    statistics = values[scales] if values[name].dtype == torch.int8 and scales in values else None
    set_module_tensor_to_device(module, name, hook.execution_device, values[name], fp16_statistics=statistics)
    weight = getattr(owner := module.get_submodule(path), attribute)
    moved = weight.to("cpu")
    is_ready = attribute in owner._buffers or isinstance(moved, nn.Parameter)
    setattr(owner, attribute, moved if is_ready else nn.Parameter(moved, weight.requires_grad))


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def remove_placement(model: nn.Module) -> None:
    """Removes the hooks that move tensors, and the device map, from which PEFT would put those back."""
    for module, hooks in list(_hooked(model)):
        _remove_placing_hooks(module, hooks)
    for module in model.modules():
        # It wraps `to` and `cuda`, to refuse them.
        wrappers = [name for name in ("to", "cuda") if _is_accelerates(vars(module).get(name))]
        for name in ("hf_device_map", *wrappers):
            vars(module).pop(name, None)


def _is_accelerates(function: Any) -> bool:
    """Goes by the code, since a wrapper takes the names of what it wraps."""
    scope = getattr(getattr(function, "func", function), "__globals__", {})
    return str(scope.get("__name__")).startswith("accelerate.")


def _remove_placing_hooks(module: Any, hooks: list[Any]) -> None:
    from accelerate.hooks import (
        AlignDevicesHook,
        CpuOffload,
        ModelHook,
        SequentialHook,
        remove_hook_from_module,
    )

    others = [each for each in hooks if not isinstance(each, (AlignDevicesHook, CpuOffload))]
    if others != hooks:
        module._hf_hook = SequentialHook(*others) if others else ModelHook()
        # Where another library has wrapped `forward` since, its wrapper would go too.
        if not others and _is_accelerates(module.forward):
            remove_hook_from_module(module)
