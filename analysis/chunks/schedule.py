"""Orders a program's calls into steps: single calls, and loops over chunks of rows.

A call with a cut is put off until all of its result is needed. One loop then computes that, and all else
that is ready and shares its work. What a later loop needs is stored if a matmul made it, and else made again.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from fxpasses.analysis.dialect import Fetch
from fxpasses.analysis.graph.effects import Effect

from .axes import ATTENTIONS, MATMULS, Axis, Cut, cuts_for, packet_of
from .program import Call, SizedProgram, TensorType

aten = torch.ops.aten
# The sizes that are tried as the number of rows.
_MOST_TRIED = 4
# The peak of a schedule is judged with so many chunks.
_USUAL_CHUNKS = 32
_SMALL_BYTES = 2**16


@dataclass(eq=False)
class Loop:
    row_count: int
    calls: list[Call]
    # Those whose whole results it makes.
    stored: list[Call]
    # The most that one row's temporaries take at once.
    row_bytes: float


Step = Call | Loop


class Schedule:
    def __init__(self, program: SizedProgram, cuts: dict[Call, Cut], most_weight_bytes: int) -> None:
        """A loop holds the uploads of all its weights, which take about `most_weight_bytes` or less."""
        self.program, self.cuts = program, cuts
        self.steps: list[Step] = []
        calls = program.calls
        self._done = {each for each in calls[:-1] if each.op is None}
        self._put_off = self._cheap_to_put_off()
        ends = [*sorted(self._barriers(most_weight_bytes)), len(calls) - 1]
        start = 0
        for end in ends:
            self._segment = calls[start:end]
            self._schedule_the_segment(calls[end])
            start = end
        self._need(calls[-1].operands)

    def takes_rows(self, user: Call, at: int) -> bool:
        """Whether the user takes a chunk of that operand just as the operand's own cut makes it."""
        made = self.cuts.get(user.operands[at])
        wanted = self.cuts[user].operands[at] if user in self.cuts else None
        return made is not None and wanted is not None and wanted == made.axis

    def _needed_whole(self, call: Call) -> Iterator[Call]:
        return (each for at, each in enumerate(call.operands) if not self.takes_rows(call, at))

    def _cheap_to_put_off(self) -> set[Call]:
        """Uploads, what is made of them alone, views and small results wait for their first reader."""
        weights, found = set[Call](), set[Call]()
        for call in self.program.calls:
            if call.op is None or call in self.cuts or call.effect is not Effect.NONE:
                continue
            if call.op is Fetch.op or (call.operands and weights.issuperset(call.operands)):
                weights.add(call)
            is_small = isinstance(call.type, TensorType) and call.nbytes <= _SMALL_BYTES
            if (
                call in weights
                or call.is_a_view
                or (is_small and found.issuperset(call.operands))
                or not call.operands
            ):
                found.add(call)
        return found

    def _barriers(self, most_weight_bytes: int) -> set[int]:
        """Returns the positions that no loop crosses: writes, and narrow places between many weights."""
        calls = self.program.calls
        found = {each.position for each in calls if each.effect in (Effect.MUTATES, Effect.UNKNOWN)}
        held = _held([each for each in calls if each not in self._put_off], self.program.calls)
        totals = list(itertools.accumulate(each.nbytes * (each.op is Fetch.op) for each in calls))
        last = 0
        for position, total in enumerate(totals):
            if total - totals[last] > most_weight_bytes:
                later_half = (
                    at
                    for at in range(last + 1, position + 1)
                    if 2 * (totals[at] - totals[last]) > most_weight_bytes
                )
                found.add(last := min(later_half, key=held.__getitem__))
        return found

    def _schedule_the_segment(self, end: Call) -> None:
        outliving = [
            each for each in self._segment if any(user.position >= end.position for user in each.users)
        ]
        is_a_write = end.effect in (Effect.MUTATES, Effect.UNKNOWN)
        wanted = [each for call in self._segment for each in self._needed_whole(call)] + outliving
        self._targets = {
            part for each in wanted if each in self.cuts for part in _parts(self._to_store(each))
        }
        for call in self._segment:
            if call in self.cuts:
                self._need(each for each in self._needed_whole(call) if not self._is_at_hand(each))
            elif call not in self._put_off:
                self._need([call])
        self._need(part for each in outliving if each in self.cuts for part in _parts(each))
        if is_a_write:
            self._need(each for each in self._put_off if each.position < end.position)

    def _is_at_hand(self, call: Call) -> bool:
        """Whether it is done, or needs only calls that have been put off."""
        seen, unvisited = set[Call](), [call]
        while unvisited:
            if (each := unvisited.pop()) not in self._done and each not in seen:
                if each not in self._put_off:
                    return False
                seen.add(each)
                unvisited += each.operands
        return True

    def _to_store(self, call: Call) -> Call:
        """A view is taken of the whole, so that it keeps its strides and its aliases."""
        while call.is_a_view and call.operands[0] in self.cuts:
            call = call.operands[0]
        return call

    def _need(self, wanted: Iterable[Call]) -> None:
        """Adds the steps that make these results whole."""
        single, unvisited = set[Call](), sorted(wanted, key=_position, reverse=True)
        while unvisited:
            if (call := unvisited.pop()) in self._done or call in single:
                continue
            if call in self.cuts and not call.is_a_view:
                self._add_a_loop(call)
            else:
                single.add(call)
                unvisited += (*call.operands, *(_parts(call) if call in self.cuts else ()))
        for call in sorted(single - self._done, key=_position):
            self.steps.append(call)
            self._done.add(call)

    def _cone(self, targets: Iterable[Call]) -> set[Call]:
        """Returns the calls that a loop must run for these results."""
        found, unvisited = set[Call](), list(targets)
        while unvisited:
            if (call := unvisited.pop()) not in found and call not in self._done:
                found.add(call)
                unvisited += (each for at, each in enumerate(call.operands) if self.takes_rows(call, at))
                unvisited += _parts(call)
        return found

    def _add_a_loop(self, target: Call) -> None:
        self._need(
            each
            for call in self._cone([target])
            for each in self._needed_whole(call)
            if not self._is_at_hand(each)
        )
        if target in self._done:
            return
        members, stored = self._cone([target]), {target}
        for other in self._ready_targets():
            if not (cone := self._cone([other])).isdisjoint(members):
                members |= cone
                stored.add(other)
        calls = sorted(members, key=_position)
        self._need(each for call in calls for each in self._needed_whole(call))
        stored |= self._too_costly_to_repeat(calls, stored)
        self.steps.append(
            Loop(self.cuts[target].row_count, calls, sorted(stored, key=_position), self._row_bytes(calls))
        )
        self._done |= stored

    def _ready_targets(self) -> Iterator[Call]:
        """Yields the results that are wanted whole, and wait for no other step."""
        ready: set[Call] = set()
        for call in self._segment:
            if (
                call in self.cuts
                and call not in self._done
                and all(
                    self._is_at_hand(each) or (self.takes_rows(call, at) and each in ready)
                    for at, each in enumerate(call.operands)
                )
            ):
                ready.add(call)
                yield from [call] * (call in self._targets)

    def _too_costly_to_repeat(self, calls: list[Call], stored: Collection[Call]) -> set[Call]:
        members, costly, found = set(calls), set[Call](), set[Call]()
        wanted_later = {
            self._to_store(each)
            for each in calls
            if any(user not in members and user not in self._done for user in each.users)
        }
        for call in calls:
            if (
                packet_of(call) in MATMULS
                or packet_of(call) in ATTENTIONS
                or not costly.isdisjoint(call.operands)
            ):
                (found if call in wanted_later or call in stored else costly).add(call)
        return found

    def _row_bytes(self, calls: list[Call]) -> float:
        """With the slices of whole tensors, which may have to be copied."""
        rowwise = [each for each in calls if self.cuts[each].axis]
        sliced = {
            each
            for call in calls
            for each, axis in zip(call.operands, self.cuts[call].operands, strict=True)
            if axis and each in self._done
        }
        nbytes = max(_held(rowwise, calls), default=0) + sum(each.first_type.nbytes for each in sliced)
        return nbytes / self.cuts[calls[0]].row_count

    @property
    def loops(self) -> list[Loop]:
        return [each for each in self.steps if isinstance(each, Loop)]

    @cached_property
    def last_uses(self) -> list[list[Call]]:
        """For each step, the whole results that no later step reads."""
        last: dict[Call, int] = {}
        for at, step in enumerate(self.steps):
            calls = step.calls if isinstance(step, Loop) else [step]
            last |= {each: at for call in calls for each in (call, *call.operands)}
        found: list[list[Call]] = [[] for _ in self.steps]
        for call in last.keys() - set(self.program.calls[-1].operands):
            found[last[call]].append(call)
        return found

    @cached_property
    def held(self) -> list[int]:
        """What is on the GPU in each step, besides the inputs and the weights."""
        found, live = [], Counter[Call]()
        for step, dropped in zip(self.steps, self.last_uses, strict=True):
            made = step.stored if isinstance(step, Loop) else [step]
            live.update(each.owner for each in made)
            temporaries = (
                step.row_bytes * -(-step.row_count // _USUAL_CHUNKS) if isinstance(step, Loop) else 0
            )
            found.append(int(temporaries) + sum(each.nbytes for each in live if each.op is not Fetch.op))
            live -= Counter(each.owner for each in dropped if each in self._done)
        return found

    @property
    def peak_bytes(self) -> int:
        return max(self.held, default=0)


_position = operator.attrgetter("position")


def _parts(call: Call) -> list[Call]:
    """Returns the calls that take each of its results. Only a tensor can be stored or sliced."""
    return call.users if isinstance(call.type, list) else [call]


def _held(counted: list[Call], calls: list[Call]) -> list[int]:
    """Returns the bytes of the counted results that are alive as each of the calls starts or runs."""
    places = {call: at for at, call in enumerate(calls)}
    ends = {each.owner: at for at, call in enumerate(calls) for each in call.operands}
    changes = [0] * (len(calls) + 1)
    for call in counted:
        changes[places[call]] += call.nbytes
        changes[ends.get(call, places[call]) + 1] -= call.nbytes
    return list(itertools.accumulate(changes))[:-1]


def by_rows(program: SizedProgram, most_weight_bytes: int) -> Schedule:
    """Returns the schedule with the least peak, among those for the sizes that most of the memory has."""
    weights = Counter[int]()
    for call in program.calls:
        for size in set(call.type.shape) - {1} if call.nbytes and call.op is not Fetch.op else ():
            weights[size] += call.nbytes
    tried = sorted((size for size, _ in weights.most_common(_MOST_TRIED)), reverse=True)
    choices = [cuts_for(program.calls, _with_their_pieces(size, program.calls)) for size in tried]
    schedules = (Schedule(program, cuts, most_weight_bytes) for cuts in choices or [{}])
    return min(schedules, key=lambda each: each.peak_bytes)


def _with_their_pieces(row_count: int, calls: list[Call]) -> set[int]:
    """An image's tokens are joined with a text's, and parted again."""
    found = {row_count}
    for call in calls:
        if packet_of(call) in (aten.cat, aten.slice):
            sizes = {
                each.type.shape[call.argument("dim")] for each in (call, *call.operands) if each.type.nbytes
            }
            found |= {each for each in sizes if row_count in sizes and row_count < 2 * each < 4 * row_count}
    return found


def by_heads(program: SizedProgram, caches: Collection[Call]) -> Schedule:
    """Returns the schedule that takes these keys and values through their readers by groups of heads."""
    seeds = {each: Axis(1, each.type.shape[1]) for each in caches}
    cuts = cuts_for([each for each in program.calls if each not in seeds], seeds=seeds)
    return Schedule(program, cuts, 0)
