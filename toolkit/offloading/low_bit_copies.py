"""`LowBitCopies`: a copy on the GPU of each matrix that travels, in a part of the model's own budget.

Each is of one version of a block, and is made again after a write. They last until the next `speculate`,
unless the model is called otherwise or the program needs the room.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fxpasses.runtime.block import Block, block_of
from fxpasses.runtime.budget import Budget
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import Device
from fxpasses.runtime.low_bit import LowBitMatrix, plane_bytes
from fxpasses.runtime.planning.drafts import Bits, bits_for

from .tensor.torch_tensor import inner_alias

# Making a copy takes at most one part in this many of the budget for temporaries.
_BUDGET_FOR_TEMPORARIES = 16
# A plan seldom fills its room to the byte, and each further one moves weights.
_SPARE = 1.02


class Matrix(NamedTuple):
    weight: torch.Tensor
    # Whether its rows are the inputs, as GPT-2's are.
    is_transposed: bool

    @property
    def by_outputs(self) -> torch.Tensor:
        plain = inner_alias(self.weight)
        return plain.t() if self.is_transposed else plain

    @property
    def plane_bytes(self) -> int:
        rows, columns = self.weight.shape
        return plane_bytes(columns, rows) if self.is_transposed else plane_bytes(rows, columns)


class LowBitCopies:
    def __init__(self, budget: Budget, device: Device) -> None:
        self._budget, self._device = weakref.ref(budget), device
        self.is_in_use = self.is_being_read = False
        # By the block's number: the version that it was made of, and the copy.
        self._copies: dict[int, tuple[int, LowBitMatrix]] = {}
        self._bits: Bits | None = None
        # The budget's limit and its mode before, and its limit beside the copies.
        self._before, self._lowered = (0, False), 0

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._copies.values())

    def of(self, weight: torch.Tensor) -> LowBitMatrix | None:
        found = (block := block_of(weight)) and self._copies.get(block.number)
        return found[1] if found else None

    def bits_for(self, matrices: list[Matrix], largest_upload: int, other_bytes: int) -> Bits | None:
        budget = self._budget()
        assert budget
        limit = self._before[0] if self._bits else budget.limit
        room = min(limit, giving_way.room_for_good(budget, self._device) + self.nbytes) - other_bytes
        return bits_for(
            sum(each.weight.nbytes for each in matrices),
            sum(each.plane_bytes for each in matrices),
            largest_upload,
            room,
        )

    def prepare(self, matrices: list[Matrix], bits: Bits) -> None:
        """Has the weights make room, and copies each that is then not resident."""
        budget = self._budget()
        assert budget
        if self._bits is None or self._bits.plane_count != bits.plane_count or budget.limit != self._lowered:
            self.drop()
            self._bits, self._before = bits, (budget.limit, budget.trace.is_in_graphs)
        # A fixed set of weights is then resident, which the draft shares.
        budget.expect_graphs()
        needed = int(_SPARE * self._bits.nbytes)
        while True:
            room = min(self._before[0], giving_way.room_for_good(budget, self._device) + self.nbytes)
            if not 0 < self._lowered <= room - needed or budget.limit != self._lowered:
                self._lowered = max(room - needed, 1)
                budget.set_limits(self._lowered, budget.pin_limit, budget.compresses)
            budget.offloader().place_if_outdated()
            travelling = [each for each in matrices if not _block(each).store.is_resident]
            if (nbytes := bits.plane_count * sum(each.plane_bytes for each in travelling)) <= needed:
                break
            needed = int(_SPARE * nbytes)
        numbers = {_block(each).number for each in travelling}
        self._copies = {number: each for number, each in self._copies.items() if number in numbers}
        for matrix, block in zip(travelling, map(_block, travelling), strict=True):
            # A weight whose address has been given out may have been written unseen.
            if not (block.is_trusted and self._is_current(block)):
                self._copies.pop(block.number, None)
                copy = LowBitMatrix(
                    matrix.by_outputs, bits.plane_count, self._before[0] // _BUDGET_FOR_TEMPORARIES
                )
                self._copies[block.number] = block.version, copy

    def _is_current(self, block: Block) -> bool:
        return block.number in self._copies and self._copies[block.number][0] == block.version

    def are_current(self, matrices: list[Matrix]) -> bool:
        """Whether each matrix that travels has a copy, and has not been written since."""
        return all(block.store.is_resident or self._is_current(block) for block in map(_block, matrices))

    def drop(self) -> None:
        """Gives the weights their room back."""
        self._copies, bits, self._bits = {}, self._bits, None
        if bits and (budget := self._budget()):
            limit = self._before[0] if budget.limit == self._lowered else budget.limit
            budget.trace.is_in_graphs, self._lowered = self._before[1], 0
            budget.set_limits(limit, budget.pin_limit, budget.compresses)


def _block(matrix: Matrix) -> Block:
    block = block_of(matrix.weight)
    assert block
    return block


_copies: weakref.WeakKeyDictionary[Budget, LowBitCopies] = weakref.WeakKeyDictionary()


@contextmanager
def using(offloader: Any) -> Iterator[LowBitCopies | None]:
    """Gives the model's copies, or None while another thread has them."""
    with offloader.device.lock:
        copies = _copies.setdefault(offloader.budget, LowBitCopies(offloader.budget, offloader.device))
        was_in_use, copies.is_in_use = copies.is_in_use, True
    try:
        yield None if was_in_use else copies
    finally:
        copies.is_in_use = was_in_use and copies.is_in_use


def drop_unless_in_use(budget: Budget) -> None:
    if _copies and (copies := _copies.get(budget)) and not copies.is_in_use:
        copies.drop()


def _give(nbytes: int, device: Device) -> None:
    for copies in list(_copies.values()):
        if copies._device is device and not copies.is_being_read:
            copies.drop()


giving_way.FIRST_RESORTS["low-bit copies"] = _give
