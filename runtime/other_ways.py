"""`OtherWays`: decides, at each call of a compiled graph, whether it runs in chunks instead."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fxpasses.analysis.chunks import schedule
from fxpasses.analysis.chunks.program import Call, Program, Sizes

from . import host_tensors
from .cache import giving_way
from .chunks import Run, Strides, is_a_write_to_its_input, is_an_append
from .device import Device, device_of
from .torch_storages import compiled_expression, without_autocast

# A graph that needs less of the GPU is not worth a look at the allocator.
LEAST_SHARE = 1 / 16
# The rest of the room is for the allocator's fragments, and for the workspaces of kernels.
_SHARE_THAT_FITS, _SHARE_THAT_MAY_NOT_FIT = 0.8, 0.4
# Running op by op is slower, so it must save at least this much of the peak.
_LEAST_SAVING = 0.1
_ROOM_FOR_EACH_LOOPS_WEIGHTS = 8
_MOST_SIZES_REMEMBERED = 4096
Compiled = Callable[[list[Any]], Any]
# The symbolic sizes of one call.
Key = tuple[int, ...]


def allowed_bytes(gpu: torch.device) -> int:
    """What the process may have of the GPU."""
    share = 1.0
    # A GPU that is only compiled for, or is virtual, has no allocator.
    with suppress(RuntimeError):
        share = torch.cuda.get_per_process_memory_fraction(gpu)
    return int(share * torch.cuda.get_device_properties(gpu).total_memory)


def chunked(program: Program, sizes: Sizes, peak: int, weight_bytes: int) -> schedule.Schedule | None:
    """Returns a schedule in chunks, if one lowers the peak."""
    found = schedule.by_rows(program.at(sizes), weight_bytes)
    return found if found.loops and found.peak_bytes <= (1 - _LEAST_SAVING) * peak else None


@dataclass
class OtherWays:
    """It is pickled with the compiled graph. The passes fill it in."""

    program: Program
    gpu: torch.device
    # From `ChunkActivations`: the compiled code's peak, and the user's limit on that.
    peak: sympy.Expr | None = None
    limit: int | None = None
    # For reports: the bytes at each step in chunks, if the example inputs need those.
    example_timeline: tuple[int, ...] = ()
    # From `StreamAttention`: the inputs that may be an attention cache.
    cache_inputs: tuple[int, ...] = ()

    def around(
        self,
        compiled: Compiled,
        strides_at: Callable[[Sizes], Strides | None] = lambda sizes: None,
        *,
        is_inference: bool = False,
    ) -> Compiled:
        """Returns a function that calls the compiled code if that fits, and no cache is in host memory."""
        chooser = _Chooser(self, compiled, strides_at, is_inference)
        sizes_of, small, alive = self.program.size_reader(), chooser.small_sizes, host_tensors.alive.data  # type: ignore[attr-defined]

        def call(inputs: list[Any]) -> Any:
            return (
                compiled(inputs) if (key := sizes_of(inputs)) in small and not alive else chooser(inputs, key)
            )

        return call


class _Chooser:
    def __init__(
        self,
        ways: OtherWays,
        compiled: Compiled,
        strides_at: Callable[[Sizes], Strides | None],
        is_inference: bool,
    ) -> None:
        self._ways, self._compiled, self._strides_at, self._is_inference = (
            ways,
            compiled,
            strides_at,
            is_inference,
        )
        self._terms = list(ways.program.size_sources)
        # Those that need no look at the allocator, and those that have run out of memory all the same.
        self.small_sizes: set[Key] = set()
        self._refused_sizes: set[Key] = set()
        self._by_rows = functools.lru_cache(4)(
            lambda key, *more: chunked(ways.program, self._sizes(key), *more)
        )

    @functools.cached_property
    def _peak_at(self) -> Callable[..., Any]:
        return compiled_expression(self._ways.peak or sympy.S.Zero, self._terms)

    def _sizes(self, key: Key) -> Sizes:
        return dict(zip(self._terms, key, strict=True))

    def __call__(self, inputs: list[Any], key: Key) -> Any:
        ways, peak, found = self._ways, int(self._peak_at(*key)), None
        device, share_of_the_room = device_of(ways.gpu), 0.0
        if peak <= min(LEAST_SHARE * allowed_bytes(ways.gpu), peak if ways.limit is None else ways.limit):
            self.small_sizes.clear() if len(self.small_sizes) >= _MOST_SIZES_REMEMBERED else None
            self.small_sizes.add(key)
        elif (share_of_the_room := self._share_of_the_room(peak, device, inputs, key)) > _SHARE_THAT_FITS:
            found = self._by_rows(key, peak, _weight_bytes(device))
        found = found or self._by_heads(key, inputs, device)
        if device.driver.is_capturing() or (
            ways.program.needs_triton and not device.driver.can_launch_triton()
        ):
            return self._compiled(inputs)
        if found is None and share_of_the_room > _SHARE_THAT_MAY_NOT_FIT and self._can_be_repeated:
            with suppress(torch.OutOfMemoryError):
                return self._compiled(list(inputs))
            self._refused_sizes.add(key)
            found = self._by_rows(key, peak, _weight_bytes(device))
        if found is None:
            return self._compiled(inputs)
        with torch.no_grad(), without_autocast(), torch.accelerator.device_index(ways.gpu.index):
            run = Run(found, device, ways.limit, is_inference=self._is_inference)
            return run(inputs, self._strides_at(self._sizes(key)))

    @property
    def _can_be_repeated(self) -> bool:
        """Backward overwrites what forward has saved."""
        return self._is_inference and self._ways.program.is_pure

    def _share_of_the_room(self, peak: int, device: Device, inputs: Sequence[Any], key: Key) -> float:
        """An activation in host memory never fits, since a matmul would read it many times."""
        ways = self._ways
        others = (
            each for at, each in enumerate(inputs) if at not in ways.cache_inputs and host_tensors.alive
        )
        if (
            key in self._refused_sizes
            or (ways.limit is not None and peak > ways.limit)
            or any(map(host_tensors.is_on_the_host, others))
        ):
            return math.inf
        return peak / max(giving_way.free_bytes(device, with_weights=True), 1)

    def _by_heads(self, key: Key, inputs: Sequence[Any], device: Device) -> schedule.Schedule | None:
        """A cache on the GPU needs no loop, and takes this way only so as to grow in place."""
        candidates = self._ways.cache_inputs
        on_the_host = [at for at in candidates if host_tensors.is_on_the_host(inputs[at])]
        may_grow = [
            at for at in candidates if self._is_inference and host_tensors.grows_in_place(inputs[at], device)
        ]
        if not (on_the_host or may_grow):
            return None
        program = self._ways.program.at(self._sizes(key))

        def updates(at: int) -> list[Call]:
            users = (user for user in program.calls[at].users if user.operands[0] is program.calls[at])
            return [
                each
                for each in users
                if is_a_write_to_its_input(each) or (at in may_grow and is_an_append(each))
            ]

        if not (on_the_host or any(is_an_append(each) for at in may_grow for each in updates(at))):
            return None
        return schedule.by_heads(
            program, {each for at in on_the_host for each in (program.calls[at], *updates(at))}
        )


def _weight_bytes(device: Device) -> int:
    """What one loop may hold of uploads."""
    limits = [each.limit // 2 for each in list(device.budgets)]
    return min([allowed_bytes(device.torch_device) // _ROOM_FOR_EACH_LOOPS_WEIGHTS, *limits])
