"""The GPUs that can be declared, in the form in which torch describes a device."""

import os
from dataclasses import dataclass
from pathlib import Path

from fxpasses.analysis.cost import cards
from fxpasses.analysis.cost.cards import CARD_NAMES, card_named, load_card

# Only its product with the memory's clock means anything: that is half of the memory's rate.
_MEMORY_BUS_BITS = 4096


@dataclass(frozen=True)
class Card:
    """Stands in for the result of `torch.cuda.get_device_properties`."""

    name: str
    major: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_multiprocessor: int
    # Both in kHz.
    clock_rate: int
    memory_clock_rate: int
    minor: int = 0
    memory_bus_width: int = _MEMORY_BUS_BITS
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_domain_id: int = 0
    pci_bus_id: int = 1
    pci_device_id: int = 0
    warp_size: int = 32
    regs_per_multiprocessor: int = 65536
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    shared_memory_per_block: int = 48 << 10

    @property
    def gcnArchName(self) -> str:
        return self.name

    @property
    def shared_memory_per_block_optin(self) -> int:
        return self.shared_memory_per_multiprocessor - (1 << 10)

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


def _memory_clock(bytes_per_second: float) -> int:
    return int(bytes_per_second / (2 * _MEMORY_BUS_BITS / 8) / 1e3)


def properties_of(card: cards.Card) -> Card:
    return Card(
        card.name,
        card.capability // 10,
        card.multiprocessors,
        card.total_memory,
        card.l2_cache_bytes,
        card.shared_memory_per_multiprocessor,
        int(card.clock_hertz / 1e3),
        _memory_clock(card.memory_bytes_per_second),
        minor=card.capability % 10,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
    )


CARDS = {
    "sm_80": properties_of(load_card("a100")),
    "sm_90": properties_of(load_card("h100")),
    "sm_100": Card("NVIDIA B200", 10, 148, 180 << 30, 126 << 20, 228 << 10, 1_965_000, _memory_clock(7.7e12)),
    "sm_86": properties_of(load_card("rtx3090")),
    "sm_89": properties_of(load_card("rtx4090")),
}
ARCH_NAMES = (*CARDS, *CARD_NAMES)


def card_for(arch: str | os.PathLike[str]) -> Card:
    """By architecture, by a card's name, or from a file that `fxpasses calibrate` wrote."""
    key = "sm_" + str(arch).strip().lower().removeprefix("sm").lstrip("_- ")
    if key in CARDS:
        return CARDS[key]
    if card_named(arch) or Path(str(arch)).expanduser().is_file():
        return properties_of(load_card(arch))
    raise ValueError(
        f"unknown arch {arch!r}; the valid ones are {', '.join(ARCH_NAMES)}, or a device profile"
    )
