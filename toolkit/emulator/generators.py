"""Stands in for `torch.Generator`, so that one for a GPU draws its numbers on the CPU."""

from typing import Any

import torch

from .streams import open_machine

_Generator = torch.Generator


class VirtualGenerator(_Generator):
    place: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.place


class _Redirecting(type(_Generator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        if not open_machine() or not (isinstance(device, int) or torch.device(device).type == "cuda"):
            return _Generator(device)
        generator = VirtualGenerator()
        generator.place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return generator

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)


GENERATOR = _Redirecting("Generator", (_Generator,), {"__module__": "torch"})
