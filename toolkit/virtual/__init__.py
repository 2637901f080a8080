"""The virtual GPU. Its tensors are CPU tensors; a table keyed by storage says where each one lives."""

from .copies import Copy
from .gpu import VirtualGpu, virtual_gpu
from .machine import NotModelledError

__all__ = ["Copy", "NotModelledError", "VirtualGpu", "virtual_gpu"]
