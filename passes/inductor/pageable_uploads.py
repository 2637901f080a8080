"""Spells out in the wrapper the upload that stays on the caller's stream if its source is pageable.

Our two ops do the same, but would add five times as much to the host's time for stock's copy:

    buf0 = empty_strided_cuda(...) if (buf0_stays := <pageable>) else start_transfer(source, ...)
    buf1 = buf0.copy_(source, True) if buf0_stays else wait_transfer(buf0, source, False)
"""

import functools
from typing import Any

from . import patches
from .ordering import writes_python


def branch_at_start(call: Any, target: Any, source: Any, budget: int) -> None:
    if writes_python():
        patches.wrap_method(call, "codegen", functools.partial(_write_start, target, source, budget))


def branch_at_wait(call: Any, target: Any, source: Any, on_host: bool) -> None:
    if writes_python():
        patches.wrap_method(call, "codegen", functools.partial(_write_wait, target, source, on_host))


def _write_start(target: Any, source: Any, budget: int, call: Any, codegen: Any, wrapper: Any) -> None:
    name, layout, host = target.get_name(), target.get_layout(), source.codegen_reference()
    line = wrapper.make_allocation(name, layout.device, layout.dtype, layout.size, layout.stride)
    stays = f"{name}_stays := 0 < {host}.nbytes <= {budget} and not {host}.is_pinned()"
    _write_otherwise(f"{line.partition(' = ')[2]} if ({stays})", call, codegen, wrapper)


def _write_wait(target: Any, source: Any, on_host: bool, call: Any, codegen: Any, wrapper: Any) -> None:
    name = target.get_name()
    copy = f"{name}.copy_({source.codegen_reference()}, {not on_host})"
    _write_otherwise(f"{copy} if {name}_stays", call, codegen, wrapper)


def _write_otherwise(branch: str, call: Any, codegen: Any, wrapper: Any) -> None:
    """Inductor writes `result = name(arguments)`."""
    call.python_kernel_name = f"{branch} else {call.python_kernel_name}"
    codegen(wrapper)
