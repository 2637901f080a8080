"""What fxpasses knows of diffusers: its hooks, its models' constructors, and its parameter for GGUF files.

That parameter's class turns the result of every call into one of its kind, so ours cannot inherit from it.
diffusers knows such a weight by its class's name and by the members that are given here.
"""

import functools
import sys
import weakref
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fxpasses.offloading.tensor.torch_dispatch import reading
from fxpasses.offloading.tensor.torch_identity import CLASS_RULES, making_data_for, set_data, unwrapped
from fxpasses.offloading.tensor.torch_tensor import OffloadedTensor

from .patching import wrap

_NAME = "GGUFParameter"
_GROUP_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")
# Of the layers that are being called under layerwise casting: each weight, with its data in between calls.
_stored_weights: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def _registries(model: nn.Module) -> list[Any]:
    return [vars(each)["_diffusers_hook"] for each in model.modules() if "_diffusers_hook" in vars(each)]


def bring_back_weights(model: nn.Module) -> None:
    """Maps the files of groups that are offloaded to the disk, whose tensors hold no values between calls."""
    hooks = filter(None, (each.get_hook(_GROUP_HOOKS[0]) for each in _registries(model)))
    for group in {hook.group for hook in hooks}:
        if group.stream is not None:
            group.stream.synchronize()
        if group.offload_to_disk_path:
            for key, values in safetensors.torch.load_file(group.safetensors_file_path).items():
                group.key_to_tensor[key].data = values


def remove_group_offloading(model: nn.Module) -> None:
    for registry in _registries(model):
        for name in _GROUP_HOOKS:
            registry.remove_hook(name, recurse=False)


def forget_placement_of_a_pipeline(given: Any) -> None:
    """From these a pipeline puts accelerate's hooks back after each call, and refuses `to`."""
    if isinstance(
        given, getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    ):
        vars(given).pop("_all_hooks", None)
        vars(given).pop("hf_device_map", None)


def is_model(module: nn.Module) -> bool:
    """If the program has not imported the library, no model is one of its."""
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))


def rename_older_keys(model: Any, state: dict[str, torch.Tensor]) -> None:
    getattr(model, "_fix_state_dict_keys_on_load", lambda state: None)(state)


def twin_without_weights(model: Any) -> nn.Module:
    """Builds the model again for what no checkpoint holds, such as a table of positions."""
    # diffusers lists the arguments that were given by position among those to leave at their defaults.
    config = {key: value for key, value in model.config.items() if key != "_use_default_values"}

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.random.fork_rng([]), nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        return type(model).from_config(config)


def watch() -> None:
    wrap("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook.pre_forward", _cast_for_one_call)
    wrap("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook.post_forward", _cast_back)


def follow_layerwise_casting(model: nn.Module) -> None:
    """A registry keeps the methods that its hooks had before `watch` wrapped them."""
    for registry in _registries(model):
        if hook := registry.get_hook("layerwise_casting"):
            calls = registry._fn_refs[registry._hook_order.index("layerwise_casting")]
            calls.pre_forward, calls.post_forward = hook.pre_forward, hook.post_forward


def _cast_for_one_call(pre_forward: Any, hook: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A linear layer writes to no weight, so casting it back would only send the same bytes down again."""
    is_plain = (
        type(module) is nn.Linear
        and not torch.compiler.is_compiling()
        and len(vars(module)["_diffusers_hook"].hooks) == 1
    )
    is_plain = is_plain and all(each.dtype == hook.storage_dtype for each in module.parameters())
    if not (is_plain and type(module.weight) is OffloadedTensor) or torch.is_grad_enabled():
        # After an error, the call before may have left some.
        if not torch.compiler.is_compiling():
            _stored_weights.pop(module, None)
        return pre_forward(hook, module, *args, **kwargs)
    stored = _stored_weights[module] = [(each, each.data) for each in module.parameters()]
    for weight, values in stored:
        with making_data_for(weight):
            set_data(weight, reading(lambda each: each.to(hook.compute_dtype, copy=True), [values]))
    return args, kwargs


def _cast_back(post_forward: Any, hook: Any, module: nn.Module, output: Any) -> Any:
    if torch.compiler.is_compiling() or (stored := _stored_weights.pop(module, None)) is None:
        return post_forward(hook, module, output)
    for weight, values in stored:
        set_data(weight, unwrapped(values))
    return output


def _class_for_gguf(tensor: Any) -> type | None:
    is_gguf = type(tensor).__name__ == _NAME and hasattr(tensor, "as_tensor")
    return _offloaded_class(tensor.__class__, tensor.quant_type) if is_gguf else None


@functools.cache
def _offloaded_class(plain_class: type, quant_type: Any) -> type:
    """One for each quantization, which a compiled graph then guards on and finds on its traced tensors."""

    def as_tensor(self: torch.Tensor) -> torch.Tensor:
        return self.detach()

    def unflatten(inner: dict[str, torch.Tensor], context: Any, *layout: Any) -> torch.Tensor:
        tensor = OffloadedTensor.__tensor_unflatten__(inner, context, *layout)
        tensor.__class__ = made
        return tensor

    members = {"plain_class": plain_class, "quant_type": quant_type, "as_tensor": as_tensor}
    made = type(_NAME, (OffloadedTensor,), members | {"__tensor_unflatten__": staticmethod(unflatten)})
    return made


CLASS_RULES.insert(0, _class_for_gguf)
