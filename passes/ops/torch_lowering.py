"""How Inductor lowers the transfer ops."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor

from fxpasses.analysis.aliases import is_view, storage_owners
from fxpasses.analysis.effects import written_by
from fxpasses.analysis.layout import traced_layout
from fxpasses.analysis.nodes import argument, op_name, value_of
from fxpasses.analysis.torch_internals import expression_of
from fxpasses.analysis.transfers import is_host_wait

from . import definitions as ops
from .torch_ordering import call_in_order

# For each graph, by the name of a start's result: its source as the start took it, packed if it had to be.
_sources: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
# For each graph, the nodes whose memory it writes to.
_overwritten: WeakKeyDictionary[fx.Graph, set[str]] = WeakKeyDictionary()
_USERS_KERNEL = "triton_kernel_wrapper_mutation"


def _packed(source: Any) -> Any:
    """The source in the result's strides, so that the copy is of one dense range."""
    strides = value_of(V.graph.current_node).stride()
    source.realize()  # or each of its other readers would get a copy of its own
    return ir.ExternKernel.require_exact_strides(source, [*map(expression_of, strides)])


def _keep_from_reuse(source: Any) -> None:
    """The host could otherwise write its next result over a pinned buffer that is still being copied.

    Such a buffer is also not freed before the graph ends, so one known to be pageable is left alone.
    """
    if source.get_device().type == "cpu":
        source.realize()
        buffer = V.graph.try_get_buffer(source.get_name())
        if not isinstance(buffer, ir.ComputedBuffer) or buffer.get_layout().is_pinned:
            V.graph.never_reuse_buffers.add(source.get_name())


def _is_inductors_own(device: torch.device, non_blocking: bool, pin: bool, copy_stream: bool) -> bool:
    """Whether Inductor's plain copy does the job, which spares the time of a Python op."""
    return not (copy_stream or pin or (non_blocking and device.type == "cpu"))


def _plain_copy(source: Any, device: torch.device, non_blocking: bool) -> Any:
    layout = traced_layout(value_of(V.graph.current_node))
    if layout and layout.contiguous:
        return lowering.to_device(source, device, copy=True, non_blocking=non_blocking)
    source = ir.ExternKernel.realize_input(_packed(source))
    V.graph.add_device_info(device)
    V.graph.add_device_info(source.get_device())
    target = ir.FixedLayout(device, source.get_dtype(), source.get_size(), source.get_stride())
    return ir.TensorBox.create(ir.DeviceCopy(target, [source], (non_blocking,)))


def _start(
    source: Any, device: torch.device, non_blocking: bool, pin: bool, copy_stream: bool, *plan: Any
) -> Any:
    if _is_inductors_own(device, non_blocking, pin, copy_stream):
        target = _plain_copy(source, device, non_blocking)
        if non_blocking and isinstance(target.data.data, ir.DeviceCopy):
            _keep_from_reuse(target.data.data.inputs[0])
        return target
    source = ir.ExternKernel.realize_input(_packed(source))
    _keep_from_reuse(source)
    target = call_in_order(ops.start_transfer, source, device, non_blocking, pin, copy_stream, *plan)
    _sources.setdefault(V.graph, {})[target.get_name()] = source
    _keep_from_reuse(target)
    _own_allocation(target)
    return target


def _keep_under_its_alias(target: Any) -> None:
    """Once a wait's result is written to, Inductor forgets that it shares the target's memory."""
    node = V.graph.current_node
    if node.graph not in _overwritten:
        _overwritten[node.graph] = _names_of_overwritten(node.graph)
    if node.name in _overwritten[node.graph]:
        V.graph.never_reuse_buffers.add(target.get_name())


def _names_of_overwritten(graph: fx.Graph) -> set[str]:
    """Narrower than `possibly_written`: a weight that a custom op only reads must still be freed."""
    owners = storage_owners(graph)
    written = {
        owners[target]
        for node in graph.nodes
        for target in (node.all_input_nodes if op_name(node) == _USERS_KERNEL else written_by(node))
    }
    return {node.name for node in graph.nodes if owners[node] in written}


def _own_allocation(target: Any) -> None:
    V.graph.unaligned_buffers.discard(target.get_name())
    # A Triton kernel needs the device guard that Inductor opens for the devices it knows of.
    V.graph.add_device_info(target.get_device())


def _wait(target: Any, source: Any, on_host: bool) -> Any:
    start = argument(V.graph.current_node, 0, "target")
    return _finish(target, _is_inductors_own(*start.args[1:5]), on_host)


