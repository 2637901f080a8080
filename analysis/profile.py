"""The rates of one machine, for the cost model."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1


@dataclass(frozen=True)
class DeviceProfile:
    """Times are in seconds. The defaults are estimates for an H100 over PCIe 5, not measurements."""

    link_bytes_per_second: float = 54e9
    memory_bytes_per_second: float = 2.5e12
    half_flops: float = 650e12
    tf32_flops: float = 300e12
    float_flops: float = 48e12
    copy_latency: float = 6e-6
    # The host's time to queue one kernel or one plain copy.
    launch_time: float = 10e-6
    # The host's time in the start and the wait of one copy on a copy stream.
    copy_stream_time: float = 40e-6
    # The host's time to pack and unpack a group, then for each tensor in it, then its rate.
    packing_time: float = 60e-6
    packed_tensor_time: float = 2.5e-6
    packed_bytes_per_second: float = 6e9
    # A larger pageable upload goes through pinned chunks of this size. 0 leaves it to the driver.
    staging_chunk_bytes: int = 0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            is_rate = name.endswith(("_per_second", "_flops"))
            kinds = (int,) if name == "staging_chunk_bytes" else (int, float)
            if type(value) not in kinds or not math.isfinite(value) or value < 0 or (is_rate and not value):
                raise ValueError(
                    f"{name} must be a {'positive' if is_rate else 'non-negative'} number, not {value!r}"
                )

    def copy_time(self, nbytes: int) -> float:
        return self.copy_latency + nbytes / self.link_bytes_per_second

    def time_to_pack(self, tensors: int, nbytes: int) -> float:
        return self.packing_time + tensors * self.packed_tensor_time + nbytes / self.packed_bytes_per_second

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DeviceProfile":
        """A figure that the file lacks keeps its default."""
        try:
            figures = json.loads(Path(path).expanduser().read_bytes())
            if not isinstance(figures, dict) or figures.pop("format", None) != FORMAT:
                raise ValueError(f'it must be a JSON object with "format": {FORMAT}')
            return cls(**figures)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read the device profile {path}: {error}") from error
