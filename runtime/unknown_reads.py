"""Gives an upload to a kernel that may write to a weight, and then stores whatever it has changed.

A kernel that reads in place gets only a part of the link's rate, reads a matrix many times, and overlaps with
nothing. But a schema may not tell of a write. So the upload is compared with a copy of it, on the GPU. It is
then as current as before, and the next upload waits for its readers, among which the comparison is.
"""

import functools
import threading
import warnings
from typing import Any

import torch

from fxpasses.analysis.dialect.weights import REPEATED, UNKNOWN, WATCHED

from . import access, moves
from .block import Block, block_of
from .cache import giving_way
from .expectations import expect_equal
from .torch_storages import bytes_of, span_of, tensor_count, view_of

# A smaller weight is read in place as quickly.
_LEAST_BYTES = 2**16
_WORDS_AT_ONCE = 2048


def is_worth_an_upload(tensor: torch.Tensor, block: Block) -> bool:
    """Not for a table, a stack of experts or a slice, of which the kernel may read only a little."""
    part, (start, stop) = block.usage.part, span_of(tensor)
    is_a_matrix = part is not None and block.number in part.matrices and not block.store.is_resident
    if not is_a_matrix or block.cache or block.nbytes < _LEAST_BYTES or 2 * (stop - start) < block.nbytes:
        return False
    # A replay writes with no word to us, and so does whoever has the address.
    return block.is_trusted and not block.device.driver.is_capturing()


class WatchedUpload:
    """The caller holds the device's lock. The block must be plain."""

    def __init__(self, block: Block) -> None:
        self._block, self.version = block, block.version
        self._bytes = access.for_reading(bytes_of(block.inner, block.store.device), block, REPEATED)
        self._before = self._bytes.clone()

    @property
    def storage(self) -> torch.UntypedStorage:
        return self._bytes.untyped_storage()

    def view(self, like: torch.Tensor) -> torch.Tensor:
        return view_of(self.storage, like)

    def store_changes(self) -> None:
        block, device = self._block, self._block.store.device
        if block.store.is_addressable and block.device.driver.can_launch_triton() and _can_launch(device):
            _copy_changes(self._before, self._bytes, block.store.on_the_gpu)
        elif not torch.equal(self._before, self._bytes):
            access.write_back(block, self._bytes)


class _InGraphs(threading.local):
    def __init__(self) -> None:
        self.uploads: dict[Block, WatchedUpload] = {}


_in_graphs = _InGraphs()


def borrow(weight: torch.Tensor, how: str, *others: object, keeps_address: bool = True) -> torch.Tensor:
    """`access.borrow` for a graph that calls `release_weights` after the result's last reader."""
    block = block_of(weight) if how in (UNKNOWN, WATCHED) and keeps_address else None
    if block and not weight.storage_offset() and not block.device.driver.is_capturing():
        with block.device.lock:
            moves.make_plain(block)
            if not block.store.is_addressable or (how == WATCHED and is_worth_an_upload(weight, block)):
                # A call that has failed may have left one.
                if block not in _in_graphs.uploads or _in_graphs.uploads[block].version != block.version:
                    upload = giving_way.retrying(lambda: WatchedUpload(block), block.budget, block.device)
                    _in_graphs.uploads[block] = upload
                return _in_graphs.uploads[block].view(weight)
    return access.borrow(weight, how, keeps_address=keeps_address)


def release_weights(device: torch.device) -> None:
    """Stores the changes to the uploads that `borrow` has made, and then releases all that are done with."""
    for block in list(_in_graphs.uploads):
        with block.device.lock:
            _in_graphs.uploads[block].store_changes()
        if tensor_count(_in_graphs.uploads[block].storage) == 1:
            del _in_graphs.uploads[block]
    access.release_weights(device)


@functools.cache
def _kernel() -> Any:
    """Made late, since a build of torch may come without Triton."""
    from .unknown_reads_kernel import copy_changes

    return copy_changes


def _copy_changes(*tensors: torch.Tensor) -> None:
    before, after, target = (each if each.numel() % 8 else each.view(torch.int64) for each in tensors)
    launch = _kernel()[(-(-before.numel() // _WORDS_AT_ONCE),)]
    launch(before, after, target.data_ptr(), before.numel(), _WORDS_AT_ONCE)


@functools.cache
def _can_launch(device: torch.device) -> bool:
    try:
        before, after = (
            torch.arange(0, 16 * step, step, dtype=torch.uint8, device=device) for step in (1, 2)
        )
        _copy_changes(before, after, target := before.clone())
        expect_equal(target, after, device, "the copying of changes")
    except Exception as error:
        message = f"unknown kernels wait for their offloaded weights, since Triton cannot run here: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False
    return True
