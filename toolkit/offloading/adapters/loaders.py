"""Has the loaders of transformers, diffusers and accelerate act as on one large GPU in `offload_on_load`.

Outside such a block each function acts as before. Where one is missing here, its library places the model
as it would, and `offload`'s takeover follows.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxpasses.devices import with_index

from .patching import wrap

_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


def _skipped(function: Any, arguments: inspect.BoundArguments, gpu: torch.device) -> None:
    """For a warm-up of the allocator, which would reserve the whole model's size."""


def _with_all_on_the_gpu(function: Any, arguments: inspect.BoundArguments, gpu: torch.device) -> Any:
    given = arguments.arguments.get("device_map")
    if isinstance(given, str):
        arguments.arguments["device_map"] = {"": with_index(gpu)}
    elif isinstance(given, dict) and (named := next(filter(_is_a_gpu, given.values()), None)) is not None:
        arguments.arguments["device_map"] = {"": named}
    return function(*arguments.args, **arguments.kwargs)


def _is_a_gpu(place: Any) -> bool:
    return isinstance(place, int) or str(place).startswith("cuda")


def _one_gpu(function: Any, arguments: inspect.BoundArguments, gpu: torch.device) -> dict[str, Any]:
    return {"": with_index(gpu).index}


def _each_part_on_the_gpu(function: Any, arguments: inspect.BoundArguments, gpu: torch.device) -> Any:
    places = function(*arguments.args, **arguments.kwargs)
    return dict.fromkeys(places, with_index(gpu).index) if isinstance(places, dict) else places


_DIFFUSERS = {"_caching_allocator_warmup": _skipped, "_determine_device_map": _with_all_on_the_gpu}
# By the module in which their callers look them up.
_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "transformers.modeling_utils": {
        "caching_allocator_warmup": _skipped,
        "_get_device_map": _with_all_on_the_gpu,
    },
    "diffusers.models.modeling_utils": _DIFFUSERS,
    "diffusers.loaders.single_file_model": _DIFFUSERS,
    "diffusers.pipelines.pipeline_utils": {"_get_final_device_map": _each_part_on_the_gpu},
    "accelerate.big_modeling": {"infer_auto_device_map": _one_gpu},
}


def watch(gpu_of_the_load: Callable[[], torch.device | None]) -> None:
    """Wraps the functions of the libraries that have been imported so far."""

    def while_loading(replacement: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if (gpu := gpu_of_the_load()) is None:
            return function(*args, **kwargs)
        return replacement(function, inspect.signature(function).bind(*args, **kwargs), gpu)

    for module, replacements in _REPLACEMENTS.items():
        for name, replacement in replacements.items():
            wrap(module, name, functools.partial(while_loading, replacement))


@contextmanager
def in_one_thread() -> Iterator[None]:
    """transformers' threads would upload a whole checkpoint, where nobody sees it."""
    # A pipeline chooses its devices before it builds any module, which would tell us of the import.
    if "diffusers" in sys.modules:
        importlib.import_module("diffusers.pipelines.pipeline_utils")
    before, os.environ[_ONE_THREAD] = os.environ.get(_ONE_THREAD), "1"
    try:
        yield
    finally:
        os.environ.pop(_ONE_THREAD, None)
        os.environ.update({} if before is None else {_ONE_THREAD: before})
