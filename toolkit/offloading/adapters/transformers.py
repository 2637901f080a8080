"""What fxpasses knows of transformers: its pipelines, its tied weights, and how it loads a checkpoint."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


class Converted(NamedTuple):
    # Under the model's own names, for `load_state_dict`.
    state: Tensors
    # Gives a twin of the model with the buffers that no checkpoint holds, and with its weights tied.
    finished_twin: Callable[[], nn.Module]


def is_pipeline(given: Any) -> bool:
    return any(kind.__module__ == "transformers.pipelines.base" for kind in type(given).__mro__)


def is_model(module: nn.Module) -> bool:
    """If the program has not imported the library, no model is one of its."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def tie_again(model: Any, modules: Collection[nn.Module]) -> None:
    """Ties the weights of these modules that were tied when the model was loaded."""
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        path, _, attribute = name.rpartition(".")
        # An adapter's wrapper changes the names.
        with contextlib.suppress(AttributeError):
            module, tied = model.get_submodule(path), model.get_parameter(source)
            own = model.get_parameter(name)
            if module in modules and not (own.is_meta or tied.is_meta) and torch.equal(own.cpu(), tied.cpu()):
                setattr(module, attribute, tied)


def load_generation_settings(model: Any, location: Path, undo: contextlib.ExitStack) -> None:
    """Reads them as `from_pretrained` does, unless the program has changed the model's own."""
    from transformers import GenerationConfig

    folder = location if location.is_dir() else location.parent
    is_stored = model.can_generate() and (folder / "generation_config.json").exists()
    if is_stored and model.generation_config == GenerationConfig.from_model_config(model.config):
        undo.callback(setattr, model, "generation_config", model.generation_config)
        model.generation_config = GenerationConfig.from_pretrained(folder)


def converted(
    model: Any, stored: Tensors, park: Callable[[torch.Tensor], torch.Tensor], location: str
) -> Converted:
    """Renames and fuses the stored tensors as `from_pretrained` would, by loading them into a twin.

    Each new weight passes through `park`. What the library does not know is left for the model's own hooks.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{location} is quantized. Call from_pretrained within fxpasses.offload_on_load()")
    twin = _twin_on_meta(model)
    settings = LoadStateDictConfig(
        pretrained_model_name_or_path=location,
        # With "disk" in the map it loads one weight at a time, where threads would read ahead without limit.
        device_map={"": "cpu", "no module": "disk"},
        dtype=twin.dtype,
        dtype_plan=twin._get_dtype_plan(twin.dtype),
        weight_mapping=get_model_conversion_mapping(twin),  # type: ignore[arg-type]
    )
    modules = set(twin.modules())

    def parked(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or module not in modules or (data := park(parameter)) is parameter:
            return None
        vars(replacement := nn.Parameter(data, parameter.requires_grad)).update(vars(parameter))
        return replacement

    extra = {name: each for name, each in stored.items() if name.endswith("_extra_state")}
    with nn.modules.module.register_module_parameter_registration_hook(parked):  # type: ignore[arg-type]
        weights = {name: each for name, each in stored.items() if name not in extra}
        outcome, _ = convert_and_load_state_dict_in_model(twin, weights, settings)
    for name, error in outcome.conversion_errors.items():
        raise ValueError(f"{name} cannot be made from the tensors in {location}: {error}")
    model._weight_conversions = twin._weight_conversions
    twin._adjust_missing_and_unexpected_keys(adjusted := copy.deepcopy(outcome))
    state = {
        name: each for name, each in twin.state_dict().items() if torch.is_tensor(each) and not each.is_meta
    }
    state = {name: each for name, each in state.items() if not name.endswith("_extra_state")} | extra
    state |= {name: stored[name] for name in adjusted.unexpected_keys & stored.keys()}
    # As stored, so that `load_state_dict` reports them.
    state |= {name: torch.empty(shape, device="meta") for name, shape, _ in outcome.mismatched_keys}
    for name, source in twin.all_tied_weights_keys.items():
        state |= {
            each: state[other]
            for each, other in [(name, source), (source, name)]
            if other in state and each not in state
        }

    @functools.cache
    def finished_twin() -> nn.Module:
        twin._finalize_model_loading(twin, settings, outcome)
        return twin

    ignored = outcome.missing_keys - adjusted.missing_keys - state.keys()
    return Converted(state | {name: finished_twin().state_dict()[name] for name in ignored}, finished_twin)


def _twin_on_meta(model: nn.Module) -> Any:
    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty_like(tensor, device="meta")
        return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

    twin = copy.deepcopy(model, {id(each): on_meta(each) for each in (*model.parameters(), *model.buffers())})
    for module in twin.modules():
        vars(module).pop("_is_hf_initialized", None)
    return twin
