"""The runtime's calls into CUDA, answered by the virtual GPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxpasses.runtime.driver import Driver

from .machine import Machine
from .streams import VirtualStream, generic
from .torch_hooks import unobserved


class VirtualDriver(Driver):
    """A model may outlive its virtual GPU, and then has nothing to unpin."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def new_stream(self, device: torch.device) -> torch.Stream:
        return generic(VirtualStream.of(self._machine.new_lane(device)))

    def pin(self, pages: torch.Tensor, nbytes: int, device: torch.device) -> bool:
        self._machine.allocate(pages, None)
        return True

    def unpin(self, pages: torch.Tensor, device: torch.device) -> None:
        if self._machine.is_open:
            self._machine.forget(pages)

    def device_address(self, pages: torch.Tensor, device: torch.device) -> int | None:
        return pages.data_ptr()

    def storage_at(self, address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        with unobserved():
            memory = torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)
        self._machine.allocate(memory, device.index)
        return memory.untyped_storage()

    def free_bytes(self, device: torch.device) -> int:
        return torch.cuda.mem_get_info(device)[0]

    def allocator_bytes(self, device: torch.device) -> tuple[int, int, int]:
        """Its tensors are the host's, and fill no GPU."""
        return 0, 0, 0

    def can_launch_triton(self) -> bool:
        return False

    def is_capturing(self) -> bool:
        return False

    @contextmanager
    def exempt_from_captures(self) -> Iterator[None]:
        yield
