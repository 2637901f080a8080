"""How Inductor lowers the stream ops. It sees one stream, cut by calls that no work crosses."""

import functools
from typing import Any

from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V

from . import definitions as ops
from .torch_ordering import call_in_order, chain_of, storage_box

_GUARD = """
from fxpasses.passes.ops.stream_runtime import restoring_streams
call = restoring_streams(call)
"""


def _take_charge() -> None:
    graph: Any = V.graph
    if "codegen" not in vars(graph):
        graph.disable_cudagraphs_reason = "the graph uses streams of its own"
        graph.codegen = functools.partial(_codegen, graph, graph.codegen)


def _codegen(graph: Any, codegen: Any) -> Any:
    chain = chain_of(graph)
    chain.catch_up(graph)
    # Misaligned inputs are then copied before the graph, not on whichever stream reads them first.
    graph.inputs_to_check = ()
    # Inductor's reuse knows nothing of streams or records; the caching allocator's does.
    with config.patch(allow_buffer_reuse=False, inplace_buffers=False, graph_partition=False):
        wrapper, kernels = codegen()
    if chain.is_strict and not graph.cpp_wrapper:
        wrapper.value += _GUARD
    return wrapper, kernels


def _is_forwards(*handles: str | None) -> bool:
    """AOTAutograd copies ops with side effects into backward, where the program's streams are gone."""
    return V.graph.is_backward and any(str(handle).startswith(("user:", "event:")) for handle in handles)


def _stream_call(op: Any, *args: Any) -> None:
    if not _is_forwards(*args):
        _take_charge()
        call_in_order(op, *args)


def _record_stream(tensor: Any, stream: str) -> None:
    if not _is_forwards(stream):
        _take_charge()
        ir.FallbackKernel.create(ops.record_stream, _whole(tensor), stream)


def _keep_alive(tensor: Any) -> None:
    _take_charge()
    if chain_of(V.graph).is_strict:
        call_in_order(ops.keep_alive, _whole(tensor))
    else:
        # Nothing holds this op after its join, so the buffer stays until the graph ends.
        V.graph.never_reuse_buffers.add(_whole(tensor).get_name())


def _whole(tensor: Any) -> Any:
    """The buffer itself: a view that strides cannot express would be passed as a copy."""
    tensor.realize()
    return ir.TensorBox(storage_box(tensor))


_LOWERINGS: dict[Any, Any] = {
    **{op: functools.partial(_stream_call, op) for op in (ops.sync, ops.enter_stream, ops.leave_stream)},
    ops.record_stream: _record_stream,
    ops.keep_alive: _keep_alive,
    ops.stream_boundary: lambda tensors: None,
    ops.stream_plan: lambda digest, repair: None,
}
for _op, _lowering in _LOWERINGS.items():
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)
