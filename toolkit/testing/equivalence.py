"""`assert_equivalent`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.nodes import value_of
from fxpasses.passes.infra.switches import config
from fxpasses.pipeline import Pipeline
from fxpasses.tracing.recording import Recording
from fxpasses.tracing.torch_exported import callable_and_inputs
from fxpasses.tracing.torch_target import compiling_for_a_gpu
from fxpasses.tracing.torch_tracing import Backend, Traced
from fxpasses.virtual.opening import some_gpu

from .capturing import stage_named
from .inputs import copies_of, other_sizes
from .outcomes import first_difference, outcome_of
from .watching import PassFailure, Watched, watched


class _Done(BaseException):
    """Leaves the function before it can write back any state."""


def assert_equivalent(
    a_pass: Callable[..., Any],
    function: Callable[..., Any] | torch.export.ExportedProgram,
    /,
    *args: Any,
    stage: str | None = None,
    dynamic: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fires: bool | None = None,
) -> None:
    """Fails unless `function(*args)` behaves the same with the pass, or pipeline, as without it.

    It checks values, gradients, strides, input mutation, aliasing, guards, idempotence and hazards, on
    up to three shapes if sizes are dynamic. The graphs run op by op, on copies of their inputs.
    It also fails if the compile never comes to the pass.

    Args:
        a_pass: A pass, a pipeline or a function of a graph.
        function: A function or a module with no graph break, or an `ExportedProgram`.
        args: The example arguments.
        stage: The one stage at which to run the pass. By default, those that it declares.
        dynamic: As for `torch.compile`.
        kwargs: The example keyword arguments.
        rtol: The relative tolerance, as for `torch.testing.assert_close`.
        atol: The absolute tolerance.
        fires: True fails if the pass changes no graph, and False if it changes one.

    >>> from fxpasses.passes import LowerTransfers
    >>> assert_equivalent(LowerTransfers(), lambda x: x.cuda().sin(), torch.randn(4), dynamic=True)
    """
    __tracebackhide__ = True
    function, args, kwargs = callable_and_inputs(function, args, kwargs)
    at = None if stage is None else stage_named(stage)

    def failure(passes: list[Watched]) -> PassFailure | None:
        return _failure(passes, function, args, kwargs, dynamic, rtol=rtol, atol=atol)

    if whole := failure(passes := watched(a_pass, at)):
        # Of several passes, the one to blame is the last of the fewest that fail.
        fewer = (failure(watched(a_pass, at)[:count]) for count in range(1, len(passes)))
        raise next(filter(None, fewer), whole)
    if not any(each.runs for each in passes):
        names = ", ".join(each.name for each in passes)
        raise AssertionError(f"{names} never ran: compiling this function gave no graph at its stages")
    fired = [each for each in passes if each.diffs]
    if fires is not None and fires != bool(fired):
        culprit = (fired or passes)[-1]
        raise PassFailure(culprit, "firing", "it never fired" if fires else "it fired, and should not have")


def call_up_to_the_graph(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dynamic: bool | None,
    backend: Backend,
) -> None:
    """What `backend` returns gets the graph's real inputs, parameters included. Nothing else is run."""

    def stopping(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        take = backend(graph, inputs)

        def run(*values: Any) -> None:
            take(*values)
            raise _Done

        return run

    with some_gpu(), torch.random.fork_rng(devices=[]), config.patch(strict=True, disable=False):
        with compiling_for_a_gpu():
            traced = Traced(function, stopping, dynamic)
            traced.compile(args, kwargs)
        with suppress(_Done):
            traced(*args, **kwargs)


def _failure(
    passes: list[Watched],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dynamic: bool | None,
    **tolerances: Any,
) -> PassFailure | None:
    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        placeholders = graph.graph.find_nodes(op="placeholder")
        names, examples = [n.name for n in placeholders], [value_of(n) for n in placeholders]
        stock = Recording(Pipeline([])).compile(copy.deepcopy(graph), inputs, {})
        changed = Recording(Pipeline(passes)).compile(graph, inputs, {})

        def compare(*values: Any) -> None:
            for sizes in (None, *other_sizes(examples)):
                given, again = (copies_of(values, examples, sizes) for _ in range(2))
                shapes = [tuple(value.shape) for value in given if isinstance(value, torch.Tensor)]
                try:
                    expected = outcome_of(stock, given, names)
                except (RuntimeError, IndexError):
                    # Repeated values can break a rule that no guard states, such as rising offsets.
                    if sizes:
                        continue
                    raise
                try:
                    difference = first_difference(outcome_of(changed, again, names), expected, **tolerances)
                except Exception as error:
                    difference = "values", f"the changed graph raises {type(error).__name__}: {error}"
                if difference:
                    check, detail = difference
                    raise PassFailure(passes[-1], check, detail + f"\nInput shapes: {shapes}" * bool(sizes))

        return compare

    try:
        call_up_to_the_graph(function, args, kwargs, dynamic, backend)
    except Exception as error:
        # Dynamo and Inductor each wrap an error from a pass.
        cause: BaseException | None = error
        while cause and not isinstance(cause, PassFailure):
            cause = getattr(cause, "inner_exception", None)
        if not isinstance(cause, PassFailure):
            raise
        return cause.with_traceback(None)
    return None
