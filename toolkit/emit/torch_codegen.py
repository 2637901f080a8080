"""Runs Inductor up to the wrapper's source, and keeps it from touching a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering

from fxpasses.virtual.cards import Card
from fxpasses.virtual.torch_driver import patched

from .torch_wrapper import Wrapper

_SETTINGS = {
    # A cache hit would run no pass and give no source; a stored entry would be for a card that is not there.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "benchmark_harness": False,
    # These two run kernels at compile time.
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "triton.autotune_at_compile_time": False,
}
_AOT_SETTINGS = {
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,
}
_NEED_A_DEVICE = ("max_autotune", "max_autotune_gemm", "benchmark_fusion", "triton.cudagraphs", "freezing")


def check_settings(settings: dict[str, Any]) -> None:
    for name in _NEED_A_DEVICE:
        if settings.get(name, getattr(inductor_config, name)):
            raise ValueError(
                f"emit cannot honour Inductor's {name}, which runs code on a GPU while compiling"
            )
    if settings.get("cpp_wrapper") and torch.__version__ < "2.14":
        raise ValueError(
            f"torch {torch.__version__} needs a GPU to write C++ host code; 2.14 and later do not"
        )


@contextmanager
def compiling_afresh() -> Iterator[None]:
    # A pass may add to the last setting.
    kept = {"unsafe_marked_cacheable_functions": inductor_config.unsafe_marked_cacheable_functions}
    with inductor_config.patch(_SETTINGS | kept), aot_config.patch(_AOT_SETTINGS):
        yield


@contextmanager
def collected_wrappers(card: Card) -> Iterator[list[Wrapper]]:
    """Forward first, then backward if there is one."""
    wrappers: list[Wrapper] = []
    places: dict[str, torch.device] = {}

    def keep_source(graph: Any) -> Any:
        source, _ = graph.codegen_with_cpp_wrapper() if graph.cpp_wrapper else graph.codegen()
        constants = {name: (value, places.get(name)) for name, value in graph.constants.items()}
        wrappers.append(Wrapper(source.value, constants, graph.module.graph, graph.cpp_wrapper, card))
        return SimpleNamespace(call=wrappers[-1].call)

    def constant_name(graph: Any, name: str, device: torch.device | None) -> str:
        """The constant moves to its device when the wrapper first runs."""
        if device in (None, graph.constants[name].device):
            return name
        assert device is not None
        moved = f"{name}_{device.type}{device.index or 0}"
        graph.constants[moved], places[moved] = graph.constants[name], device
        graph.constant_reprs[moved] = graph.constant_reprs[name]
        graph.allocated_constant_name[moved] = moved
        return moved

    with (
        compiling_afresh(),
        patched({GraphLowering: {"compile_to_module": keep_source, "constant_name": constant_name}}),
    ):
        yield wrappers
