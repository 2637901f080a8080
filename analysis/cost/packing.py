"""The host's time to send small tensors as one.

A profile gives it for tensors of one dtype whose readers take views. The other cases are set against that
by the calls into torch that they make, in shares that were timed on the simulated card.
"""

import math
from collections.abc import Sequence

import torch

from fxpasses.analysis.graph.transfers import hinted_bytes
from fxpasses.analysis.torch_internals import size_hint

from .profile import DeviceProfile

# Of `packing_time`: for a `cat` on the host, each further section, and a section that is copied out.
_JOIN, _SECTION, _COPYING_OUT = 0.4, 0.3, 0.25
# Of `packed_tensor_time`: a joined tensor needs no view on the GPU.
_JOINED_TENSOR = 0.7
# Of `launch_time`, for each tensor that gets storage of its own.
_ALLOCATION = 0.3
# A `cat` copies each tensor row by row, and starting a row takes as long as copying this many bytes.
_BYTES_FOR_A_ROW = 32


def time_to_join(profile: DeviceProfile, tensors: int, result: torch.Tensor, dim: int) -> float:
    rows = tensors * math.prod(map(size_hint, result.shape[:dim]))
    copying = (hinted_bytes(result) + rows * _BYTES_FOR_A_ROW) / profile.packed_bytes_per_second
    return _JOIN * profile.packing_time + _JOINED_TENSOR * tensors * profile.packed_tensor_time + copying


def time_for_sections(profile: DeviceProfile, counts: Sequence[int], copied: Sequence[bool]) -> float:
    """What comes on top of `time_to_pack`. The arguments are those of `Unpack`."""
    shares = _SECTION * (len(counts) - 1) + _COPYING_OUT * sum(copied)
    allocations = sum(count for count, is_copied in zip(counts, copied, strict=True) if is_copied)
    return shares * profile.packing_time + _ALLOCATION * allocations * profile.launch_time
