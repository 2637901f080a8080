"""Whether a new order is worth having, though the run's conditions are not known and the rates may be off."""

from typing import NamedTuple

from fxpasses.analysis.cost.profile import DeviceProfile
from fxpasses.analysis.cost.timeline import Conditions, Step, seconds_per_call

_LEAST_GAIN, _MOST_LOSS = 1.02, 0.98
# A smaller gain is within the model's error, so it counts only if a far slower host would have it too.
_SURE_GAIN, _SLOW_HOST = 1.1, Conditions(host=4, opaque=16)
# A custom op may be a matmul, which takes many times as long as its operands' bytes do.
_HOPEFUL = Conditions(opaque=16)
# Overlap costs the host time, so it loses where the card is faster, or the host slower, than believed.
_ADVERSE = (Conditions(link=0.5), Conditions(gpu=0.5), Conditions(host=1.5))


class Comparison(NamedTuple):
    before: float
    after: float

    @property
    def speedup(self) -> float:
        return self.before / self.after if self.after else 1.0

    def __str__(self) -> str:
        return f"modelled {self.before * 1e3:.3g} ms as it is and {self.after * 1e3:.3g} ms overlapped"


class Outlook(NamedTuple):
    """For pinned inputs, or for pageable ones."""

    best: Comparison
    worst: Comparison

    @property
    def may_lose(self) -> bool:
        return self.worst.speedup < _MOST_LOSS


def outlook(
    before: list[Step], after: list[Step], profile: DeviceProfile, is_pageable: bool, are_calls_queued: bool
) -> Outlook:
    """Unless the calls are known to be queued behind each other, a call on an idle GPU counts too."""

    def compared(conditions: Conditions) -> list[Comparison]:
        conditions = conditions._replace(is_pageable=is_pageable)
        times = (seconds_per_call(steps, profile, conditions) for steps in (before, after))
        idle, queued = map(Comparison, *times)
        return [queued] if are_calls_queued else [idle, queued]

    adverse = (each for conditions in _ADVERSE for each in compared(conditions))
    best = max(compared(_HOPEFUL), key=_speedup)
    if _LEAST_GAIN <= best.speedup < _SURE_GAIN:
        best = min(best, *compared(_SLOW_HOST), key=_speedup)
    return Outlook(best, min(adverse, key=_speedup))


def reason_to_decline(*outlooks: Outlook) -> str | None:
    if (best := max((each.best for each in outlooks), key=_speedup)).speedup < _LEAST_GAIN:
        return f"overlap would not pay: {best}"
    if losing := next((each for each in outlooks if each.may_lose), None):
        return f"overlap would not pay on a faster card or a slower host: {losing.worst}"
    return None


def _speedup(comparison: Comparison) -> float:
    return comparison.speedup
