"""How Inductor lowers the transfer ops."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from fxpasses.analysis.dialect import (
    FinishUploads,
    HoldsHost,
    Join,
    MarkCallersWork,
    Pack,
    Start,
    TransferInto,
    Unpack,
    UnsplitTransfer,
    Wait,
    WaitForCallersWork,
    WaitIfPinned,
    WaitOnHost,
)
from fxpasses.analysis.graph.nodes import value_of
from fxpasses.analysis.graph.transfers import is_host_wait
from fxpasses.analysis.shapes.layout import traced_layout
from fxpasses.analysis.torch_internals import expression_of
from fxpasses.passes import host_sync

from . import patches
from .cuda_graphs import upload_into_graph_inputs
from .host_buffers import keep_from_reuse, keep_results_pageable
from .node_facts import is_dense, is_overwritten, is_returned
from .ordering import call_directly, call_in_order, chain_of, storage_box, writes_python
from .pageable_uploads import branch_at_start, branch_at_wait
from .redundant_waits import leave_out_if_redundant, let_upload_take_or_shed_a_wait

# For each graph, by the name of a start's result: its source as the start took it, packed if it had to be.
_sources: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _in_the_strides_of(node: fx.Node, tensor: Any) -> Any:
    """Strides decide whether a copy goes through a temporary, and the passes went by the traced ones."""
    tensor.realize()  # or each of its other readers would get a copy of its own
    return ir.ExternKernel.require_exact_strides(tensor, [*map(expression_of, value_of(node).stride())])


def _packed(source: Any) -> Any:
    """The source in the result's strides, so that the copy is of one dense range."""
    return _in_the_strides_of(V.graph.current_node, source)


def _is_inductors_own(device: torch.device, non_blocking: bool, pin: bool) -> bool:
    """Whether Inductor's plain copy does the job, which spares the time of a Python op."""
    return not (pin or (non_blocking and device.type == "cpu"))


def _plain_copy(source: Any, device: torch.device, non_blocking: bool) -> Any:
    layout = traced_layout(value_of(V.graph.current_node))
    if layout and layout.contiguous:
        return lowering.to_device(source, device, copy=True, non_blocking=non_blocking)
    source = ir.ExternKernel.realize_input(_packed(source))
    V.graph.add_device_info(device)
    V.graph.add_device_info(source.get_device())
    target = ir.FixedLayout(device, source.get_dtype(), source.get_size(), source.get_stride())
    return ir.TensorBox.create(ir.DeviceCopy(target, [source], (non_blocking,)))


def _needs_an_event(start: Start) -> bool:
    """A copy on the caller's stream does not, unless the host is to wait for it and for nothing later."""
    if start.copy_stream or start.into:
        return True
    is_awaited = any(map(is_host_wait, start.node.users))
    return is_awaited and not _is_inductors_own(start.device, start.non_blocking, start.pin)


def _start(source: Any, *plan: Any) -> Any:
    start = Start.of(V.graph.current_node)
    patches.wrap_method(V.graph, "finalize", keep_results_pageable)
    if start.copy_stream:
        # Each copy would split off another CUDA graph, which would copy the upload again.
        V.graph.disable_cudagraphs_reason = "fxpasses overlaps the graph's copies"
    if not _needs_an_event(start):
        return _on_the_callers_stream(source, start.device, start.non_blocking, start.pin)
    target = _call_copy(Start.op, source, *plan)
    if start.only_if_pinned and start.is_upload:
        branch_at_start(
            chain_of(V.graph).last_link, target, _sources[V.graph][target.get_name()], start.budget
        )
    return target


