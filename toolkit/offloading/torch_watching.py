"""Watches each op of a call that may run out of memory, so that weights give way to what it allocates.

That is one larger than any before, or an offloaded model's large one on a full GPU. Both keep the GPU busy
for longer than the watch takes. A model that fits otherwise runs as plain torch.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
)

from fxpasses.runtime.budget import Budget
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import Device
from fxpasses.runtime.streams import is_capturing

from .tensor.operands import values_in
from .tensor.torch_traced import is_transforming

# The allocator is looked at whenever the ops' results add up to this share of the GPU.
_SHARE_TO_A_LOOK = 1 / 64


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, budget: Budget, device: Device) -> None:
        super().__init__()
        self._budget, self._device, self._unseen_bytes = budget, device, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would leave the watched call uncompiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        budget, device = self._budget, self._device
        # Only torch's own ops are known to allocate before they have any effect.
        if getattr(op, "namespace", None) != "aten":
            return op(*args, **kwargs or {})
        result = giving_way.retrying(lambda: op(*args, **kwargs or {}), budget, device)
        if not op.is_view:
            made = (each for each in values_in(torch.Tensor, result) if type(each) is torch.Tensor)
            self._unseen_bytes += sum(each.numel() * each.itemsize for each in made if each.is_cuda)
        # Under the lock the op is one of ours, in the middle of some change that a new plan would upset.
        if (
            self._unseen_bytes >= _SHARE_TO_A_LOOK * cache_of(device).room.capacity
            and not device.is_locked_here
        ):
            self._unseen_bytes = 0
            if not device.runtime.graphs.is_any_underway:
                giving_way.look(budget, device)
        return result


class _Watching(threading.local):
    watcher: Watcher | None = None


_thread = _Watching()


def is_on() -> bool:
    """Whether this thread's ops are watched. Backward's threads inherit the watch."""
    return bool(_len_torch_dispatch_stack()) and Watcher in map(type, _get_current_dispatch_mode_stack())


def is_needed(budget: Budget, device: Device) -> bool:
    room = cache_of(device).room
    is_short_of_room = bool(budget.shares.window) or room.is_overfull
    return room.may_need_more_than_ever or (is_short_of_room and room.may_run_out)


def start(budget: Budget, device: Device) -> None:
    """Watches this thread's ops if that may matter, and if no tracer or mode of the program's does."""
    stop()
    is_observed = _get_current_dispatch_mode() or torch.jit.is_tracing() or is_transforming()
    if is_needed(budget, device) and not (is_observed or is_capturing(device.torch_device)):
        _thread.watcher = Watcher(budget, device).__enter__()


def stop() -> None:
    """After an interrupt, the next call ends the watch of the one before."""
    if _thread.watcher and _get_current_dispatch_mode() is _thread.watcher:
        watcher, _thread.watcher = _thread.watcher, None
        watcher.__exit__(None, None, None)


@contextmanager
def watched(budget: Budget, device: Device) -> Iterator[None]:
    """Goes on with a watch that is under way."""
    if _thread.watcher:
        yield
        return
    start(budget, device)
    try:
        yield
    finally:
        stop()
