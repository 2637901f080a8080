"""`prefetch`, and the loader that it gives."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from fxpasses.devices import device_named, with_index

from .epoch import Epoch
from .source import Source

Batch = TypeVar("Batch")


def prefetch(
    loader: Iterable[Batch], device: torch.device | str | int = "cuda", depth: int = 2
) -> "Prefetcher[Batch]":
    """Wraps a loader so that its batches arrive on the GPU, each uploaded beside an earlier step.

    The loop sees what it would with a `.to(device)` of each batch. With no GPU, batches pass through.

    Args:
        loader: Any iterable. A batch is any nesting of containers, dataclasses and objects with a `to`.
        device: Where the batches go.
        depth: How many later batches may be on the GPU, or on their way, during a step.

    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     batches = fxpasses.prefetch([{"x": torch.ones(2), "name": "a"}] * 3)
    ...     len(batches), next(iter(batches))
    (3, {'x': tensor([1., 1.], device='cuda:0'), 'name': 'a'})
    """
    return Prefetcher(loader, device, depth)


class Prefetcher(Generic[Batch]):
    """The loader that `prefetch` returns. It can be iterated as often as the one that it wraps.

    It has that loader's length. Any attribute but `loader`, `device` and `depth` is got and set there.
    """

    loader: Iterable[Batch]
    device: torch.device
    depth: int

    def __init__(self, loader: Iterable[Batch], device: torch.device | str | int, depth: int) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"prefetch takes an iterable of batches, not a {type(loader).__name__}")
        if isinstance(depth, bool) or not hasattr(depth, "__index__") or depth < 1:
            raise ValueError(f"depth must be a whole number of batches, 1 or more, not {depth!r}")
        vars(self).update(loader=loader, device=device_named(device), depth=operator.index(depth))

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name.startswith("__"):
            vars(self)[name] = value
        else:
            setattr(self.loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.loader, name)

    def __iter__(self) -> Iterator[Batch]:
        if self.device.type == "cpu" or not torch.cuda.is_available():
            return iter(self.loader)
        device = with_index(self.device)
        return Epoch(Source(self.loader), device, self.depth)
