"""Finds the figures of the GPU that is there, from its name or else from its properties."""

import dataclasses
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.nodes import gpus_of

from .cards import Card, card_called, load_card
from .profile import DeviceProfile

# From each capability on: the known card whose multiprocessors and link are most like that generation's.
_RELATIVES = {0: "rtx3090", 80: "a100", 86: "rtx3090", 89: "rtx4090", 90: "h100", 120: "rtx4090"}
_FLOPS = ("half_flops", "tf32_flops", "float_flops", "double_flops")


def card_with(properties: Any) -> Card:
    """For what `torch.cuda.get_device_properties` gives.

    An unknown GPU gets its nearest relative's rates, scaled by its multiprocessors, clock and memory bus.
    """
    if card := card_called(properties.name):
        return card
    capability = 10 * properties.major + properties.minor
    relative = load_card(_RELATIVES[max(least for least in _RELATIVES if least <= capability)])
    # Both clocks are in kHz.
    clock = properties.clock_rate * 1e3 or relative.clock_hertz
    memory_rate = 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8
    scale = properties.multi_processor_count * clock / (relative.multiprocessors * relative.clock_hertz)
    return dataclasses.replace(
        relative,
        name=properties.name,
        capability=capability,
        total_memory=properties.total_memory,
        multiprocessors=properties.multi_processor_count,
        clock_hertz=clock,
        memory_bytes_per_second=memory_rate or relative.memory_bytes_per_second,
        **{name: getattr(relative, name) * scale for name in _FLOPS},
    )


def profile_of(device: torch.device | None) -> DeviceProfile:
    """The default figures stand in where there is no such GPU, as when a captured graph is tested."""
    if device is None or not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return DeviceProfile()
    return DeviceProfile.of_card(card_with(torch.cuda.get_device_properties(device)))


def profile_for(graph: fx.Graph) -> DeviceProfile:
    """That of the first GPU that the graph uses."""
    return profile_of(next((device for node in graph.nodes for device in gpus_of(node)), None))
