"""The GPUs that can be declared, with the figures of NVIDIA's data sheets and tuning guides."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """Stands in for the result of `torch.cuda.get_device_properties`."""

    name: str
    major: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_multiprocessor: int
    minor: int = 0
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


CARDS = {
    "sm_80": Card("NVIDIA A100", 8, 108, 80 << 30, 40 << 20, 164 << 10),
    "sm_90": Card("NVIDIA H100", 9, 132, 80 << 30, 50 << 20, 228 << 10),
    "sm_100": Card("NVIDIA B200", 10, 148, 180 << 30, 126 << 20, 228 << 10),
}


def card_for(arch: str) -> Card:
    key = "sm_" + str(arch).strip().lower().removeprefix("sm").lstrip("_- ")
    if key not in CARDS:
        raise ValueError(f"unknown arch {arch!r}; the valid ones are {', '.join(CARDS)}")
    return CARDS[key]