def _on_the_callers_stream(source: Any, device: torch.device, non_blocking: bool, pin: bool) -> Any:
    if not _is_inductors_own(device, non_blocking, pin):
        target = _call_copy(UnsplitTransfer.op, source, device, non_blocking, pin, False)
        if device.type == "cpu" and writes_python():
            result = storage_box(target).data
            # In torch 2.11 the call and its result are two operations.
            call: Any = result.inputs[0] if isinstance(result, ir.MultiOutput) else result
            call.codegen = functools.partial(_write_download, call, result.get_layout(), non_blocking)
        return target
    target = _plain_copy(source, device, non_blocking)
    upload_into_graph_inputs(V.graph)
    if non_blocking and isinstance(target.data.data, ir.DeviceCopy):
        read: Any = target.data.data.inputs[0]
        if is_returned(V.graph.current_node.all_input_nodes[0]):
            # Inductor has just pinned it, and the caller may overwrite it at once.
            getattr(V.graph.try_get_buffer(read.get_name()), "layout", read.get_layout()).is_pinned = False
        keep_from_reuse(read)
    if device.type != "cpu" and isinstance(target.data.data, ir.DeviceCopy):
        let_upload_take_or_shed_a_wait(target.data.data)
    return target


def _write_download(download: Any, layout: Any, non_blocking: bool, wrapper: Any) -> None:
    """The two lines of Inductor's own copy, which take half the host time of our op.

    Its own may land in a reused pageable buffer, and newer versions have the host wait for it at once.
    """
    name, place = download.get_name(), (layout.device, layout.dtype, layout.size, layout.stride)
    wrapper.writeline(wrapper.make_allocation(name, *place, is_pinned=True))
    wrapper.codegen_device_copy(download.inputs[0].codegen_reference(), name, non_blocking)


def _call_copy(op: Any, source: Any, *arguments: Any) -> Any:
    source = ir.ExternKernel.realize_input(_packed(source))
    keep_from_reuse(source)
    target = call_in_order(op, source, *arguments)
    _sources.setdefault(V.graph, {})[target.get_name()] = source
    keep_from_reuse(target)
    own_allocation(target)
    return target


def _keep_under_its_alias(target: Any) -> None:
    """Once a wait's result is written to, Inductor forgets that it shares the target's memory."""
    if is_overwritten(V.graph.current_node):
        V.graph.never_reuse_buffers.add(target.get_name())


def own_allocation(target: Any) -> None:
    V.graph.unaligned_buffers.discard(target.get_name())
    # A Triton kernel needs the device guard that Inductor opens for the devices it knows of.
    V.graph.add_device_info(target.get_device())


def _wait(target: Any, source: Any, on_host: bool) -> Any:
    start = Start.of(Wait.of(V.graph.current_node).target)
    if not _needs_an_event(start):
        return _wait_on_host(target, target.get_device()) if on_host else target
    source = _sources[V.graph][target.get_name()]
    waited = call_in_order(Wait.op, target, source, on_host, blocks_the_host=on_host)
    if start.only_if_pinned and start.is_upload:
        branch_at_wait(chain_of(V.graph).last_link, target, source, on_host)
    _keep_under_its_alias(target)
    own_allocation(waited)
    return waited


def _wait_on_host(target: Any, device: torch.device) -> Any:
    waited = call_in_order(WaitOnHost.op, target, device, blocks_the_host=True)
    leave_out_if_redundant(device)
    if target.get_name() in V.graph.mutated_buffers:
        # Inductor loses track of an alias of a buffer that has been written to, so this counts as a write.
        wait = chain_of(V.graph).last_link
        wait.mutation_outputs.append(
            ir.MutationOutput(ir.NoneLayout(device=target.get_device()), target, wait)
        )
        return target
    _keep_under_its_alias(target)
    is_ours = target.get_name() in _sources.get(V.graph, ())
    if is_ours or isinstance(V.graph.try_get_buffer(target.get_name()), ir.DeviceCopy):
        own_allocation(waited)
    return waited


