"""`fxpasses.virtual.gpu`, whose names now live in two modules."""

from fxpasses.emulator.gpu import VirtualGpu, open_gpu
from fxpasses.virtual.opening import virtual_gpu

__all__ = ["VirtualGpu", "open_gpu", "virtual_gpu"]
