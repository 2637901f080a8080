"""`Recipe`: how a library's own routine makes a weight of its packed parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Recipe:
    """Compiled graphs compare recipes, so the options must compare by value."""

    # It takes the parts, and then the options.
    function: Callable[..., torch.Tensor]
    options: tuple[Any, ...] = ()
    # Whether some rows of each part give just those rows of the weight.
    is_by_rows: bool = False

    def __call__(self, *parts: torch.Tensor) -> torch.Tensor:
        values = self.function(*parts, *self.options)
        return values.contiguous() if self.is_by_rows else values

    def cast_to(self, dtype: torch.dtype) -> "Recipe":
        return Recipe(_cast, (self, dtype), self.is_by_rows)

    def for_each_row(self) -> "Recipe":
        """Returns the recipe for a stack of such weights, from stacks of their parts."""
        return Recipe(_stack, (self,), is_by_rows=True)


def joined(recipes: tuple[Recipe, ...], part_counts: tuple[int, ...], dim: int) -> Recipe:
    """Returns the recipe for the concatenation of some weights, from all their parts in order."""
    is_by_rows = dim > 0 and all(each.is_by_rows for each in recipes)
    return Recipe(_concatenate, (recipes, part_counts, dim), is_by_rows)


def _cast(*arguments: Any) -> torch.Tensor:
    *parts, recipe, dtype = arguments
    return recipe(*parts).to(dtype)


def _stack(*arguments: Any) -> torch.Tensor:
    *stacks, recipe = arguments
    return torch.stack([recipe(*parts) for parts in zip(*stacks, strict=True)])


def _concatenate(*arguments: Any) -> torch.Tensor:
    *parts, recipes, part_counts, dim = arguments
    remaining = iter(parts)
    pairs = zip(recipes, part_counts, strict=True)
    return torch.cat([recipe(*(next(remaining) for _ in range(count))) for recipe, count in pairs], dim)
