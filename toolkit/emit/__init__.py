"""Inductor's CUDA code for a declared GPU, which need not be there."""

from .kernels import Kernel
from .program import Program, emit

__all__ = ["Kernel", "Program", "emit"]
