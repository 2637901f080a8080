"""Three-valued answers about symbolic sizes, which never add a guard."""

from collections.abc import Iterable

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Verdict = bool | None


def statically_known(claim: bool | torch.SymBool) -> Verdict:
    """True if the claim holds for every size the graph admits, False if for none, else None.

    >>> statically_known(2 + 2 == 4)
    True
    """
    if isinstance(claim, bool):
        return claim
    if not isinstance(claim, torch.SymBool):
        raise TypeError(f"a claim is a bool or a SymBool, not a {type(claim).__name__}")
    if statically_known_true(claim):
        return True
    return False if statically_known_true(torch.sym_not(claim)) else None


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    result: Verdict = True
    for verdict in verdicts:
        if verdict is False:
            return False
        result = result and verdict
    return result


def any_of(verdicts: Iterable[Verdict]) -> Verdict:
    return negated(all_of(map(negated, verdicts)))


def negated(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict
