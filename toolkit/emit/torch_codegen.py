"""Runs Inductor up to the wrapper's source, and keeps it from touching a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor.graph import GraphLowering

from fxpasses.emulator.cards import Card
from fxpasses.emulator.torch_driver import patched

from .torch_wrapper import Wrapper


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

    with patched({GraphLowering: {"compile_to_module": keep_source, "constant_name": constant_name}}):
        yield wrappers
