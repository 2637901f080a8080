"""Which of torch's compiled kernels a card would run."""

import re

import torch


def binary_version(capability: int) -> int:
    """86 for an sm_89 card, say. CUB tunes by this, and knows only those that torch is built for."""
    built = map(int, re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or ""))
    return max((version for version in built if version <= capability), default=capability)
