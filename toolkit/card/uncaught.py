"""Tells `fxpasses check` of the exception that ends a process."""

import json
import sys
from types import TracebackType


def trace_uncaught_exceptions() -> None:
    show = sys.excepthook

    def trace_and_show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        from .driver import library

        library.card_trace(json.dumps(["exception", f"{kind.__name__}: {error}"]).encode())
        show(kind, error, frames)

    sys.excepthook = trace_and_show
