"""How Inductor lowers the stream ops. It sees one stream, cut by barriers that no work crosses."""

import functools
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from . import definitions as ops

_GUARD = """
from fxpasses.passes.ops.stream_runtime import restoring_streams
call = restoring_streams(call)
"""


@dataclass
class _Barriers:
    last: str | None = None
    seen: int = 0

    def close_run(self, graph: Any) -> list[str]:
        """Orders the operations lowered since the last barrier after it, and gives their buffers."""
        run, self.seen = graph.operations[self.seen :], len(graph.operations)
        for operation in run if self.last else ():
            graph.additional_buffer_deps[operation.get_operation_name()].add(self.last)
        return [buffer.get_name() for operation in run for buffer in operation.get_outputs()[:1]]


_barriers: WeakKeyDictionary[Any, _Barriers] = WeakKeyDictionary()


def _take_charge() -> _Barriers:
    graph = V.graph
    if graph not in _barriers:
        _barriers[graph] = _Barriers()
        graph.disable_cudagraphs_reason = "the graph uses streams of its own"
        graph.codegen = functools.partial(_codegen, graph, graph.codegen)
    return _barriers[graph]


def _codegen(graph: Any, codegen: Any) -> Any:
    barriers = _barriers[graph]
    barriers.close_run(graph)
    # Misaligned inputs are then copied before the graph, not on whichever stream reads them first.
    graph.inputs_to_check = ()
    # Inductor's reuse knows nothing of streams or records; the caching allocator's does.
    with config.patch(allow_buffer_reuse=False, inplace_buffers=False, graph_partition=False):
        wrapper, kernels = codegen()
    if barriers.last and not graph.cpp_wrapper:
        wrapper.value += _GUARD
    return wrapper, kernels


def _barrier(op: Any, *args: Any) -> None:
    if _is_forwards(*args):
        return
    graph, barriers = V.graph, _take_charge()
    for value in tree_leaves(list(graph.env.values())):
        if isinstance(value, ir.TensorBox):
            _settle(value)
    earlier = barriers.close_run(graph)
    ir.FallbackKernel.create(op, *args)
    call = graph.operations[-1]
    graph.additional_buffer_deps[call.get_operation_name()].update(filter(None, (*earlier, barriers.last)))
    barriers.last, barriers.seen = call.get_name(), len(graph.operations)


def _settle(value: Any) -> None:
    """Or its reader would compute it, or a later `cat` would hand it memory, on another stream."""
    value.realize()
    storage = _storage(value)
    buffer = storage.data if isinstance(storage, ir.StorageBox) else storage
    if isinstance(buffer, ir.Buffer) and isinstance(buffer.layout, ir.FlexibleLayout):
        buffer.decide_layout()


def _record_stream(tensor: Any, stream: str) -> None:
    if not _is_forwards(stream):
        _take_charge()
        ir.FallbackKernel.create(ops.record_stream, _whole(tensor), stream)


def _is_forwards(*handles: str | None) -> bool:
    """AOTAutograd copies ops with side effects into backward, where the program's streams are gone."""
    return V.graph.is_backward and any(str(handle).startswith(("user:", "event:")) for handle in handles)


def _keep_alive(tensor: Any) -> None:
    if _take_charge().last:
        ir.FallbackKernel.create(ops.keep_alive, _whole(tensor))
    else:
        # No barrier holds this op after its join, so the buffer stays until the graph ends.
        V.graph.never_reuse_buffers.add(_whole(tensor).get_name())


def _whole(tensor: Any) -> Any:
    """The buffer itself: a view that strides cannot express would be passed as a copy."""
    tensor.realize()
    return ir.TensorBox(_storage(tensor))


def _storage(tensor: Any) -> Any:
    return tensor.data.unwrap_view() if isinstance(tensor.data, ir.BaseView) else tensor.data


for _op, _lowering in {
    **{op: functools.partial(_barrier, op) for op in (ops.sync, ops.enter_stream, ops.leave_stream)},
    ops.record_stream: _record_stream,
    ops.keep_alive: _keep_alive,
    ops.stream_boundary: lambda tensors: None,
    ops.stream_plan: lambda digest, repair: None,
}.items():
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)
