"""Sees every operator, runs it on the CPU, and tells the machine what it read and wrote."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from fxpasses.analysis.cuda_rules import hold_of, may_hold_the_host
from fxpasses.card.generators import drawing_from
from fxpasses.card.torch_op_accesses import touched_parts, written_arguments

from .copies import CopyEngine
from .cuda_results import AS_ON_CUDA, SUMMED_IN_FLOAT32, in_float32
from .machine import Machine
from .torch_hooks import (
    OpOverload,
    TorchDispatchMode,
    cuda_only_kernel,
    inner_kernel,
    is_faking,
    overrides_dispatch,
    pushed,
    without_function_modes,
)

aten = torch.ops.aten
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_TAKE_HOST_TENSORS = {"_pack_padded_sequence", "gru", "lstm", "rnn_relu", "rnn_tanh", "_ctc_loss"}
_METADATA_ONLY = {"_unsafe_view", "is_same_size", "is_set_to", "_has_same_storage_numel", "set_"}


@dataclass(frozen=True)
class _Behaviour:
    name: str
    inner_kernel: Callable[..., Any] | None
    kernel: Callable[..., Any]
    touches_memory: bool
    reads_inputs: bool
    may_hold_the_host: bool
    is_random: bool
    written: tuple[tuple[int, str], ...]


@functools.cache
def _behaviour_of(op: OpOverload) -> _Behaviour:
    name = op._schema.name.partition("::")[2]
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return _Behaviour(
        name=name,
        inner_kernel=inner_kernel(op),
        kernel=functools.partial(in_float32, op) if op in SUMMED_IN_FLOAT32 else cuda_only_kernel(op) or op,
        touches_memory=not is_view and name not in _METADATA_ONLY,
        reads_inputs=not (name.endswith("_like") or name.startswith("new_")),
        may_hold_the_host=may_hold_the_host(name),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        written=written_arguments(op),
    )


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


class OpWatcher(TorchDispatchMode):
    def watch(
        self, machine: Machine, engine: CopyEngine, observed: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.machine, self.engine, self.observed = machine, engine, observed

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo never runs under this mode, and its opt-out wrapper costs time on every op

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.machine.is_open or is_faking(types):
            return op(*args, **kwargs)
        if unwrapping := [kind for kind in types if overrides_dispatch(kind)]:
            if all(getattr(kind, "is_offloaded", False) for kind in unwrapping):
                # It asks for devices and streams, in the middle of a call whose own mode is off.
                with self.observed():
                    return unwrapping[0].__torch_dispatch__(op, types, args, kwargs)
            return NotImplemented  # a tensor subclass unwraps itself first
        behaviour = _behaviour_of(op)
        if behaviour.inner_kernel is not None:
            # A factory such as `prims.iota` has been placed already, and is now told "cpu".
            is_placed = op.namespace == "aten" or self.machine.thread.ambient_is_explicit
            with pushed(self) if is_placed else self.observed():
                return behaviour.inner_kernel(*args, **kwargs)
        with without_function_modes():
            if behaviour.touches_memory:
                return self._run(op, behaviour, args, kwargs)
            if behaviour.name == "lift_fresh" and self.machine.thread.ambient is not None:
                self.machine.allocate(args[0], self.machine.thread.ambient)
            return op(*args, **kwargs)

    def _run(self, op: Any, behaviour: _Behaviour, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        machine, thread = self.machine, self.machine.thread
        if op is aten.copy_.default and args[0] is args[1]:
            return op(*args, **kwargs)  # torch returns at once, and touches no element
        if op is aten.copy_.default and machine.device_of(args[0]) != machine.device_of(args[1]):
            result = op(args[0], args[1])
            self.engine.copy(args[0], args[1], bool(args[2] if len(args) > 2 else kwargs.get("non_blocking")))
            return result

        inputs = tensors_in((*args, *kwargs.values()))
        is_factory = not inputs or (thread.ambient_is_explicit and not behaviour.reads_inputs)
        device = thread.ambient if is_factory else self._common_device(behaviour, inputs, args)
        with (
            drawing_from(machine.generators[device])
            if behaviour.is_random and device is not None
            else nullcontext()
        ):
            result = behaviour.kernel(*args, **kwargs)

        writes = tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in behaviour.written)
        reads = inputs if behaviour.reads_inputs else []
        if any(map(machine.block_of, inputs[:1])):
            reads, writes = touched_parts(op, args, reads, writes)
        if device is None:
            machine.run_on_host(machine.accesses(reads, writes))
            return result

        lane = thread.lanes[device]
        if behaviour.name in AS_ON_CUDA:
            result = AS_ON_CUDA[behaviour.name](args, result)
        outputs = tensors_in([result] if isinstance(result, torch.Tensor) else _as_tuple(result))
        waits = behaviour.may_hold_the_host and hold_of(behaviour.name, args, kwargs, self._is_on_gpu)
        if waits and outputs:
            machine.wait_on_host(lane.clock)  # for sizes or indices; the kernel that fills the result follows
        for output in outputs:
            if machine.block_of(output) is None and not self._stays_on_the_host(behaviour, output, inputs):
                machine.allocate(output, device)
                writes.append(output)
        if behaviour.name not in _UNWRITTEN:
            accesses = machine.accesses(reads, writes)
            if on_host := [access for access in accesses if access.block.owner is None]:
                machine.run_on_host(on_host)
                accesses = [access for access in accesses if access.block.owner]
            machine.run(lane, accesses)
        if behaviour.name == "_local_scalar_dense":
            self.engine.read_back(args[0], device)
        elif waits and not outputs:
            machine.wait_on_host(lane.clock)
        return result

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return self.machine.device_of(tensor) is not None

    def _common_device(
        self, behaviour: _Behaviour, inputs: list[torch.Tensor], args: Sequence[Any]
    ) -> int | None:
        places = [self.machine.device_of(tensor) for tensor in inputs]
        device = next((place for place in places if place is not None), None)
        if device is None or places.count(device) == len(places):
            return device
        # A 0-d host tensor passes as a scalar, unless it is the one written to.
        exempt = {id(tensor) for tensor in inputs if tensor.dim() == 0}
        exempt -= {id(args[i]) for i, _ in behaviour.written if i < len(args)}
        if behaviour.name in _TAKE_HOST_INDICES and places[0] is not None:
            exempt |= {id(index) for index in args[1]}
        for tensor, place in zip(inputs, places, strict=True):
            allowed = place is None and (id(tensor) in exempt or behaviour.name in _TAKE_HOST_TENSORS)
            if place != device and not allowed:
                other = "cpu" if place is None else f"cuda:{place}"
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"cuda:{device} and {other}! (in {behaviour.name})"
                )
        return device

    @staticmethod
    def _stays_on_the_host(behaviour: _Behaviour, output: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
        is_batch_sizes = behaviour.name == "_pack_padded_sequence" and output.dtype == torch.int64
        return is_batch_sizes or output.is_meta or any(output is tensor for tensor in inputs)


def _as_tuple(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else ()
