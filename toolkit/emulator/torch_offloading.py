"""Lets `fxpasses.offload` run on the virtual GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from fxpasses.card.patching import Patches
from fxpasses.offloading import pinning, torch_tensor
from fxpasses.offloading.torch_tensor import OffloadedTensor

from .machine import Machine


def offloading_patches(machine: Machine, observed: Callable[[], AbstractContextManager[None]]) -> Patches:
    new_wrapper, dispatch = torch_tensor.new_wrapper, OffloadedTensor.__torch_dispatch__

    def new_virtual_wrapper(kind: Any, host: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Any:
        if type(host) is not torch.Tensor:
            return new_wrapper(kind, host, device, dtype)
        wrapper = new_wrapper(kind, host, torch.device("cpu"), dtype)
        machine.allocate(wrapper, device.index)
        return wrapper

    def dispatch_observed(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # It runs in the middle of a call, when the mode that handles that call is off.
        with observed():
            return dispatch(op, types, args, kwargs)

    class VirtualPins(pinning.Pins):
        def release(self) -> None:
            # A model may outlive its virtual GPU, and the real driver knows nothing of these pins.
            if machine.is_open:
                super().release()

    return {
        torch_tensor: {"new_wrapper": new_virtual_wrapper},
        OffloadedTensor: {"__torch_dispatch__": classmethod(dispatch_observed)},
        pinning: {
            "Pins": VirtualPins,
            "register": lambda tensor: bool(machine.allocate(tensor, None)),
            "unregister": machine.forget,
        },
    }
