"""Fills a model that was built on the meta device from a checkpoint, without holding it in RAM.

Each weight becomes a CPU tensor that maps the checkpoint, or, if it had to be converted, a file of ours.
`offload` then copies it as it does any other, after which nothing refers to the user's files.
"""

import copy
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.weights import LEAST_BYTES

from .checkpoint_files import mapped_tensors
from .inventory import slots_of
from .keeper import keeper_of
from .moving import parked_on_disk, storage_of
from .pipelines import models_in, size_of, together

Location = str | os.PathLike[str]
Checkpoint = Location | Sequence[Location | None]
Tensors = dict[str, torch.Tensor]
# Gives a tensor with the same values that takes no more RAM than may be spared.
Park = Callable[[torch.Tensor], torch.Tensor]
# Below this share of the limit on pinned memory, a model's converted weights may wait in RAM.
_SHARE_THAT_NEEDS_NO_DISK = 0.75
_NAMES_SHOWN = 3


@contextmanager
def filled_from(
    checkpoint: Checkpoint | None, given: Any, gpu: torch.device, pin_limit: int | None
) -> Iterator[None]:
    """If the block fails, the models have the tensors again that they had before."""
    with ExitStack() as undo:
        if checkpoint is not None:
            runtime, whole = pool_of(gpu).runtime, together(models_in(given, "offload").items())
            room = (runtime.measure_host() if pin_limit is None else pin_limit) - runtime.pins.nbytes
            is_ample = size_of(whole) <= _SHARE_THAT_NEEDS_NO_DISK * room
            for model, location in _paired(given, checkpoint):
                _fill(model, location, None if is_ample else gpu, undo)
        yield
        undo.pop_all()


def _paired(given: Any, checkpoint: Any) -> Iterator[tuple[nn.Module, Location]]:
    if isinstance(given, (list, tuple)):
        if not isinstance(checkpoint, (list, tuple)) or len(checkpoint) != len(given):
            raise ValueError(
                f"for a list of {len(given)} models, checkpoint must be a list of as many, or None"
            )
        for each, location in zip(given, checkpoint, strict=True):
            yield from () if location is None else _paired(each, location)
    elif not isinstance(checkpoint, (str, os.PathLike)):
        raise TypeError(
            f"checkpoint must be the path of a file or a folder, not a {type(checkpoint).__name__}"
        )
    elif isinstance(given, nn.Module) or not hasattr(given, "components"):
        yield next(iter(models_in(given, "offload").values())), checkpoint
    else:
        for name, model in models_in(given, "offload").items():
            if any(slot.tensor.is_meta for slot in slots_of(model)):
                yield model, Path(checkpoint, name)


def _fill(model: nn.Module, location: Location, gpu: torch.device | None, undo: ExitStack) -> None:
    """With a `gpu`, converted weights go to the disk at once."""
    if any(map(keeper_of, model.modules())):
        raise ValueError("checkpoint= is for a model that is not offloaded yet. Use load_state_dict")
    stored = mapped_tensors(location)
    mapped = {storage_of(tensor).data_ptr() for tensor in stored.values()}

    def park(tensor: torch.Tensor) -> torch.Tensor:
        is_in_ram = (
            tensor.is_cpu and tensor.nbytes >= LEAST_BYTES and storage_of(tensor).data_ptr() not in mapped
        )
        return parked_on_disk(tensor, gpu) if gpu and is_in_ram else tensor

    is_of_transformers = isinstance(model, _library_class("transformers.modeling_utils", "PreTrainedModel"))
    with torch.no_grad(), torch.device("cpu"):
        load = _loaded_by_transformers if is_of_transformers else _loaded_by_name
        values = load(model, stored, park, str(location))
        if isinstance(model, _library_class("diffusers.models.modeling_utils", "ModelMixin")):
            values = _made_by_the_constructor(model, values)
    _assign(model, values, str(location), undo)


def _library_class(module: str, name: str) -> Any:
    """If the program has not imported it, no model is one."""
    return getattr(sys.modules.get(module), name, ())


