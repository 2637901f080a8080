"""Keeps Inductor from reusing a host buffer that a copy may still be using, or that is pinned."""

from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import ir
from torch._inductor.codegen.wrapper import FreeLine
from torch._inductor.virtualized import V

from . import patches

# For each graph, the names of the buffers that `keep_from_reuse` has kept.
_kept: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def keep_from_reuse(tensor: Any) -> None:
    """The host could otherwise write its next result over a pinned buffer that is still being copied,
    or hand the caller a pinned one."""
    if tensor.get_device().type != "cpu":
        return
    tensor.realize()
    graph, name = V.graph, tensor.get_name()
    buffer = graph.try_get_buffer(name)
    if not isinstance(buffer, ir.ComputedBuffer) or buffer.get_layout().is_pinned:
        graph.never_reuse_buffers.add(name)
        _kept.setdefault(graph, set()).add(name)
        patches.wrap_method(graph, "init_wrapper_code", _free_what_is_kept)


def _free_what_is_kept(graph: Any, init_wrapper_code: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor would hold each to the graph's end. torch reuses a pinned block only after its copies."""
    init_wrapper_code(*args, **kwargs)
    patches.wrap_method(graph.wrapper_code, "codegen_free", _write_free)


def _write_free(wrapper: Any, codegen_free: Any, buffer: Any) -> None:
    codegen_free(buffer)
    if isinstance(buffer, ir.OperationBuffer) and buffer.get_name() in _kept.get(V.graph, ()):
        wrapper.freed.add(buffer.get_name())
        wrapper.writeline(FreeLine(wrapper, buffer))


def keep_results_pageable(graph: Any, finalize: Any) -> None:
    """Inductor would compute one in the place of a pinned buffer, and pins a `cat` of pinned tensors."""
    results = set(graph.get_output_names())
    for buffer in graph.buffers:
        if isinstance(buffer, ir.ConcatKernel) and buffer.get_name() in results:
            buffer.get_layout().is_pinned = False
        elif getattr(buffer.get_output_spec(), "is_pinned", False):
            graph.never_reuse_buffers.add(buffer.get_name())
    finalize()
