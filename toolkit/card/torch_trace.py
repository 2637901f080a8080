"""The Python half of the trace that `fxpasses check` reads: source lines, and what each kernel touches.

native/trace.cpp writes the rest, and `fxpasses.checking.trace_reader` says what each message means.
"""

import ctypes
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload

from .driver import library, quick
from .footprints import Extent
from .program_lines import is_loading_a_module, program_line
from .torch_frames import hidden_from_dynamo
from .torch_memory import values_in
from .torch_op_accesses import touched_parts, written_arguments

IS_ON = bool(os.environ.get("FXPASSES_CARD_TRACE"))

_line_numbers: dict[tuple[str, int], int] = {}
_next_numbers = itertools.count(1)
_thread = threading.local()


def start() -> None:
    ctypes.PyDLL(os.environ["FXPASSES_CARD_ALLOCATIONS"]).card_trace_allocations()
    quick.card_find_lines_with(_line_finder)


@hidden_from_dynamo
def current_line() -> int:
    """The number by which the trace knows the program's line."""
    if not IS_ON:
        return 0
    line = program_line()
    if line not in _line_numbers:
        number = next(_next_numbers)
        _write("line", number, *line)
        _line_numbers[line] = number
    return _line_numbers[line]


_line_finder = ctypes.CFUNCTYPE(ctypes.c_int)(current_line)


def open_to_kernel(address: int, nbytes: int) -> None:
    """Lets the kernel that the card is running now touch host memory which other work has guarded."""
    if IS_ON and quick.card_is_host_memory(address):
        quick.card_open_to_kernel(address, nbytes)


def note_kernel(line: int, extents: Iterable[Extent]) -> None:
    """For the kernel that the card is running now."""
    if not IS_ON:
        return
    library.card_trace_kernel(line, json.dumps(extents := [*extents]).encode())
    for address, itemsize, shape, strides, is_write in extents:
        if quick.card_is_host_memory(address):
            length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            quick.card_guard_for_kernel(address, length * itemsize, is_write)


def extents_of(tensors: Iterable[torch.Tensor], is_write: bool) -> list[Extent]:
    return [Extent(t.data_ptr(), t.itemsize, t.shape, t.stride(), is_write) for t in tensors if t.numel()]


def note_op(line: int, op: OpOverload, arguments: dict[str, Any], results: Any) -> None:
    """The tensors are views of the card's memory."""
    if not IS_ON:
        return
    writes = values_in(torch.Tensor, [arguments.get(name) for _, name in written_arguments(op)])
    reads, writes = touched_parts(op, [*arguments.values()], values_in(torch.Tensor, arguments), writes)
    returns = op._schema.returns
    made = zip(returns, results if len(returns) > 1 and results else [results], strict=False)
    writes += values_in(torch.Tensor, [value for formal, value in made if formal.alias_info is None])
    note_kernel(line, [*extents_of(reads, False), *extents_of(writes, True)])


@contextmanager
def programs_copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> Iterator[None]:
    """Notes a copy between the host and a device, and none that it is made of."""
    if IS_ON and not getattr(_thread, "is_copying", False) and target.is_cuda != source.is_cuda:
        is_pinned = bool(quick.card_is_mapped((source if target.is_cuda else target).data_ptr()))
        if target.numel():
            _write("copy", current_line(), target.nbytes, non_blocking, is_pinned, is_loading_a_module())
    with own_copies():
        yield


@contextmanager
def own_copies() -> Iterator[None]:
    was_copying, _thread.is_copying = getattr(_thread, "is_copying", False), True
    try:
        yield
    finally:
        _thread.is_copying = was_copying


def _write(*message: Any) -> None:
    library.card_trace(json.dumps(message).encode())
