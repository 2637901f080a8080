"""Chooses a draft's bits from the room, and the shape of its tree from the acceptance and the costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTHS, MOST_DEPTH = (1, 2, 4, 8), 64
# With one guess for each token, a draft in 4 bits misses about this often. So many misses' worth is assumed.
_USUAL_MISSES, _WEIGHT_OF_THE_GUESS = 0.2, 2
# A time further than this from its model is another program's doing, or a first call's.
_MOST_CORRECTION = 8
# In units of the largest upload.
_WINDOW = 2


class Bits(NamedTuple):
    plane_count: int
    # Of the room, for the copies.
    nbytes: int


def bits_for(nbytes: int, plane_bytes: int, largest_upload: int, room: int) -> Bits | None:
    """Returns the most planes of 4 bits that fit for all the matrices, beside a window. None if one does not.

    The rest of the room keeps some matrices whole, which then need no copy.

    >>> bits_for(1000, 250, 50, 425), bits_for(1000, 250, 50, 300)
    (Bits(plane_count=1, nbytes=225), None)
    """
    for count in (2, 1):
        copies = count * plane_bytes
        if copies < nbytes and (left := room - _WINDOW * largest_upload - copies) >= 0:
            return Bits(count, max(copies - copies * left // (nbytes - copies), 0))
    return None


class Shape(NamedTuple):
    width: int
    depth: int


@dataclass
class Costs:
    """The seconds of a round's parts, each as modelled and then as measured."""

    draft_step: float
    verification: float
    # The matmuls' time for each token that is verified, which the link's hides until it is longer.
    row: float
    # Of a token that is decoded plainly, with all the room for the weights, beside the verification's.
    plain_share: float

    def __post_init__(self) -> None:
        self._modelled = self.draft_step, self.verification

    def note(self, draft_step: float | None, verification: float) -> None:
        def corrected(modelled: float, measured: float) -> float:
            return min(max(measured, modelled / _MOST_CORRECTION), modelled * _MOST_CORRECTION)

        self.draft_step = self.draft_step if draft_step is None else corrected(self._modelled[0], draft_step)
        self.verification = corrected(self._modelled[1], verification)


@dataclass
class Acceptance:
    """Takes a tree that is twice as wide to miss half as often."""

    misses: float = _WEIGHT_OF_THE_GUESS
    # Each level that has been tried counts as one over its width.
    chances: float = _WEIGHT_OF_THE_GUESS / _USUAL_MISSES

    def note(self, shape: Shape, accepted: int, *, has_missed: bool) -> None:
        self.misses += has_missed
        self.chances += (accepted + has_missed) / shape.width

    def tokens_from(self, shape: Shape) -> float:
        """Returns what a round is expected to give, with the token that the model itself adds."""
        hits = max(1 - self.misses / self.chances / shape.width, 0)
        return (1 - hits ** (shape.depth + 1)) / (1 - hits)


def shape_for(acceptance: Acceptance, costs: Costs, tokens_left: int, widths: Sequence[int]) -> Shape | None:
    """Returns the tree that gives the most tokens a second. None if plain decoding gives more."""

    def speed(shape: Shape) -> float:
        verifying = max(costs.verification, (1 + shape.width * shape.depth) * costs.row)
        return acceptance.tokens_from(shape) / (shape.depth * costs.draft_step + verifying)

    best = max((Shape(width, depth) for depth in range(MOST_DEPTH + 1) for width in widths), key=speed)
    pays = speed(best) * costs.plain_share * costs.verification > 1
    return best._replace(depth=min(best.depth, tokens_left - 1)) if pays else None
