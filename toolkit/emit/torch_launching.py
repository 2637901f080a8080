"""Launches one of Inductor's Triton kernels on the virtual GPU."""

from typing import Any

import torch

from fxpasses.analysis.hazards.blocks import Access
from fxpasses.analysis.shapes.regions import strided_region
from fxpasses.card.errors import UnsupportedError
from fxpasses.card.footprints import Footprints
from fxpasses.card.torch_triton_launch import inductor_launch
from fxpasses.card.triton_interpreter import interpret
from fxpasses.emulator.machine import Machine, NotModelledError
from fxpasses.emulator.torch_hooks import unobserved


class InterpretedKernel:
    def __init__(self, autotuner: Any, machine: Machine) -> None:
        self._autotuner, self._machine = autotuner, machine

    def run(self, *args: Any, stream: int) -> None:
        name, device = self._autotuner.fn.__name__, self._autotuner.device_props.index
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if any(self._machine.device_of(tensor) != device for tensor in tensors):
            raise ValueError(f"{name} was given a tensor that is not on cuda:{device}")
        with unobserved():
            blocks = {
                (storage.data_ptr(), storage.nbytes()): self._machine.block_of(tensor)
                for tensor in tensors
                for storage in [tensor.untyped_storage()]
            }
            footprints = Footprints(blocks)

            def touch(addresses: Any, itemsize: int, is_write: bool) -> None:
                if not footprints.touch(addresses, itemsize, is_write):
                    raise IndexError(f"{name} {'writes' if is_write else 'reads'} outside its tensors")

            try:
                interpret(inductor_launch(self._autotuner, args), touch)
            except UnsupportedError as error:
                raise NotModelledError(error.what) from error
        accesses = [
            Access(block, strided_region(address - span[0], itemsize, shape, strides), is_write)
            for span, (address, itemsize, shape, strides, is_write) in footprints.extents()
            if (block := blocks[span])
        ]
        self._machine.run(self._machine.lanes[device, stream], accesses)
