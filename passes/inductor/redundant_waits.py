"""Leaves out a host wait that a blocking copy makes needless.

`host_sync` cannot count on such a copy, since Inductor may move it or delete it. Here the order is final.
A blocking copy has the host wait for the whole stream, so it stands in for a wait just behind it, and
for an earlier one if the host only queues work on that stream in between. That may be the
wait with which a blocking upload ends.

An async upload with a wait just behind it becomes a blocking one, which spares the time of a Python op.
"""

import itertools
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch._inductor import ir
from torch._inductor.dependencies import WeakDep
from torch._inductor.virtualized import V

from fxpasses.analysis.dialect import TransferInto, WaitOnHost
from fxpasses.analysis.graph.user_streams import uses_streams

from . import patches
from .ordering import chain_of, writes_python

# What a step does to a GPU's current stream. Any other step may have the host touch memory.
_Step = tuple[Literal["queues", "blocks", "wait"], torch.device] | None


class _Plan(NamedTuple):
    """By the names of the operations."""

    # The waits that are left out, and the blocking copies whose wait could be.
    redundant: set[str]
    waiting_uploads: set[str]


# For each graph, the devices of its waits, by the name of the operation.
_waits: WeakKeyDictionary[Any, dict[str, torch.device]] = WeakKeyDictionary()
_plans: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()


def leave_out_if_redundant(device: torch.device) -> None:
    """For the wait that has just been lowered."""
    graph, chain = V.graph, chain_of(V.graph)
    if writes_python():
        _waits.setdefault(graph, {})[chain.last_link.get_operation_name()] = device
        patches.wrap_method(chain.last_link, "codegen", _write_wait)


def let_upload_take_or_shed_a_wait(upload: Any) -> None:
    if writes_python():
        patches.wrap_method(upload, "codegen", _write_upload)


def _write_wait(wait: Any, codegen: Any, wrapper: Any) -> None:
    if wait.get_operation_name() not in _plan_of(V.graph).redundant:
        codegen(wrapper)
    elif wait.op_overload._schema.returns:
        wrapper.writeline(f"{wait.get_name()} = {wait.inputs[0].codegen_reference()}")


def _write_upload(upload: Any, codegen: Any, wrapper: Any) -> None:
    name, plan = upload.get_operation_name(), _plan_of(V.graph)
    if name in plan.waiting_uploads:
        upload.constant_args = (False,)
    # `host_sync` makes such an upload blocking. Any other stays as the program and stock have it.
    elif name in plan.redundant and upload.inputs[0].get_name() in V.graph.mutated_inputs:
        upload.constant_args = (True,)
    codegen(wrapper)


def _plan_of(graph: Any) -> _Plan:
    if graph not in _plans:
        on_one_stream = [] if uses_streams(graph.module.graph) else graph.scheduler.nodes
        nodes = [node for node in on_one_stream if not isinstance(node.node, (ir.MultiOutput, ir.NopKernel))]
        redundant = _find_redundant(nodes, _waits.get(graph, {}))
        taken = {
            wait.get_name(): upload.get_name()
            for upload, wait in itertools.pairwise(nodes)
            if wait.get_name() not in redundant and _can_take(upload.node, wait.node, _waits.get(graph, {}))
        }
        _plans[graph] = _Plan(redundant | taken.keys(), set(taken.values()))
    return _plans[graph]


def _find_redundant(nodes: list[Any], waits: dict[str, torch.device]) -> set[str]:
    redundant: set[str] = set()
    pending: list[str] = []
    previous: _Step = None
    for node in nodes:
        name = node.get_name()
        step: _Step = ("wait", waits[name]) if name in waits else _step_of(node)
        pending = pending if step and previous and previous[1] == step[1] else []
        if step and step[0] == "blocks":
            redundant.update(pending)
            pending = [name]
        elif step and step[0] == "wait" and previous == ("blocks", step[1]):
            redundant.add(name)
            continue
        elif step and step[0] == "wait":
            pending.append(name)
        previous = step
    return redundant


def _can_take(upload: Any, wait: Any, waits: dict[str, torch.device]) -> bool:
    """Whether it can be a blocking one, in place of the wait that follows it."""
    if not (isinstance(upload, ir.DeviceCopy) and getattr(wait, "op_overload", None) is WaitOnHost.op):
        return False
    device = upload.get_device()
    is_on_its_stream = waits.get(wait.get_operation_name()) == device
    return is_on_its_stream and _copy_step(upload, upload.inputs[0], is_blocking=True) == ("blocks", device)


def _step_of(node: Any) -> _Step:
    operation = node.node
    if isinstance(operation, ir.DeviceCopy):
        return _copy_step(operation, operation.inputs[0], is_blocking=not operation.constant_args[0])
    if getattr(operation, "op_overload", None) is TransferInto.op:
        non_blocking, awaited = operation.constant_args[:2]
        target, source = operation.inputs
        return _copy_step(target, source, is_blocking=awaited or not non_blocking)
    if isinstance(operation, ir.ExternKernel) and not isinstance(operation, ir.ExternKernelOut):
        return None
    accesses = (access for access in node.read_writes.reads_and_writes() if not isinstance(access, WeakDep))
    devices = {node.get_device(), *(_device_of(access.name) for access in accesses)}
    return ("queues", node.get_device()) if len(devices) == 1 and node.is_gpu() else None


def _device_of(buffer_name: str) -> torch.device | None:
    buffer = V.graph.try_get_buffer(buffer_name)
    return None if buffer is None else buffer.get_device()


def _copy_step(target: Any, source: Any, is_blocking: bool) -> _Step:
    """Only for one range of bytes, since any other copy may go through a temporary on the host."""
    gpus = [tensor.get_device() for tensor in (target, source) if tensor.get_device().type != "cpu"]
    ours, theirs = target.get_layout(), source.get_layout()
    is_alike = (ours.dtype, list(ours.size)) == (theirs.dtype, list(theirs.size))
    if len(gpus) != 1 or not (is_alike and ours.is_contiguous() and theirs.is_contiguous()):
        return None
    # A blocking copy of nothing waits for nothing.
    has_elements = V.graph.sizevars.statically_known_gt(target.get_numel(), 0)
    return "blocks" if is_blocking and has_elements else "queues", gpus[0]