def _loaded_by_name(model: nn.Module, stored: Tensors, park: Park, location: str) -> Tensors:
    """As `load_state_dict` would. Of tied weights, the checkpoint needs only one."""
    getattr(model, "_fix_state_dict_keys_on_load", lambda state: None)(stored)  # diffusers' older names
    own = {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    sources = {id(own[name]): name for name in own if name in stored}
    _refuse_missing([name for name, tensor in own.items() if id(tensor) not in sources], location)
    _refuse_wrong_shapes(
        [(name, stored[name].shape, own[name].shape) for name in own if name in stored], location
    )
    _refuse_quantized(own, stored, location)
    _warn_of_unused(stored.keys() - own.keys(), location)
    cast = {key: park(stored[name].to(own[name].dtype)) for key, name in sources.items()}
    return {name: cast[id(tensor)] for name, tensor in own.items()}


def _loaded_by_transformers(model: Any, stored: Tensors, park: Park, location: str) -> Tensors:
    """As `from_pretrained` would. It loads into a twin, so that the model stays as it is if that fails."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{location} is quantized. Load it with from_pretrained, and offload the result")
    _refuse_quantized(model.state_dict(), stored, location)
    twin = copy.deepcopy(model, {id(slot.tensor): _on_meta(slot.tensor) for slot in slots_of(model)})
    for module in twin.modules():
        vars(module).pop("_is_hf_initialized", None)
    settings = LoadStateDictConfig(
        pretrained_model_name_or_path=location,
        # With "disk" in the map it loads one weight at a time, where threads would read ahead without limit.
        device_map={"": "cpu", "no module": "disk"},
        dtype=twin.dtype,
        dtype_plan=twin._get_dtype_plan(twin.dtype),
        weight_mapping=get_model_conversion_mapping(twin),  # type: ignore[arg-type]
    )
    with _parameters_replaced(twin, park):
        outcome, _ = convert_and_load_state_dict_in_model(twin, stored, settings)
    for name, error in outcome.conversion_errors.items():
        raise ValueError(f"{name} cannot be made from the tensors in {location}: {error}")
    _refuse_wrong_shapes(sorted(outcome.mismatched_keys), location)
    # Before transformers gives what is missing random values, in RAM.
    twin._adjust_missing_and_unexpected_keys(adjusted := copy.deepcopy(outcome))
    tied = twin.all_tied_weights_keys
    _refuse_missing(adjusted.missing_keys - {*tied, *tied.values()}, location)
    _refuse_missing(twin._finalize_model_loading(twin, settings, outcome).missing_keys, location)
    model._weight_conversions = twin._weight_conversions
    values = dict(_named_tensors(twin))
    # One that no checkpoint holds keeps its values, if it has any.
    return values | {name: each for name, each in model.named_non_persistent_buffers() if not each.is_meta}


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


@contextmanager
def _parameters_replaced(model: nn.Module | None, replace: Park) -> Iterator[None]:
    """Those that the block assigns to the model's modules, or with no model to any."""
    modules = None if model is None else set(model.modules())

    def hook(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or (modules is not None and module not in modules):
            return None
        if (data := replace(parameter)) is parameter:
            return None
        vars(replacement := nn.Parameter(data, parameter.requires_grad)).update(vars(parameter))
        return replacement

    with nn.modules.module.register_module_parameter_registration_hook(hook):  # type: ignore[arg-type]
        yield


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """By every name that they have: parameters, buffers, and those that are plain attributes."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in itertools.chain(*(each.items() for each in _tables_of(module))):
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), value


def _tables_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)


def _made_by_the_constructor(model: Any, values: Tensors) -> Tensors:
    """Adds what no checkpoint holds, such as a table of positions, from a twin with no parameters' values."""
    lacking = {name for name, tensor in _named_tensors(model) if tensor.is_meta and name not in values}
    if not lacking:
        return values
    # diffusers lists the arguments that were given by position among those to leave at their defaults.
    config = {key: value for key, value in model.config.items() if key != "_use_default_values"}
    with (
        torch.random.fork_rng([]),
        _parameters_replaced(None, lambda each: each if each.is_meta else each.to("meta")),
    ):
        made = dict(_named_tensors(type(model).from_config(config)))
    own = dict(_named_tensors(model))
    return values | {name: made[name].to(own[name].dtype) for name in lacking & made.keys()}


def _assign(model: nn.Module, values: Tensors, location: str, undo: ExitStack) -> None:
    """Tensors that are one in `values` are tied."""
    made: dict[int, torch.Tensor] = {}
    for name, old in list(_named_tensors(model)):
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        table = next(each for each in _tables_of(module) if key in each)
        is_an_attribute, new = table is vars(module), values.get(name, old)
        if new.is_meta and not is_an_attribute:
            raise ValueError(
                f"{name} is on the meta device, and is not saved in a checkpoint such as {location}. "
                "Build the model under accelerate.init_empty_weights(), which gives buffers their values"
            )
        if new is old or new.is_meta or (is_an_attribute and not old.is_meta):
            continue
        if isinstance(old, nn.Parameter):
            new = made.setdefault(id(new), nn.Parameter(new.detach(), old.requires_grad))
        undo.callback(table.__setitem__, key, old)
        # An attribute stays on the CPU, where it must not map the user's file.
        table[key] = new.clone() if is_an_attribute else new


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:_NAMES_SHOWN]) + f" and {len(ordered) - _NAMES_SHOWN} more" * (
        len(ordered) > _NAMES_SHOWN
    )


def _refuse_missing(names: Iterable[str], location: str) -> None:
    if names := list(names):
        raise ValueError(f"the checkpoint {location} lacks {_listed(names)}")


def _refuse_wrong_shapes(shapes: Iterable[tuple[str, torch.Size, torch.Size]], location: str) -> None:
    for name, stored, own in shapes:
        if stored != own:
            raise ValueError(
                f"{name} has the shape {list(stored)} in {location}, and {list(own)} in the model"
            )


def _refuse_quantized(own: Tensors, stored: Tensors, location: str) -> None:
    """A cast would drop the scales, and give wrong values."""
    has_scales = any("scale" in name for name in stored.keys() - own.keys())
    for name in own.keys() & stored.keys():
        kind, wanted = stored[name].dtype, own[name].dtype
        is_narrow = not kind.is_floating_point or (kind.itemsize == 1 and has_scales)
        if (
            kind != wanted
            and wanted.is_floating_point
            and is_narrow
            and stored[name].dim() > 1
            and kind != torch.bool
        ):
            raise ValueError(
                f"{name} is quantized in {location}, as {kind}. Load it with its library, then offload it"
            )


def _warn_of_unused(names: Iterable[str], location: str) -> None:
    if names := list(names):
        warnings.warn(
            f"the model has no use for {_listed(names)} in {location}", RuntimeWarning, stacklevel=1
        )
