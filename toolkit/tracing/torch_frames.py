"""Hands each graph of a function to a backend, across graph breaks."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from fxpasses import emulator
from fxpasses.analysis.graph.source_lines import SourceLine, is_torch_file
from fxpasses.analysis.torch_internals import size_hint
from fxpasses.emulator.torch_driver import CONVERT_FRAME, patched
from fxpasses.passes.infra.remarks import Remark

from .torch_tracing import Backend

# What Dynamo raises where it would break the graph, when it is asked for a whole one.
GRAPH_BREAK = (Unsupported, UserError)
_VIRTUAL_GPU = str(Path(emulator.__file__).parent)


def run_in_parts(
    call: Callable[[], Any],
    backend: Backend,
    dynamic: bool | None,
    compiling: Callable[[], AbstractContextManager[Any]],
) -> Any:
    """Each frame is traced inside `compiling()`. Nothing stays in Dynamo's caches."""
    codes = set()

    def convert(wrapper: Any, frame: Any, *rest: Any) -> Any:
        if frame.f_code.co_filename.startswith(_VIRTUAL_GPU):
            return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
        # The virtual GPU looks away only while Dynamo traces.
        with compiling():
            converted = CONVERT_FRAME(wrapper, frame, *rest)
        if converted.guarded_code:
            codes.add(frame.f_code)
        return converted

    settings = torch._dynamo.config.patch(
        recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize, automatic_dynamic_shapes=False
    )
    with settings, patched({convert_frame.CatchErrorsWrapper: {"__call__": convert}}):
        try:
            return torch._dynamo.optimize(backend, dynamic=dynamic)(call)()
        finally:
            for code in codes:
                reset_code(code)


def break_after(graph: fx.GraphModule) -> Remark | None:
    """Why Dynamo ended this graph, unless its function returned."""
    reason: Any = graph.compile_subgraph_reason
    if not reason.graph_break:
        return None
    frames = [frame for frame in reason.user_stack if not is_torch_file(frame.filename)] or reason.user_stack
    line = SourceLine(frames[-1].filename, frames[-1].lineno) if frames else SourceLine("<unknown>", 0)
    cause = reason.reason.strip().splitlines()[0]
    cause = "a branch on a tensor's value" if cause.startswith("generic_jump") else cause
    message = f"the graph ends here, and no copy is moved past its end: {cause}"
    return Remark("graph-break", False, message, line, "remove the break, or upload before it")


def identity_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """The same for two traces that one compiled graph can serve."""
    facts = [
        (value.shape, value.stride(), value.requires_grad)
        if isinstance(value, torch.Tensor)
        else size_hint(value)
        for value in inputs
        if isinstance(value, (torch.Tensor, torch.SymInt))
    ]
    text = graph.print_readable(print_output=False, include_device=True)
    return repr((text, facts, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")))
