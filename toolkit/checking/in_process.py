"""Runs a program under the virtual GPU, where the simulated card cannot be had."""

import _thread
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

from fxpasses.virtual import virtual_gpu

from .findings import INTERRUPTED, Ending, Findings, stopped_after

_STDOUT, _STDERR = 1, 2


def check_in_process(
    arguments: Sequence[str], devices: int, max_seconds: float | None, output: TextIO
) -> Findings:
    """`arguments` are Python's. What the program prints goes to `output`."""
    start = time.monotonic()
    children = _children_print_to_stderr() if output is sys.stderr else nullcontext()
    with virtual_gpu(devices) as gpu, redirect_stdout(output), children:
        # Held to the end of the block: what the script still holds when it exits is never freed early.
        result = _run(arguments, max_seconds)
    is_late = max_seconds is not None and time.monotonic() - start >= max_seconds
    if isinstance(result, KeyboardInterrupt):
        return Findings([gpu._machine], stopped_after(max_seconds or 0) if is_late else INTERRUPTED)
    return Findings([gpu._machine], Ending(_failure(result)))


@contextmanager
def _children_print_to_stderr() -> Iterator[None]:
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        os.dup2(saved, _STDOUT)
        os.close(saved)


def _run(arguments: Sequence[str], max_seconds: float | None) -> dict[str, Any] | BaseException:
    is_module, command = arguments[0] == "-m", list(arguments[1:])
    folder = os.getcwd() if is_module else str(Path(command[0]).resolve().parent)
    timer = threading.Timer(max_seconds or threading.TIMEOUT_MAX, _thread.interrupt_main)
    # A shell's background job ignores that signal, and so would never be stopped.
    on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    earlier_threads = set(threading.enumerate())
    with mock.patch.object(sys, "argv", command), mock.patch.object(sys, "path", [folder, *sys.path]):
        try:
            if is_module:
                names = runpy.run_module(command[0], run_name="__main__", alter_sys=True)
            else:
                names = runpy.run_path(command[0], run_name="__main__")
            _join_threads_but(earlier_threads)
        except BaseException as error:
            return error
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, on_interrupt)
    return names


def _join_threads_but(earlier: set[threading.Thread]) -> None:
    """As Python does at its exit. A pool's threads end only then."""
    pooled = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    while running := [t for t in threading.enumerate() if not (t.daemon or t in earlier or t in pooled)]:
        running[0].join(0.1)


def _failure(result: dict[str, Any] | BaseException) -> str | None:
    if isinstance(result, SystemExit):
        return f"the script exited with {result.code!r}" if result.code else None
    if isinstance(result, BaseException):
        traceback.print_exception(result)
        return f"the script raised {type(result).__name__}: {result}"
    return None
