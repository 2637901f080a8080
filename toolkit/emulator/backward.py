"""Runs each backward op on its forward op's stream, with the waits that autograd's engine adds."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from fxpasses.analysis.hazards.blocks import Block
from fxpasses.analysis.hazards.clocks import Clock, Lane

from .machine import Machine

Gradients = Sequence[torch.Tensor | None]


@contextmanager
def on_forward_streams(machine: Machine, outputs: Sequence[Any]) -> Iterator[None]:
    thread = machine.thread
    device, lanes, ambient = thread.device, thread.lanes, thread.ambient
    run = _BackwardRun(machine)
    with ExitStack() as hooks:
        for node, number in _forward_numbers(outputs).items():
            switch = bisect.bisect_right(thread.switches, number, key=lambda entry: entry[0]) - 1
            before = functools.partial(run.before, node, thread.switches[switch][1])
            hooks.enter_context(node.register_prehook(before))
            if len(thread.switches) > 1:
                hooks.enter_context(node.register_hook(functools.partial(run.after, node)))
        try:
            yield
        finally:
            thread.device, thread.lanes, thread.ambient = device, lanes, ambient
    for lane in run.used:
        machine.wait(lanes[lane.device], lane.clock)


def _forward_numbers(outputs: Sequence[Any]) -> dict[Node, int]:
    """When each node was made. A leaf's accumulator counts as made by the leaf's first use."""
    roots = [
        (get_gradient_edge(o) if isinstance(o, torch.Tensor) else o).node for o in outputs if _is_root(o)
    ]
    numbers = {node: node._sequence_nr() for node in roots}
    unvisited = list(numbers)
    while unvisited:
        node = unvisited.pop()
        for earlier, _ in node.next_functions:
            if earlier is not None:
                if earlier not in numbers:
                    unvisited.append(earlier)
                numbers[earlier] = min(numbers.get(earlier, earlier._sequence_nr()), numbers[node])
    return numbers


def _is_root(output: Any) -> bool:
    return not isinstance(output, torch.Tensor) or output.requires_grad


class _BackwardRun:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.used: set[Lane] = set()
        self._at_the_call = [machine.snapshot(lane) for lane in machine.thread.lanes]
        self._arrivals: dict[Node, list[tuple[Clock, Block]]] = defaultdict(list)
        self._unfinished: list[tuple[Lane, Clock]] = []

    def before(self, node: Node, lanes: tuple[Lane, ...], gradients: Gradients) -> None:
        machine, thread = self.machine, self.machine.thread
        # The engine sums gradients between two nodes, so only now is the last one's work complete.
        for lane, clock in self._unfinished:
            clock.update(lane.clock)
        self._unfinished.clear()

        blocks = [b for g in gradients if g is not None and (b := machine.block_of(g)) and b.owner]
        thread.lanes, thread.ambient = lanes, blocks[0].device if blocks else None
        if thread.ambient is not None:
            thread.device = thread.ambient
        for lane in set(lanes) - self.used:
            self.used.add(lane)
            machine.wait(lane, self._at_the_call[lane.device])
        arrivals = self._arrivals.pop(node, [])
        for block in blocks:
            assert block.owner is not None
            self._hand_over(lanes[block.owner.device], [*arrivals, ({}, block)])

    def after(self, node: Node, results: Gradients, _: Gradients) -> None:
        for (consumer, _input), result in zip(node.next_functions, results, strict=False):
            if consumer is not None and result is not None:
                block = self.machine.block_of(result)
                if block and block.owner:
                    lane, clock = self.machine.thread.lanes[block.owner.device], Clock()
                    self._hand_over(lane, self._arrivals[consumer])
                    self._arrivals[consumer].append((clock, block))
                    self._unfinished.append((lane, clock))

    def _hand_over(self, lane: Lane, arrivals: list[tuple[Clock, Block]]) -> None:
        for clock, block in arrivals:
            self.machine.wait(lane, clock)
            block.recorded_on.add(lane)
