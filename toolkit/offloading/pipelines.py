"""Finds the models in what `offload` is given, and the parts of each that are called by themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# A submodule with this share of the weights may be called by itself, as a VAE's decoder is.
_MAJOR_SHARE = 0.25
# A container of more modules than this, all of one class and size, is one model's blocks.
_MOST_PARTS_ALIKE = 4


def models_in(given: Any, function: str) -> dict[str, nn.Module]:
    """By their names, which for a lone module is empty. None of them is inside another."""
    if isinstance(given, nn.Module):
        return {"": given}
    if isinstance(given, (list, tuple)):
        named = {
            f"{index}.{name}".rstrip("."): model
            for index, each in enumerate(given)
            for name, model in models_in(each, function).items()
        }
    elif isinstance(components := getattr(given, "components", None), dict):
        named = {name: each for name, each in components.items() if isinstance(each, nn.Module)}
    elif _is_transformers_pipeline(given):
        named = {name: each for name, each in vars(given).items() if isinstance(each, nn.Module)}
    else:
        raise TypeError(
            f"{function} takes an nn.Module, a diffusers or transformers pipeline, or a list of those, "
            f"not a {type(given).__name__}"
        )
    if not named:
        raise ValueError(f"{function} was given a {type(given).__name__} with no nn.Module in it")
    inner = {id(module) for model in named.values() for module in model.modules() if module is not model}
    first_names = {id(model): name for name, model in reversed(named.items())}
    return {
        name: each for name, each in named.items() if first_names[id(each)] == name and id(each) not in inner
    }


def _is_transformers_pipeline(given: Any) -> bool:
    return any(kind.__module__ == "transformers.pipelines.base" for kind in type(given).__mro__)


def tell_of_device(given: Any, device: torch.device) -> None:
    """A transformers pipeline sends its inputs to a device that it keeps apart from its model's."""
    if isinstance(given, (list, tuple)):
        for each in given:
            tell_of_device(each, device)
    elif _is_transformers_pipeline(given):
        given.device = device


def together(models: Iterable[tuple[str, nn.Module]]) -> nn.Module:
    """One module that holds them all, for code that walks a model. A lone one with no name is itself."""
    pairs, whole = list(models), nn.Module()
    if len(pairs) == 1 and not pairs[0][0]:
        return pairs[0][1]
    for name, model in pairs:
        name = name or type(model).__name__
        whole._modules[f"{name}_{len(whole._modules)}" if name in whole._modules else name] = model
    return whole


def parts_in(model: nn.Module, name: str = "") -> dict[nn.Module, str]:
    """The model itself, or the members of a container that cannot be called. Each with its name."""
    children = dict(model.named_children())
    is_callable = type(model).forward is not nn.Module.forward or "forward" in vars(model)
    if is_callable or not children or _are_blocks(list(children.values())):
        return {model: name or type(model).__name__}
    return {part: path for key, child in children.items() for part, path in parts_in(child, key).items()}


def _are_blocks(modules: list[nn.Module]) -> bool:
    return len(modules) > _MOST_PARTS_ALIKE and len({(type(each), size_of(each)) for each in modules}) == 1


def size_of(module: nn.Module) -> int:
    """The bytes of its parameters."""
    return sum(each.numel() * each.itemsize for each in module.parameters() if not nn.parameter.is_lazy(each))


def entry_points(part: nn.Module) -> list[nn.Module]:
    """The part and its major submodules.

    Not one of several blocks of a class, which a hook would keep from sharing their compile.
    """
    children, least = list(part.children()), _MAJOR_SHARE * size_of(part)
    kinds = [type(child) for child in children]
    is_major = (
        kinds.count(type(each)) == 1 and each._modules and size_of(each) >= least for each in children
    )
    return [part, *(child for child, is_so in zip(children, is_major, strict=True) if is_so)]
