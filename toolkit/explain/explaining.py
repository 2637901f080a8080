"""`explain`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram

from fxpasses.analysis import SourceLine
from fxpasses.analysis.cost.timeline import HOST
from fxpasses.passes import Remark, StreamRaceWarning
from fxpasses.pipeline import Passes, configured
from fxpasses.torch_compile import inductor_settings
from fxpasses.tracing.torch_exported import callable_and_inputs
from fxpasses.tracing.torch_target import has_real_gpu

from .answer import Answer, best_change, bottleneck_of
from .calls import Call, assumed_card
from .report import Report
from .schedules import measured
from .torch_inputs import named_tensors

_NO_EVENTS = "the profiler gave no GPU events, so the times are modelled and not measured"


def explain(
    function: Callable[..., Any] | ExportedProgram,
    /,
    *args: Any,
    pipeline: Passes | None = None,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    measure: bool = False,
) -> Report:
    """Reports what the pipeline does to `function(*args, **kwargs)`, beside stock Inductor.

    Nothing is run unless the function has a graph break, or `measure` is set.

    Args:
        function: A function, a module, or an `ExportedProgram`, which brings its own example inputs.
        args: The example arguments.
        pipeline: The passes to run in place of the default ones.
        dynamic: As for `torch.compile`.
        options: As for the backend. "fxpasses.profile" names the card to assume in place of your own GPU.
        kwargs: The example keyword arguments.
        measure: Take the times from a real GPU, and not from the cost model.
    """
    if measure and not has_real_gpu():
        raise ValueError("measure=True needs a real GPU; without it the times are modelled")
    passes, others = configured(pipeline, options)
    function, args, kwargs = callable_and_inputs(function, args, kwargs)
    card = assumed_card(passes, options or {})
    if any(getattr(each, "profile", card) is None for each in passes):
        passes, _ = configured(passes, {"fxpasses.profile": card.profile})
    named = named_tensors(function, args, kwargs)
    call = Call(passes, inductor_settings(None, others), card, named)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StreamRaceWarning)
        call.follow(function, args, kwargs, dynamic)
    for each in caught:
        if isinstance(each.message, StreamRaceWarning):
            call.hazards[each.message.hazard] = None  # mended in the graph, and still in the program
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    ours = call.whole("after")
    before, after, remarks = call.whole("before").schedule, ours.schedule, call.remarks()
    if measure:
        profiled = functools.partial(measured, function, args, kwargs, [t for _, t in named], dynamic=dynamic)
        own = {**others, "fxpasses.pipeline": passes}
        times = profiled(options=others), profiled(backend="fxpasses", options=own)
        if all(any(bar.lane != HOST for bar in schedule.bars) for schedule in times):
            before, after = times
        else:
            warnings.warn(_NO_EVENTS, stacklevel=2)
            remarks.insert(0, Remark("measure", False, _NO_EVENTS, SourceLine("<profiler>", 0)))
    answer = Answer(
        card.name,
        before.seconds / after.seconds,
        *bottleneck_of(ours),
        call.input_bytes["gpu"] + after.peak_bytes,
        call.input_bytes["pinned"] + ours.pinned_bytes,
        best_change(
            ours,
            bool(call.hazards),
            any(c.direction == "upload" for c in call.outside_copies),
            bool(call.breaks),
        ),
    )
    name = getattr(function, "__name__", type(function).__name__)
    return Report(
        name,
        before,
        after,
        call.stages,
        remarks,
        list(call.hazards),
        answer,
        call.outside_copies,
        call.memory,
    )
