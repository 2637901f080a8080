from .virtual import virtual_gpu
