"""`torch.compile(model, backend="fxpasses")`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxpasses.passes.inductor.patches import note_items, trace_pin_memory
from fxpasses.passes.infra.switches import config
from fxpasses.passes.infra.torch_support import missing_hook

from .ddp_splits import must_keep_strides
from .eager_calls import compiled_where_right
from .eager_waits import compiled_with_eagers_waits
from .hooks import hook_settings
from .pipeline import Passes, configured
from .torch_compile import (
    compile_as_stock,
    compile_with_inductor,
    graph_that_ddp_split,
    guard_on_switches,
    inductor_settings,
    limit_compiles_by_layer,
    refuses_tensor_subclasses,
    reset_cuda_graphs,
    run_frame_uncompiled,
)


def settings_for(
    pipeline: Passes | None, mode: str | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Inductor's settings for one compile, with the pipeline in its hooks."""
    passes, others = configured(pipeline, options)
    settings = inductor_settings(mode, others)
    return settings | hook_settings(passes, settings)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    if missing_hook():
        return compile_as_stock(graph, example_inputs, mode, configured(None, options)[1])
    guard_on_switches()
    limit_compiles_by_layer()
    settings, whole = settings_for(None, mode, options), graph_that_ddp_split()
    if whole and not config.is_off("propagate-strides") and must_keep_strides(graph.graph, whole):
        settings["keep_output_stride"] = True
    compile = functools.partial(compile_with_inductor, graph, example_inputs, settings, name)
    try:
        if config.is_off("lower-transfers"):
            return compile()
        return compiled_where_right(
            graph, functools.partial(compiled_with_eagers_waits, graph.graph, compile)
        )
    except (AssertionError, RuntimeError) as error:
        has_offloaded_weights = any(getattr(value, "is_offloaded", False) for value in example_inputs)
        if not (has_offloaded_weights and refuses_tensor_subclasses(error)):
            raise
    reason = (
        "torch cannot compile a graph that reads an offloaded weight and has aliases among its "
        "trained results or its written inputs"
    )
    warnings.warn(f"{reason}, so this function runs uncompiled. Clone one of them.", stacklevel=1)
    run_frame_uncompiled(reason)


backend.reset = reset_cuda_graphs  # type: ignore[attr-defined]
# `torch.compile` loads this module when it is given the backend's name, before it traces anything.
trace_pin_memory()
if not missing_hook():
    note_items()
