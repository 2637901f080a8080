"""Saving and loading, which work on storages and so pass no mode."""

from typing import Any

import torch
from torch import serialization

from fxpasses.card.patching import Patches

from .machine import Machine
from .torch_hooks import unobserved


def storage_patches(machine: Machine) -> Patches:
    tag_of = serialization.location_tag

    def as_tensor(storage: Any) -> torch.Tensor:
        with unobserved():
            return torch.empty(0, dtype=torch.uint8).set_(getattr(storage, "_untyped_storage", storage))

    def location_tag(storage: Any) -> str:
        if storage.device.type == "cpu" and (block := machine.block_of(tensor := as_tensor(storage))):
            if block.device is not None:
                return f"cuda:{block.device}"
            machine.run_on_host(machine.accesses([tensor]))
        return tag_of(storage)

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        machine.allocate(as_tensor(storage), machine.index_of(torch.device(location)))
        return storage

    restorers = [(0, lambda storage: None, restore), *serialization._package_registry]
    return {serialization: {"location_tag": location_tag, "_package_registry": restorers}}