def _transfer(
    source: Any, device: torch.device, non_blocking: bool, pin: bool, awaited: bool, **marks: bool
) -> Any:
    """For a graph that no post-grad pass has split."""
    patches.wrap_method(V.graph, "finalize", keep_results_pageable)
    if source.get_device().type == device.type:
        pinned = call_in_order(UnsplitTransfer.op, _packed(source), device, non_blocking, pin, awaited)
        keep_from_reuse(pinned)
        return pinned
    target = _on_the_callers_stream(source, device, non_blocking, pin)
    if not host_sync.host_waits_for(UnsplitTransfer.of(V.graph.current_node)):
        return target
    return _wait_on_host(target, source.get_device() if device.type == "cpu" else device)


def _transfer_into(target: Any, source: Any, non_blocking: bool, awaited: bool, **marks: bool) -> None:
    copy = TransferInto.of(V.graph.current_node)
    if target.get_device().type == "cpu" and host_sync.host_touches_target(copy):
        non_blocking = False
    target.realize()
    # A target whose strides are chosen already stays as it is, since a copy of it would not be filled.
    is_flexible = isinstance(target.data, ir.StorageBox) and isinstance(
        target.get_layout(), ir.FlexibleLayout
    )
    if is_flexible and is_dense(copy.target):
        _in_the_strides_of(copy.target, target)
    if is_dense(copy.source):
        source = _in_the_strides_of(copy.source, source)
    source = ir.ExternKernel.realize_input(source)
    keep_from_reuse(source)
    keep_from_reuse(target)
    # Inductor would compute what still reads the old values only after it has placed the op.
    V.graph.mark_buffer_mutated(target.get_name())
    call_in_order(TransferInto.op, target, source, non_blocking, awaited)


def _pack(op: Any, sources: list[Any], *layout: Any) -> Any:
    buffer = call_in_order(op, sources, *layout)
    own_allocation(buffer)
    return buffer


def _unpack(buffer: Any, *layout: Any) -> list[Any]:
    views: Any = call_directly(Unpack.op, buffer, *layout)
    results = [ir.TensorBox.create(view) for view in views]
    for result in results:
        own_allocation(result)
        # A result of the graph that took one over would share the whole buffer's storage.
        V.graph.never_reuse_buffers.add(result.get_name())
    return results


def _finish_uploads(sources: list[Any], device: torch.device) -> None:
    call_in_order(FinishUploads.op, sources, device, blocks_the_host=True)


def _mark_callers_work(device: torch.device) -> None:
    call_in_order(MarkCallersWork.op, device)


def _wait_for_callers_work(device: torch.device) -> None:
    call_in_order(WaitForCallersWork.op, device, blocks_the_host=True)


def _wait_if_pinned(inputs: list[Any], device: torch.device) -> None:
    call_in_order(WaitIfPinned.op, inputs, device)
    leave_out_if_redundant(device)
    patches.wrap_method(V.graph, "finalize", _hold_back_host_work)


def _hold_back_host_work(graph: Any, finalize: Any) -> None:
    """No value flows from `wait_if_pinned`, so the scheduler could put a host kernel in front of it."""
    wait = None
    for operation in graph.operations:
        if getattr(operation, "op_overload", None) is WaitIfPinned.op:
            wait = operation.get_name()
        elif wait and operation.get_device() == torch.device("cpu"):
            graph.additional_buffer_deps[operation.get_operation_name()].add(wait)
    finalize()


_LOWERINGS: dict[Any, Any] = {
    UnsplitTransfer.op: _transfer,
    TransferInto.op: _transfer_into,
    Start.op: _start,
    Wait.op: _wait,
    WaitOnHost.op: _wait_on_host,
    FinishUploads.op: _finish_uploads,
    HoldsHost.op: lambda device: None,
    MarkCallersWork.op: _mark_callers_work,
    WaitForCallersWork.op: _wait_for_callers_work,
    WaitIfPinned.op: _wait_if_pinned,
    Join.op: functools.partial(_pack, Join.op),
    Pack.op: functools.partial(_pack, Pack.op),
    Unpack.op: _unpack,
}
for _op, _lowering in _LOWERINGS.items():
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)