def _finish(target: Any, is_plain_copy: bool, on_host: bool) -> Any:
    if is_plain_copy:
        return _wait_on_host(target, target.get_device()) if on_host else target
    source = _sources[V.graph][target.get_name()]
    waited = call_in_order(ops.wait_transfer, target, source, on_host, blocks_the_host=on_host)
    _keep_under_its_alias(target)
    _own_allocation(waited)
    return waited


def _wait_on_host(target: Any, device: torch.device) -> Any:
    waited = call_in_order(ops.wait_on_host, target, device, blocks_the_host=True)
    _keep_under_its_alias(target)
    if isinstance(V.graph.try_get_buffer(target.get_name()), ir.DeviceCopy):
        _own_allocation(waited)
    return waited


def _transfer(
    source: Any, device: torch.device, non_blocking: bool, pin: bool, awaited: bool, **marks: bool
) -> Any:
    """For a graph that no post-grad pass has split."""
    if source.get_device().type == device.type:
        return call_in_order(ops.transfer, _packed(source), device, non_blocking, pin, awaited)
    node = V.graph.current_node
    if device.type == "cpu":
        on_host = awaited or any(user.op != "output" for user in node.users)
    else:
        # A stream works in order, so one wait for the last upload covers them all.
        uploads = node.graph.find_nodes(op="call_function", target=ops.transfer) if awaited else ()
        on_host = awaited and not any(n > node and n.args[1] == device and n.args[4] for n in uploads)
    target = _start(source, device, non_blocking, pin, False, 0)
    return _finish(target, _is_inductors_own(device, non_blocking, pin, False), non_blocking and on_host)


def _transfer_into(target: Any, source: Any, non_blocking: bool, awaited: bool, **marks: bool) -> None:
    if target.get_device().type == "cpu" and _host_touches_target(V.graph.current_node):
        non_blocking = False
    source = ir.ExternKernel.realize_input(source)
    _keep_from_reuse(source)
    _keep_from_reuse(target)
    # Inductor would compute what still reads the old values only after it has placed the op.
    target.realize()
    V.graph.mark_buffer_mutated(target.get_name())
    call_in_order(ops.transfer_, target, source, non_blocking, awaited)


def _host_touches_target(copy: fx.Node) -> bool:
    """Whether the host uses the target of an in-place download with no wait before it."""
    owners = storage_owners(copy.graph)
    owner = owners[argument(copy, 0, "target")]
    waited: set[fx.Node] = set()
    node = copy.next
    while node.op != "output":
        inputs = [n for n in node.all_input_nodes if owners[n] is owner]
        if is_host_wait(node) or (is_view(node) and waited.issuperset(inputs)):
            waited.add(node)
        elif not waited.issuperset(inputs) and not is_view(node) and not _is_idle(node, len(inputs)):
            return True
        node = node.next
    return False


def _is_idle(node: fx.Node, operands_in_target: int) -> bool:
    """Another copy on the stream, or the write-back of an input into itself, which Inductor drops."""
    is_write_back = node.target is torch.ops.aten.copy_.default
    return node.target is ops.transfer_ or (is_write_back and operands_in_target == len(node.all_input_nodes))


def _pack(sources: list[Any], *layout: Any) -> Any:
    buffer = call_in_order(ops.pack, sources, *layout)
    _own_allocation(buffer)
    return buffer


def _unpack(buffer: Any, *layout: Any) -> list[Any]:
    views: Any = ir.FallbackKernel.create(ops.unpack, buffer, *layout)
    results = [ir.TensorBox.create(view) for view in views]
    for result in results:
        _own_allocation(result)
        # A result of the graph that took one over would share the whole buffer's storage.
        V.graph.never_reuse_buffers.add(result.get_name())
    return results


def _finish_uploads(sources: list[Any], device: torch.device) -> None:
    call_in_order(ops.finish_uploads, sources, device, blocks_the_host=True)


_LOWERINGS: dict[Any, Any] = {
    ops.transfer: _transfer,
    ops.transfer_: _transfer_into,
    ops.start_transfer: _start,
    ops.wait_transfer: _wait,
    ops.wait_on_host: _wait_on_host,
    ops.finish_uploads: _finish_uploads,
    ops.pack: _pack,
    ops.unpack: _unpack,
}
for _op, _lowering in _LOWERINGS.items():
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)


def _fake_pin_memory(mode: Any, op: Any, source: FakeTensor, device: Any = None) -> torch.Tensor:
    with mode:
        return source.new_empty_strided(source.shape, source.stride())


# torch has a placeholder here that fails the whole trace of `h.pin_memory()`.
fake_impls.op_implementations_dict[torch.ops.aten._pin_memory.default] = _fake_pin_memory
