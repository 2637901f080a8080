"""Compresses a weight on the GPU, a piece at a time, and makes it plain again."""

from collections.abc import Callable, Iterator

import numpy
import torch

from fxpasses.runtime.host_memory import HostMemory, whole_pages
from fxpasses.runtime.pool import Pool, pool_of
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import bytes_of, unset_fake_temporarily
from fxpasses.runtime.weights import Budget, Weight

from . import codec, launches
from .codec import BLOCK_BYTES, RECORD_BYTES
from .memory import CompressedMemory

USED_OTHERWISE = "it has been written to, or given to unknown code"
# Gives a weight's bytes from a start to a stop, on the GPU.
Reader = Callable[[int, int], torch.Tensor]
# Encoding needs about six times a piece, and should fit in the budget.
_PIECES_IN_THE_BUDGET, _LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 64, 2**18, 2**24
# A weight that would keep more than this share of its bytes is not worth expanding.
_MOST_SHARE = 0.9
# The header has 31 bits for the start of a block's exceptions.
_MOST_EXCEPTIONS = 2**31 - codec.BLOCK


def can_compress_on(device: torch.device) -> bool:
    """The virtual GPU expands with torch's own ops."""
    return not pool_of(device).runtime.driver.can_launch_triton() or launches.are_possible(device)


def staging_bytes(budget: Budget) -> int:
    """The GPU memory through which a weight passes that the copy stream expands."""
    return min(whole_pages(budget.limit // _PIECES_IN_THE_BUDGET), _MOST_PIECE_BYTES)


def compressed(read: Reader, nbytes: int, pool: Pool, budget: Budget, place: str) -> CompressedMemory | None:
    """None if it would not shrink. The payload's `place` is "gpu", "pinned" or "disk"."""
    step = max(staging_bytes(budget), _LEAST_PIECE_BYTES)

    def pieces() -> Iterator[tuple[int, torch.Tensor]]:
        for start in range(0, nbytes, step):
            yield start // BLOCK_BYTES, codec.as_blocks(read(start, min(start + step, nbytes)))

    # A first pass finds the payload's size, so that no second copy of it is ever held.
    facts = torch.cat([codec.survey(blocks) for _, blocks in pieces()]).cpu()
    starts = numpy.concatenate([[0], numpy.cumsum(facts.numpy() >> 8)])
    record_bytes = len(facts) * RECORD_BYTES
    size = record_bytes + 2 * int(starts[-1])
    if size > _MOST_SHARE * nbytes or starts[-1] > _MOST_EXCEPTIONS:
        return None
    headers = torch.zeros(len(facts), codec.HEADER_WORDS, dtype=torch.int32, device="cpu")
    headers[:, 0], headers[:, 1] = torch.from_numpy(starts[:-1]), facts

    payload, source = _new_payload(size, pool, budget, place)
    target = payload if source is None else source.bytes
    for first, blocks in pieces():
        records, exceptions = codec.encode(blocks, headers[first : first + len(blocks)].to(pool.device))
        for part, offset in (
            (records, first * RECORD_BYTES),
            (exceptions, record_bytes + 2 * int(starts[first])),
        ):
            target[offset : offset + len(part)].copy_(part)
    torch.accelerator.current_stream(pool.device.index).synchronize()
    passed_over: list[CompressedMemory] = []
    while not passed_over or passed_over[-1].address in pool.runtime.addresses_in_graphs:
        has_triton = pool.runtime.driver.can_launch_triton()
        passed_over.append(
            CompressedMemory(nbytes, payload, source, starts, staging_bytes(budget), has_triton)
        )
    return passed_over[-1]


def _new_payload(
    nbytes: int, pool: Pool, budget: Budget, place: str
) -> tuple[torch.Tensor, HostMemory | None]:
    """It is a weight in its own right, so that it is counted, uploaded and retained as any other."""
    with torch.inference_mode(False):
        if place == "gpu":
            payload = torch.empty(nbytes, dtype=torch.uint8, device=pool.device)
            Weight(payload.untyped_storage(), budget)
            return payload, None
        storage, weight = pool.on_the_host(nbytes, budget, may_pin=place == "pinned")
        return bytes_of(storage, pool.device), weight.host


def make_plain(weight: Weight, device: torch.device) -> None:
    """Expands the weight into host memory at the address that it has, so that all its views stay right."""
    old, pool, name = weight.host, pool_of(device), weight.name or "a weight"
    assert isinstance(old, CompressedMemory)
    if is_capturing(device):
        raise RuntimeError(
            f"{name} is compressed, and this use needs it plain: run it once before the capture"
        )
    # A tracer that looks at the weight's storage gets here too.
    with pool.lock, unset_fake_temporarily():
        torch.accelerator.synchronize(device.index)
        memory = pool.runtime.new_memory_in(old.opened_pages(), weight.nbytes, device)
        if old.is_in_graphs and memory.device_address is None:
            raise RuntimeError(
                f"a CUDA graph reads {name} compressed, and this use needs it plain and pinned: "
                "raise max_pinned_bytes"
            )
        old.copy_to(memory)
        if old.is_in_graphs and memory.device_address:
            old.forward_to(memory.device_address)
        if memory.device_address != old.address:
            memory.device_address = None
        memory.version, memory.needs = old.version + 1, old if old.is_in_graphs else old.pages
        memory.address = old.address
        weight.host, weight.why_plain = memory, USED_OTHERWISE
        weight.budget.is_outdated = True
        if weight.cache:
            weight.cache.follow(weight)
