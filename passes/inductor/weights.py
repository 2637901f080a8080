"""How Inductor lowers the ops on offloaded weights."""

from typing import Any

from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from fxpasses.analysis.dialect import (
    Fetch,
    FetchChosen,
    FetchRows,
    MultiplyExperts,
    NoteWrite,
    ParkGradient,
    ReleaseWeights,
    Store,
)
from fxpasses.analysis.dialect.weights import UNKNOWN, WATCHED
from fxpasses.analysis.graph.nodes import argument, value_of
from fxpasses.analysis.torch_internals import expression_of

from . import patches
from .ordering import call_directly, call_in_order, storage_box, writes_python
from .transfers import own_allocation


def _as_traced(tensor: Any, name: str, position: int = 0) -> Any:
    """An argument with the strides that the op's result was traced with."""
    strides = value_of(argument(V.graph.current_node, position, name)).stride()
    return ir.ExternKernel.require_exact_strides(tensor, [*map(expression_of, strides)])


def _last_call() -> Any:
    return next(each for each in reversed(V.graph.operations) if isinstance(each, ir.FallbackKernel))


def _never_reused(result: Any) -> None:
    """Inductor frees an alias at its last use, and never overwrites it or keeps it for an activation."""
    buffer = V.graph.get_buffer(result.get_name())
    buffer.get_inputs_that_alias_output = lambda: [buffer.get_name()]  # type: ignore[union-attr,method-assign]


def _fetch(weight: Any, access: str, for_backward: bool, after: Any, is_pinned: bool) -> Any:
    arguments = _as_traced(weight, "weight"), access, for_backward, None, is_pinned
    is_released = bool(ReleaseWeights.all_in(V.graph.current_node.graph))
    if is_released:
        result = call_in_order(Fetch.op, *arguments)
    else:
        # `ScheduleWeights` has not run, and the scheduler would be free to fetch every weight at the start.
        if after is not None:
            after.realize()
        result = ir.TensorBox.create(call_directly(Fetch.op, *arguments))
        if after is not None and (name := storage_box(after).maybe_get_name()) in V.graph.name_to_buffer:
            V.graph.additional_buffer_deps[_last_call().get_operation_name()].add(name)
    own_allocation(result)
    _never_reused(result)
    _prepare_for_cuda_graphs(is_pinned)
    if writes_python():
        way = "borrow_until_released" if is_released and access in (UNKNOWN, WATCHED) else "borrow"
        vars(V.graph).setdefault("fxpasses_fetches", []).append((_last_call(), result.get_name(), way))
        patches.wrap_method(V.graph, "finalize", _borrow_what_is_only_read)
    return result


def _borrow_what_is_only_read(graph: Any, finalize: Any) -> None:
    """Such a fetch may give the weight itself or an upload made ahead. The others give a private copy."""
    finalize()
    results = set(graph.get_output_names())
    kept = {*graph.mutated_buffers, *graph.mutated_inputs}
    for buffer in graph.buffers:
        if not isinstance(buffer, ir.MultiOutput):
            kept.update(name for name in buffer.get_inputs_that_alias_output() if name != buffer.get_name())
        kept.update(buffer.get_mutation_names())
    for operation in graph.operations:
        if _has_subgraphs(operation):
            kept.update(read.name for read in operation.get_reads())
    for call, result, way in graph.fxpasses_fetches:
        # The weight itself may be a result, as one that is saved for backward is.
        if result not in results and kept.isdisjoint({result, *(read.name for read in call.get_reads())}):
            call.python_kernel_name = f"torch.ops.{Fetch.op}.{way}"


def _has_subgraphs(operation: Any) -> bool:
    """torch 2.11 has no method that tells."""
    return any(isinstance(part, ir.Subgraph) for part in tree_leaves(list(vars(operation).values())))


def _fetch_rows(table: Any, ids: Any, wraps: bool, is_pinned: bool) -> Any:
    operands = _as_traced(table, "table"), _as_traced(ids, "ids", 1)
    return _read_chosen(FetchRows.op, *operands, wraps, is_pinned)


def _multiply_experts(rows: Any, stack: Any, offsets: Any, matmul: str, is_pinned: bool) -> Any:
    operands = _as_traced(rows, "rows"), _as_traced(stack, "stack", 1), offsets
    return _read_chosen(MultiplyExperts.op, *operands, matmul, is_pinned)


def _fetch_chosen(stack: Any, rows: Any, offsets: Any, is_pinned: bool) -> Any:
    result = _read_chosen(FetchChosen.op, _as_traced(stack, "stack"), rows, offsets, is_pinned)
    _never_reused(result)
    return result


def _read_chosen(op: Any, *arguments: Any) -> Any:
    result = ir.TensorBox.create(call_directly(op, *arguments))
    own_allocation(result)
    _prepare_for_cuda_graphs(is_pinned=arguments[-1])
    return result


def _prepare_for_cuda_graphs(is_pinned: bool) -> None:
    if not is_pinned:
        V.graph.disable_cudagraphs_reason = "some of the offloaded weights are not pinned"
    elif config.triton.cudagraphs and writes_python():
        # Inductor captures again when a weight has moved, so the weight need not stay where it is.
        patches.wrap_method(_last_call(), "codegen_kwargs", _with_a_free_address)
        patches.wrap_method(_last_call(), "codegen", _drop_uploads_at_the_end)


def _with_a_free_address(call: Any, codegen_kwargs: Any, *args: Any, **kwargs: Any) -> list[str]:
    return [*codegen_kwargs(*args, **kwargs), "keeps_address=False"]


def _drop_uploads_at_the_end(call: Any, codegen: Any, wrapper: Any) -> None:
    """Inductor lets nothing but its results outlive a captured function."""
    vars(wrapper).setdefault("fxpasses_devices", set()).add(call.get_device())
    patches.wrap_method(wrapper, "generate_return", _write_drops)
    codegen(wrapper)


def _write_drops(wrapper: Any, generate_return: Any, *args: Any) -> None:
    for device in sorted(wrapper.fxpasses_devices, key=str):
        wrapper.wrapper_call.writeline(f"torch.ops.{ReleaseWeights.op}.drop(torch.{device!r})")
    generate_return(*args)


def _release(device: Any) -> None:
    call_in_order(ReleaseWeights.op, device)
    # With no device it would count as the host's work, and split a CUDA graph in two.
    _last_call().layout = ir.NoneLayout(device=device)


def _store(weight: Any, value: Any) -> None:
    weight.realize()
    V.graph.mark_buffer_mutated(weight.get_name())
    call_in_order(Store.op, weight, value)


def _note_write(weight: Any) -> None:
    call_in_order(NoteWrite.op, weight)


def _park_gradient(gradient: Any, weight: Any) -> Any:
    gradient = _as_traced(gradient, "gradient")
    result = call_in_order(ParkGradient.op, gradient, weight)
    # The download is still reading the one, and filling the other.
    for each in (gradient, result):
        if each.get_name() in V.graph.name_to_buffer:
            _never_reused(each)
    own_allocation(result)
    return result


_LOWERINGS: dict[Any, Any] = {
    Fetch: _fetch,
    FetchChosen: _fetch_chosen,
    FetchRows: _fetch_rows,
    MultiplyExperts: _multiply_experts,
    NoteWrite: _note_write,
    ParkGradient: _park_gradient,
    ReleaseWeights: _release,
    Store: _store,
}
for _op, _lowering in _LOWERINGS.items():
    lowering.register_lowering(_op.op, type_promotion_kind=None)(_lowering)
