"""`fxpasses explain`."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from fxpasses.explain import explain
from fxpasses.virtual import virtual_gpu

from .emitting import unpacked
from .errors import CommandError, writing


def explain_to(
    factory: Callable[[], Any],
    out: Path,
    trace: Path | None,
    dynamic: bool | None,
    backward: bool,
    options: dict[str, Any],
) -> int:
    for path in filter(None, (out, trace)):
        if not path.parent.is_dir() or path.is_dir():
            raise CommandError(f"cannot write a file at {path}")
    with nullcontext() if torch.cuda.is_available() else virtual_gpu():
        model, args, kwargs = unpacked(factory())
        with torch.set_grad_enabled(backward):
            report = explain(model, *args, kwargs=kwargs, dynamic=dynamic, options=options)
    print(report)
    with writing(out):
        report.save(out)
    if trace:
        with writing(trace):
            report.save_trace(trace)
    print(f"\nwrote {out}")
    return 1 if report.hazards else 0
