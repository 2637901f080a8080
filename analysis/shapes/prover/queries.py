"""Answers a claim from the facts that bear on it."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch

from .cases import ALWAYS, NEVER, both, is_impossible
from .elimination import Budget
from .polynomials import TooHard
from .torch_facts import FactIndex, Ranges, facts_of, interval_of
from .translation import Translation

Verdict = bool | None

_FACTS_READ, _FACTS_USED = 64, 16
_STEPS = 4000


def statically_known(claim: bool | torch.SymBool) -> Verdict:
    """Returns True if a claim holds for every size the graph admits, False if for none, and else None.

    Args:
        claim: A bool or a `SymBool`, such as `x.shape[0] % 8 == 0`. Asking adds no guard.

    >>> from torch.fx.experimental.symbolic_shapes import ShapeEnv
    >>> rows = ShapeEnv().create_unbacked_symint()
    >>> torch._check(rows >= 0)
    >>> statically_known(rows // 2 <= rows), statically_known(rows % 8 > 7), statically_known(rows > 0)
    (True, False, None)
    """
    if isinstance(claim, bool):
        return claim
    if not isinstance(claim, torch.SymBool):
        raise TypeError(f"a claim is a bool or a SymBool, not a {type(claim).__name__}")
    shape_env = getattr(claim.node, "shape_env", None)
    return verdict_in(shape_env, claim.node.expr) if shape_env else claim.node.maybe_as_bool()


def verdict_in(shape_env: Any, claim: sympy.Basic) -> Verdict:
    """The same for a sympy claim about the symbols of a `ShapeEnv`, which may be None if it has none."""
    if shape_env is None:
        return verdict_from(claim, {}, {})
    return verdict_from(claim, facts_of(shape_env), shape_env.var_to_range)


def verdict_from(claim: sympy.Basic, facts: FactIndex, ranges: Mapping[sympy.Symbol, Any]) -> Verdict:
    if isinstance(claim, sympy.logic.boolalg.BooleanAtom):
        return bool(claim)
    # Nearest first: the facts about the claim's symbols, then those about the symbols of these facts.
    symbols, relevant = _symbols_of(claim)[:], dict[sympy.Basic, None]()
    for symbol in symbols:
        for fact in facts.get(symbol, ()):
            if len(relevant) < _FACTS_READ and fact not in relevant:
                relevant[fact] = None
                symbols += [other for other in _symbols_of(fact) if other not in symbols]
    return _decide(claim, tuple(relevant), tuple((s, ranges[s]) for s in symbols if s in ranges))


@functools.lru_cache(maxsize=2**14)
def _symbols_of(claim: sympy.Basic) -> list[sympy.Symbol]:
    return sorted(claim.free_symbols, key=lambda symbol: symbol.name)


@functools.lru_cache(maxsize=2**14)
def _decide(claim: sympy.Basic, facts: tuple[sympy.Basic, ...], ranges: Ranges) -> Verdict:
    translation = Translation(functools.partial(interval_of, ranges=dict(ranges)))
    try:
        counterexamples = {verdict: translation.condition(claim, not verdict) for verdict in (True, False)}
        for verdict, counterexample in counterexamples.items():
            if counterexample == NEVER:
                return verdict
        own = set(_symbols_of(claim))
        facts = tuple(sorted(facts, key=lambda fact: len(own.symmetric_difference(_symbols_of(fact)))))
        closest = map(translation.condition, facts)
        given = list(itertools.islice((fact for fact in closest if fact != ALWAYS), _FACTS_USED))
        known = both(*translation.definitions, *given, *translation.last_resorts())
    except (TooHard, OverflowError, RecursionError):
        return None
    for verdict, counterexample in counterexamples.items():
        try:
            if is_impossible(both(counterexample, known), translation.bounds, Budget(_STEPS)):
                return verdict
        except (TooHard, OverflowError, RecursionError):
            continue
    return None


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
