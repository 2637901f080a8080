"""Runs a schedule of a program: its single calls op by op, and its loops a chunk of rows at a time."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses.analysis.chunks.axes import ATTENTIONS, MATMULS, RESHAPES, SIZED, Axis, packet_of
from fxpasses.analysis.chunks.program import GENERATOR, RANDOM, WITH_A_GENERATOR, Call, TensorType, mapped
from fxpasses.analysis.chunks.schedule import Loop, Schedule
from fxpasses.analysis.dialect import Fetch
from fxpasses.analysis.graph.effects import Effect

from . import access, host_tensors, random_rows, unknown_reads
from .block import block_of
from .cache import giving_way
from .device import Device

aten = torch.ops.aten
# A chunk's temporaries take at most this share of the GPU, and of what is free. Longer chunks are no quicker.
_MOST_OF_THE_GPU, _MOST_OF_WHAT_IS_FREE = 1 / 16, 1 / 2
# Of the most that a chunk takes.
_LARGE_RESULT = 1 / 16
# Kernels are quickest on whole tiles.
_ROW_UNIT = 128
_LEAST_CHUNKS = 8
Strides = Sequence[tuple[int, ...] | None]


class Run:
    """One call. With a `limit`, the temporaries and the results together keep to that as far as they can."""

    def __init__(self, schedule: Schedule, device: Device, limit: int | None, *, is_inference: bool) -> None:
        self._schedule, self._device, self._limit, self._is_inference = schedule, device, limit, is_inference
        self._values: dict[Call, Any] = {}
        self._chunk_bytes = int(_MOST_OF_THE_GPU * device.driver.capacity(device.torch_device))
        self._results = schedule.program.calls[-1]
        # The strides that the compiled code gives its results, which backward has been compiled for.
        self._strides: dict[Call, tuple[int, ...]] = {}
        # Attention reads its keys and values again for each tile of queries.
        self._keys = {
            each.owner
            for call in schedule.program.calls
            if packet_of(call) in ATTENTIONS
            for each in call.operands[1:3]
        }

    def __call__(self, inputs: list[Any], strides: Strides | None = None) -> list[Any]:
        """Empties `inputs`, as compiled code does, so that backward frees what forward has saved."""
        schedule, values, results = self._schedule, self._values, self._results.args
        values.update(zip(schedule.program.calls, inputs, strict=False))
        values.update(
            (each, each.args[0]) for each in schedule.program.calls[len(inputs) : -1] if each.op is None
        )
        inputs.clear()
        wanted = zip(results, strides or [None] * len(results), strict=True)
        self._strides = {
            each: stride for each, stride in wanted if isinstance(each, Call) and stride is not None
        }
        for step, dropped in zip(schedule.steps, schedule.last_uses, strict=True):
            self._loop(step) if isinstance(step, Loop) else self._single(step)
            for call in dropped:
                values.pop(call, None)
            if any(call.owner.op is Fetch.op for call in dropped):
                unknown_reads.release_weights(self._device.torch_device)
        self._leave_room_for_the_next_block()
        return [self._result(each) if isinstance(each, Call) else each for each in results]

    def _retrying(self, work: Callable[[], Any]) -> Any:
        return giving_way.retrying(work, None, self._device)

    def _single(self, call: Call) -> None:
        operands = [self._values[each] for each in call.operands]
        if call.op is Fetch.op and not any(
            user.effect is not Effect.NONE or user is self._results for user in call.users
        ):
            self._values[call] = unknown_reads.borrow(operands[0], call.args[1])
        elif operands and (result := self._in_place(call, operands)) is not None:
            self._values[call] = result
        elif getattr(call.op, "namespace", None) in ("aten", "prims"):
            self._values[call] = self._retrying(lambda: _called(call, operands))
        else:
            giving_way.make_room(call.nbytes, self._device)
            self._values[call] = _called(call, operands)

    def _in_place(self, call: Call, operands: list[torch.Tensor]) -> torch.Tensor | None:
        """Writes only a token's own entries to a cache."""
        if self._is_inference and is_an_append(call) and call.operands[0].op is None:
            return self._retrying(lambda: host_tensors.appended(operands[0], operands[1], self._device))
        if not host_tensors.is_on_the_host(operands[0]):
            return None
        if is_a_write_to_its_input(call):
            return _called(call, operands, aten.index_put_.default)
        return operands[0] if call.op is aten.copy_.default and operands[0] is operands[1] else None

    def _loop(self, loop: Loop) -> None:
        cuts, values = self._schedule.cuts, self._values
        chunk_bytes = min(self._chunk_bytes, int(loop.row_bytes * -(-loop.row_count // _LEAST_CHUNKS)))
        uploads = {
            each: self._uploaded_if_there_is_room(values[each]) for each in _read_whole(loop, self._schedule)
        }
        for call in sorted(loop.stored, key=lambda each: each not in self._keys):
            if cuts[call].axis:
                values[call] = self._new_result(call, chunk_bytes)
        giving_way.make_room(int(chunk_bytes / _MOST_OF_WHAT_IS_FREE), self._device)
        start, rows = 0, self._rows_at_once(loop, chunk_bytes)
        last_uses = {each: call for call in loop.calls for each in call.operands}
        while start < loop.row_count:
            stop = min(start + rows, loop.row_count)
            self._upload_evicted_weights(uploads)
            try:
                partial = self._chunk(loop, start, stop, uploads, last_uses)
            except torch.OutOfMemoryError:
                if rows == 1:
                    raise
                rows = _whole_tiles(rows // 2)
                continue
            for call in list(partial):
                self._combine(call, partial.pop(call), is_first=not start)
            start = stop
        for call in (each for each in loop.stored if cuts[each].combined_by == "sum"):
            values[call] = self._retrying(functools.partial(values[call].to, call.type.dtype))

    def _upload_evicted_weights(self, uploads: dict[Call, Any]) -> None:
        """Fetch the weights that left the GPU after this graph was compiled without fetches for them."""
        for call, value in uploads.items():
            if (block := block_of(value)) and not block.store.is_resident:
                uploads[call] = access.fetch(value)

    def _uploaded_if_there_is_room(self, value: Any) -> Any:
        is_worth_it = host_tensors.is_on_the_host(value) and giving_way.make_room(
            value.nbytes + self._chunk_bytes, self._device
        )
        return self._retrying(lambda: host_tensors.on_the_gpu(value)) if is_worth_it else value

    def _new_result(self, call: Call, chunk_bytes: int) -> torch.Tensor:
        """It is made in host memory if the GPU would have no room left for the chunks."""
        kind: TensorType = call.type
        layout = torch.empty_strided(
            kind.shape, self._strides.get(call, kind.stride), dtype=kind.dtype, device="meta"
        )
        if any(size > 1 and not stride for size, stride in zip(kind.shape, layout.stride(), strict=True)):
            layout = torch.empty(kind.shape, dtype=kind.dtype, device="meta")
        if kind.nbytes >= _LARGE_RESULT * self._chunk_bytes:
            # It would take a part of a larger free segment, and keep the allocator from releasing that.
            giving_way.empty_the_allocator(self._device)
        spare = chunk_bytes * (1 if call in self._keys else 2)
        has_room = kind.device.type != "cuda" or giving_way.make_room(kind.nbytes + spare, self._device)
        if not has_room and (result := host_tensors.empty_on_the_host(layout, self._device)) is not None:
            return result
        return self._retrying(
            lambda: torch.empty_strided(kind.shape, layout.stride(), dtype=kind.dtype, device=kind.device)
        )

    def _rows_at_once(self, loop: Loop, chunk_bytes: int) -> int:
        room = min(chunk_bytes, _MOST_OF_WHAT_IS_FREE * giving_way.free_bytes(self._device))
        if self._limit is not None:
            held = sum(call.nbytes for call in self._values if call.op is not Fetch.op)
            room = min(room, max(self._limit - held, self._limit / 16))
        return _whole_tiles(int(room / max(loop.row_bytes, 1)))

    def _chunk(
        self, loop: Loop, start: int, stop: int, uploads: dict[Call, Any], last_uses: dict[Call, Call]
    ) -> dict[Call, Any]:
        """Fills these rows of the loop's results. Returns this chunk's share of those that are combined."""
        schedule, made, partial = self._schedule, dict[Call, Any](), {}
        slices: dict[Call, dict[Axis, torch.Tensor]] = {}

        def operand(call: Call, at: int) -> Any:
            source, axis = call.operands[at], schedule.cuts[call].operands[at]
            if source in made and schedule.takes_rows(call, at):
                return made[source]
            if axis is None:
                return uploads.get(source, self._values[source])
            if axis not in (known := slices.setdefault(source, {})):
                rows = _rows(self._values[source], axis, start, stop)
                known[axis] = host_tensors.on_the_gpu(rows).flatten(axis.dim, axis.dim + 2)
            return known[axis]

        def run(call: Call) -> Any:
            operands = [operand(call, at) for at in range(len(call.operands))]
            return _on_a_chunk(call, operands, schedule.cuts[call].axis, start, stop)

        for call in loop.calls:
            made[call], axis = self._retrying(functools.partial(run, call)), schedule.cuts[call].axis
            if call in loop.stored and axis:
                target = _rows(self._values[call], axis, start, stop)
                target.copy_(made[call].unflatten(axis.dim, target.shape[axis.dim : axis.dim + 3]))
            elif call in loop.stored:
                partial[call] = made[call]
            for each in (each for each in (call, *call.operands) if last_uses.get(each, each) is call):
                made.pop(each, None), slices.pop(each, None)
        return partial

    def _combine(self, call: Call, share: Any, *, is_first: bool) -> None:
        if self._schedule.cuts[call].combined_by == "last":
            self._values[call] = share
        elif is_first:
            # Many roundings to 16 bits would add up.
            wide = (
                torch.promote_types(share.dtype, torch.float32) if share.is_floating_point() else share.dtype
            )
            self._values[call] = self._retrying(lambda: share.to(wide))
        else:
            self._values[call].add_(share)

    def _leave_room_for_the_next_block(self) -> None:
        """With no offloaded model nothing else would take a cache off the GPU."""
        caches = [each for each in self._results.operands if each in self._keys and each.op is not None]
        if self._device.budgets or not (self._is_inference and caches and self._schedule.loops):
            return
        if not giving_way.make_room(self._schedule.peak_bytes + 2 * self._chunk_bytes, self._device):
            for call in (each for each in caches if len(each.type.shape) == 4):
                is_there = host_tensors.is_on_the_host(self._values[call])
                if (
                    not is_there
                    and (moved := host_tensors.as_a_cache(self._values[call], self._device)) is not None
                ):
                    self._values[call] = moved

    def _result(self, call: Call) -> Any:
        value = self._values[call]
        if not isinstance(value, torch.Tensor) or call.owner.op is None:
            return value
        strides = self._strides.get(call, call.type.stride)
        is_alike = all(
            size < 2 or own == wanted
            for size, own, wanted in zip(value.shape, value.stride(), strides, strict=True)
        )
        if is_alike or not value.numel() or (self._is_inference and host_tensors.may_have_room(value)):
            return value
        target = self._retrying(lambda: value.new_empty_strided(value.shape, strides))
        own = tuple(slice(None if stride else 1) for stride in strides)
        target[own].copy_(value[own])
        self._values[call] = target
        return target


def is_an_append(call: Call) -> bool:
    is_of_two = call.op is aten.cat.default and len(call.operands) == 2 and len(call.type.shape) == 4
    return is_of_two and call.argument("dim") % 4 == host_tensors.TOKENS


def is_a_write_to_its_input(call: Call) -> bool:
    """Whether it is an `index_put` that the graph then copies back, and nothing reads the old values."""
    if call.op is not aten.index_put.default or (target := call.operands[0]).op is not None:
        return False
    others = [user for user in target.users if user is not call]
    return len(others) == 1 and others[0].op is aten.copy_.default and others[0].operands == [target, call]


def _read_whole(loop: Loop, schedule: Schedule) -> set[Call]:
    """Returns the operands that each chunk reads whole, and many times."""
    return {
        each
        for call in loop.calls
        for each, axis in zip(call.operands, schedule.cuts[call].operands, strict=True)
        if axis is None and (packet_of(call) in MATMULS or packet_of(call) in ATTENTIONS)
    }


def _whole_tiles(rows: int) -> int:
    return rows - rows % _ROW_UNIT if rows >= _ROW_UNIT else max(rows, 1)


def _rows(whole: torch.Tensor, axis: Axis, start: int, stop: int) -> torch.Tensor:
    """Returns a view with the axis as three dimensions."""
    return whole.unflatten(axis.dim, (axis.outer, axis.row_count, -1)).narrow(
        axis.dim + 1, start, stop - start
    )


def _called(call: Call, operands: Sequence[Any], op: Any = None) -> Any:
    remaining = iter(operands)
    args, kwargs = mapped(
        (call.args, call.kwargs), lambda each: next(remaining) if isinstance(each, Call) else each
    )
    if GENERATOR in kwargs:
        return getattr(torch.ops.higher_order, WITH_A_GENERATOR)(call.op, *args, **kwargs)
    return (op or _as_inductor_runs_it(call.op))(*args, **kwargs)


@functools.cache
def _as_inductor_runs_it(op: Any) -> Callable[..., Any]:
    others: dict[str, Callable[..., Any]] = {
        # It makes a copy where the operand has other strides than it was traced with.
        "aten.view.default": aten.reshape.default,
        "prims.inductor_seeds.default": random_rows.new_seeds,
        "prims.inductor_random.default": lambda *args, **unused: random_rows.drawn(*args),
    }
    return others.get(str(op), op)


def _on_a_chunk(call: Call, operands: list[Any], axis: Axis | None, start: int, stop: int) -> Any:
    packet = packet_of(call)
    if axis is None or call.op is operator.getitem:
        return _called(call, operands)
    if call.op.name() == RANDOM:
        return random_rows.drawn_rows(call.type.shape, operands[0], call.args[2], axis, range(start, stop))
    if packet in RESHAPES or packet in SIZED:
        shape = list(call.type.shape)
        shape[axis.dim] = shape[axis.dim] // axis.row_count * (stop - start)
        return (
            operands[0].reshape(shape)
            if packet in RESHAPES
            else call.op(*operands, shape, *call.args[len(operands) + 1 :], **call.kwargs)
        )
    if packet in ATTENTIONS and axis.dim == 2 and call.argument("is_causal"):
        # This kernel's diagonal ends at the last key.
        operands[1:3] = (each[:, :, :stop] for each in operands[1:3])
    return _called(call, operands)
