"""Gives a CPU kernel the random numbers of a device's generator."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Some random ops take no generator, so the host's is borrowed and then put back."""
    host = torch.default_generator
    state = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(state)
