"""Finds the tensors that a weight of a library's own class keeps in attributes, as its scales often are."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .torch_identity import OWN_ATTRIBUTES, is_ordinary, plain_class_of
from .torch_subclasses import parts_of

# bitsandbytes has `weight.quant_state.state2.absmax`.
_MOST_DEPTH = 3


def has_a_class_of_its_own(tensor: torch.Tensor) -> bool:
    return plain_class_of(tensor) not in (torch.Tensor, nn.Parameter) and is_ordinary(tensor)


def with_companions(weight: torch.Tensor) -> list[torch.Tensor]:
    """Returns the weight or its parts, and its companions on a GPU."""
    found = _found_in(weight, _MOST_DEPTH) if has_a_class_of_its_own(weight) else ()
    return [*parts_of(weight), *(each for _, each in found)]


def companions_in(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns by their paths those of the module's own weights, and those that it keeps for them."""
    owners = {
        name: each
        for name, each in module._parameters.items()
        if each is not None and has_a_class_of_its_own(each)
    }
    found = {f"{name}.{path}": each for name in owners for path, each in _found_in(owners[name], _MOST_DEPTH)}
    known = set(map(id, found.values()))
    others = _found_in(module, _MOST_DEPTH) if owners else ()
    return found | {path: each for path, each in others if id(each) not in known}


def _found_in(owner: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(owner).items():
        if name in OWN_ATTRIBUTES or name.startswith("_") or isinstance(value, (nn.Module, type, ModuleType)):
            continue
        if isinstance(value, torch.Tensor):
            yield from [(name, value)] if value.is_cuda and is_ordinary(value) else ()
        elif depth > 1 and hasattr(value, "__dict__"):
            yield from ((f"{name}.{path}", each) for path, each in _found_in(value, depth - 1))
