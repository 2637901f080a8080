"""The host's time to send small tensors as one.

A profile gives it for tensors of one dtype whose readers take views. The other cases are set against that
by the calls into torch that they make, in shares that were timed on the simulated card.
"""

from collections.abc import Sequence

from .profile import DeviceProfile

# Of `packing_time`: for a `cat` on the host, each further section, and a section that is copied out.
_JOIN, _SECTION, _COPYING_OUT = 0.3, 0.3, 0.25
# Of `launch_time`, for each tensor that gets storage of its own.
_ALLOCATION = 0.3
# Along any but the first dimension, a `cat` copies each tensor row by row.
_STRIDED = 2


def time_to_join(profile: DeviceProfile, tensors: int, nbytes: int, dim: int) -> float:
    copying = profile.time_to_pack(tensors, nbytes) - profile.packing_time
    return _JOIN * profile.packing_time + copying * (_STRIDED if dim else 1)


def time_for_sections(profile: DeviceProfile, counts: Sequence[int], copied: Sequence[bool]) -> float:
    """What comes on top of `time_to_pack`. The arguments are those of `Unpack`."""
    shares = _SECTION * (len(counts) - 1) + _COPYING_OUT * sum(copied)
    allocations = sum(count for count, is_copied in zip(counts, copied, strict=True) if is_copied)
    return shares * profile.packing_time + _ALLOCATION * allocations * profile.launch_time
