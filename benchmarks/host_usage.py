"""Measures the host's memory, and lets the timing card hold a model that is larger than the machine."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fxpasses.card.environment import current_mode

_LARGE_BYTES = 2**20


def unreclaimable_bytes() -> int:
    """Of this process: all that is in RAM, but for the pages of files."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) * 1024 for name in ("RssAnon", "RssShmem"))


@contextlib.contextmanager
def growth_of_memory() -> Iterator[Callable[[], int]]:
    """Gives a function that tells by how much the unreclaimable memory has risen at most."""
    samples, has_ended = [unreclaimable_bytes()], threading.Event()

    def sample() -> None:
        while not has_ended.wait(0.005):
            samples.append(unreclaimable_bytes())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        has_ended.set()
        thread.join()


@contextlib.contextmanager
def without_copying_values() -> Iterator[None]:
    """The timing card reads none, and memory that is never written costs this machine nothing."""
    copy, pin, assign = torch.Tensor.copy_, torch.Tensor.pin_memory, torch.Tensor.__setitem__

    def copy_if_small(target: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_large = target.is_cpu and source.is_cpu and target.nbytes > _LARGE_BYTES
        return target if is_large else copy(target, source, *args, **kwargs)

    def pin_if_small(tensor: torch.Tensor) -> torch.Tensor:
        is_large = tensor.nbytes > _LARGE_BYTES and not tensor.is_pinned()
        return torch.empty_like(tensor, pin_memory=True) if is_large else pin(tensor)

    def assign_if_small(target: torch.Tensor, index: Any, value: Any) -> None:
        if not (target.is_cpu and torch.is_tensor(value) and value.nbytes > _LARGE_BYTES):
            assign(target, index, value)

    with contextlib.ExitStack() as stack:
        if current_mode() == "timing":
            stack.enter_context(mock.patch.object(torch.Tensor, "copy_", copy_if_small))
            stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", pin_if_small))
            stack.enter_context(mock.patch.object(torch.Tensor, "__setitem__", assign_if_small))
        yield
