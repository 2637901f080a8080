"""Sees the copies that a function makes between its graphs, as another library's hooks do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxpasses.analysis import SourceLine
from fxpasses.emulator.machine import calling_line
from fxpasses.emulator.torch_hooks import is_faking

from .torch_inputs import place_of

aten = torch.ops.aten


@dataclass(frozen=True)
class OutsideCopy:
    """A copy between the host and a GPU that no graph holds, and so no pass can move."""

    direction: str
    name: str
    nbytes: int
    is_pageable: bool
    line: SourceLine


class OutsideCopyWatcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, named: list[tuple[str, torch.Tensor]], note: Callable[[OutsideCopy], None]) -> None:
        super().__init__()
        self._note, self._is_in_a_graph = note, False
        self._names = {
            t.data_ptr(): name for name, t in named if type(t) in (torch.Tensor, torch.nn.Parameter)
        }

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def in_a_graph(self) -> Iterator[None]:
        self._is_in_a_graph = True
        try:
            yield
        finally:
            self._is_in_a_graph = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in (aten.copy_.default, aten._to_copy.default) and not (
            self._is_in_a_graph or is_faking(types)
        ):
            source = args[1] if op is aten.copy_.default else args[0]
            places = place_of(source), place_of(result)
            if places.count("gpu") == 1 and source.numel() and not result.is_meta:
                direction, name = (
                    "download" if places[0] == "gpu" else "upload",
                    self._names.get(source.data_ptr(), ""),
                )
                self._note(OutsideCopy(direction, name, result.nbytes, "pageable" in places, calling_line()))
        return result
