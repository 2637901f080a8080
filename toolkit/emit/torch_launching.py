"""Launches one of Inductor's Triton kernels on the virtual GPU."""

from typing import Any

import torch
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr, config_to_dict

from fxpasses.virtual.machine import Machine
from fxpasses.virtual.torch_hooks import unobserved

from .footprints import Footprints
from .interpreter import interpret

# The interpreter's time goes by the number of blocks, not by their size.
_WIDEST_BLOCK = 4096
_MOST_ELEMENTS = 2**18


class InterpretedKernel:
    def __init__(self, autotuner: Any, machine: Machine) -> None:
        self._autotuner, self._machine = autotuner, machine
        self._function = autotuner.fn
        self._config = config_to_dict(autotuner.configs[0])

    def run(self, *args: Any, stream: int) -> None:
        meta, facts = self._autotuner.triton_meta, self._autotuner.inductor_meta
        constants = {
            p.name: (meta["constants"] | self._config)[p.name]
            for p in self._function.params
            if p.is_constexpr
        }
        names = [name for name in self._function.arg_names if name not in constants]
        values = dict(zip([*names, *facts.get("extra_launcher_args", ())], args, strict=True))
        if facts["grid_type"] == "Grid1D" and "XBLOCK" in constants and not facts.get("no_x_dim"):
            constants["XBLOCK"] = self._widened(constants, values["xnumel"])
        grid = GridExpr.from_meta(facts, self._config | constants).eval_slow(values)

        device = self._autotuner.device_props.index
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if any(self._machine.device_of(tensor) != device for tensor in tensors):
            raise ValueError(f"{self._function.__name__} was given a tensor that is not on cuda:{device}")
        with unobserved():
            footprints = Footprints(tensors, self._function.__name__)
            arguments = {name: values[name] for name in names}
            interpret(
                self._function, meta["signature"], arguments, constants, grid, footprints, [triton_helpers]
            )
        self._machine.run(self._machine.lanes[device, stream], footprints.accesses(self._machine))

    def _widened(self, constants: dict[str, int], elements: int) -> int:
        """Inductor's code is right for each power of two up to 4096, and masks what may be left over."""
        reduced = self._autotuner.size_hints.get("r0_", 1)
        widest = min(_WIDEST_BLOCK, _MOST_ELEMENTS // constants.get("R0_BLOCK", reduced))
        return max(constants["XBLOCK"], min(widest, 1 << max(elements - 1, 0).bit_length()))
