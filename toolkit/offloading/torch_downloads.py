"""The downloads of gradients that are in flight during a backward."""

from collections import deque
from collections.abc import Callable

import torch

from fxpasses.runtime import copies

# A gradient stays on the GPU until this many later ones have set out.
_MOST_HELD = 2

# The target and the source of each that the GPU has yet to wait for.
_held: deque[tuple[torch.Tensor, torch.Tensor]] = deque()
# The addresses of the storages that the host has yet to wait for.
_targets: set[int] = set()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_the_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def start(gradient: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
    """The result has landed when backward returns, or after `finish`."""
    at_the_end_of_backward(finish)
    target = copies.start_transfer(gradient, torch.device("cpu"), True, False, copy_stream=True, into=into)
    _held.append((target, gradient))
    filled = target if into is None else into
    _targets.add(filled.untyped_storage().data_ptr())
    if len(_held) > _MOST_HELD:
        copies.wait_transfer(*_held.popleft(), on_host=False)
    return filled


def finish() -> None:
    while _held:
        copies.wait_transfer(*_held.popleft(), on_host=True)
    _targets.clear()


def finish_with(host: torch.Tensor) -> None:
    """Only if this tensor may be on its way."""
    if _held and host.untyped_storage().data_ptr() in _targets:
        finish()
