"""Fills a model from a checkpoint through its own `load_state_dict`, without holding that in RAM.

Each weight becomes a CPU tensor that maps the checkpoint, or, if it had to be converted, a file of ours.
`offload` then copies it as it does any other, after which nothing refers to the user's files.
"""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxpasses.runtime.budget import LEAST_BYTES
from fxpasses.runtime.device import Device
from fxpasses.runtime.moves import parked_on_disk
from fxpasses.runtime.torch_storages import storage_of

from .adapters import diffusers, transformers
from .checkpoint_files import mapped_tensors
from .inventory import slots_of
from .membership import offloader_of
from .parts import models_in, size_of
from .tensor.torch_identity import lose_class, swap_contents

Location = str | os.PathLike[str]
Checkpoint = Location | Sequence[Location | None]
Tensors = dict[str, torch.Tensor]
# Gives a tensor with the same values that takes no more RAM than may be spared.
Park = Callable[[torch.Tensor], torch.Tensor]
# Below this share of the limit on pinned memory, a model's converted weights may wait in RAM.
_SHARE_THAT_NEEDS_NO_DISK = 0.75
_NAMES_SHOWN = 3


@contextmanager
def filled_from(checkpoint: Checkpoint | None, given: Any, park: Park) -> Iterator[None]:
    """If the block fails, the models have the tensors again that they had before."""
    with ExitStack() as undo:
        if checkpoint is not None:
            for model, location in _paired(given, checkpoint):
                _fill(model, location, park, undo)
        yield
        undo.pop_all()


def parking(model: nn.Module, device: Device, pin_limit: int | None) -> Park:
    """Returns what sends the model's weights to the disk as they are made, unless RAM is ample."""

    @functools.cache
    def is_ample() -> bool:
        host = device.runtime.host
        room = (host.measure() if pin_limit is None else pin_limit) - host.slabs.used_bytes
        return size_of(model) <= _SHARE_THAT_NEEDS_NO_DISK * room

    def park(tensor: torch.Tensor) -> torch.Tensor:
        is_large = tensor.is_cpu and tensor.nbytes >= LEAST_BYTES
        return parked_on_disk(tensor, device) if is_large and not is_ample() else tensor

    return park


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


def _fill(model: nn.Module, location: Location, park_any: Park, undo: ExitStack) -> None:
    if any(map(offloader_of, model.modules())):
        raise ValueError("checkpoint= is for a model that is not offloaded yet. Use load_state_dict")
    state = mapped_tensors(location)
    mapped = {storage_of(tensor).data_ptr() for tensor in state.values()}

    def park(tensor: torch.Tensor) -> torch.Tensor:
        return park_any(tensor) if tensor.is_cpu and storage_of(tensor).data_ptr() not in mapped else tensor

    with torch.no_grad(), torch.device("cpu"):
        _refuse_quantized(_tensors_of(model), state, str(location))
        twin: Callable[[], nn.Module] | None = None
        if transformers.is_model(model):
            state, twin = transformers.converted(model, state, park, str(location))
            transformers.load_generation_settings(model, Path(location).expanduser(), undo)
        elif diffusers.is_model(model):
            diffusers.rename_older_keys(model, state)
            twin = lambda: diffusers.twin_without_weights(model)  # noqa: E731
        _load(model, state, park, str(location), undo)
        _fill_the_rest(model, twin, str(location), undo)


def _tensors_of(model: nn.Module) -> Tensors:
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}


def _load(model: nn.Module, state: Tensors, park: Park, location: str, undo: ExitStack) -> None:
    """Has `load_state_dict` assign the tensors. Each parameter keeps its object and its layout."""
    own, modules, filled = _tensors_of(model), set(model.modules()), set[int]()

    def assign(module: nn.Module, name: str, new: torch.Tensor | None) -> torch.Tensor | None:
        table = module._parameters if isinstance(new, nn.Parameter) else module._buffers
        if module not in modules or new is None or (old := table.get(name)) is None or old is new:
            return None
        if nn.parameter.is_lazy(old) or type(new) not in (torch.Tensor, nn.Parameter):
            return None
        filled.add(id(old))
        is_alike = (new.dtype, new.stride()) == (old.dtype, old.stride()) or new.shape != old.shape
        _fill_in_place(old, park(new if is_alike else torch.empty_like(old, device="cpu").copy_(new)), undo)
        return old

    hooks = nn.modules.module
    try:
        with (
            hooks.register_module_parameter_registration_hook(assign),  # type: ignore[arg-type]
            hooks.register_module_buffer_registration_hook(assign),  # type: ignore[arg-type]
        ):
            outcome = nn.Module.load_state_dict(model, state, strict=False, assign=True)
    except RuntimeError as error:
        _refuse_wrong_shapes(own, state, location)
        raise ValueError(f"the checkpoint {location} does not suit the model. {error}") from None
    # Of tied weights, the checkpoint needs only one.
    if missing := [name for name in outcome.missing_keys if id(own.get(name)) not in filled]:
        raise ValueError(f"the checkpoint {location} lacks {_listed(missing)}")
    if unused := outcome.unexpected_keys:
        warnings.warn(
            f"the model has no use for {_listed(unused)} in {location}", RuntimeWarning, stacklevel=1
        )


def _fill_in_place(tensor: torch.Tensor, values: torch.Tensor, undo: ExitStack) -> None:
    """`tensor.data = values` would refuse a tensor on the meta device."""
    other = values.detach().requires_grad_(tensor.requires_grad)
    swap_contents(tensor, other)
    undo.callback(swap_contents, tensor, other)
    undo.callback(lose_class, tensor)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yields each by every name that it has, and whether it is there only as an attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{name}".lstrip("."), value, table is vars(module)


def _fill_the_rest(
    model: nn.Module, twin: Callable[[], nn.Module] | None, location: str, undo: ExitStack
) -> None:
    """Takes what no checkpoint holds from the twin that the model's library makes."""
    lacking = [each for each in _named_tensors(model) if each[1].is_meta]
    made = {name: tensor for name, tensor, _ in _named_tensors(twin())} if lacking and twin else {}
    for name, tensor, is_an_attribute in lacking:
        if tensor.is_meta and name in made and not made[name].is_meta:
            _fill_in_place(tensor, made[name].to(tensor.dtype), undo)
        elif tensor.is_meta and not is_an_attribute:
            raise ValueError(
                f"{name} is on the meta device, and is not saved in a checkpoint such as {location}. "
                "Build the model under accelerate.init_empty_weights(), which gives buffers their values"
            )


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:_NAMES_SHOWN]) + f" and {len(ordered) - _NAMES_SHOWN} more" * (
        len(ordered) > _NAMES_SHOWN
    )


def _refuse_wrong_shapes(own: Tensors, stored: Tensors, location: str) -> None:
    for name in sorted(own.keys() & stored.keys()):
        if stored[name].shape != own[name].shape:
            shapes = f"{list(stored[name].shape)} in {location}, and {list(own[name].shape)} in the model"
            raise ValueError(f"{name} has the shape {shapes}")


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
                f"{name} is quantized in {location}, as {kind}. "
                "Load it with its library, within fxpasses.offload_on_load()"
            )
