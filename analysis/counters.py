"""Finds step counters in Dynamo's graph, the tensors stamped with them, and their differences."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from .graph.aliases import storage_owners
from .graph.effects import written_by
from .graph.nodes import op_name, tensor_of, value_of
from .torch_module_state import Attribute, module_attributes

_SIGNS = {"add": 1, "iadd": 1, "sub": -1, "isub": -1, "subtract": -1}
# These keep the values of their first operand.
COPIES = {
    "clone",
    "to",
    "float",
    "double",
    "long",
    "int",
    "type",
    "type_as",
    "contiguous",
    "item",
    "cuda",
    "cpu",
}
_SPREADS = {"full", "full_like", "new_full", "tensor", "as_tensor", "scalar_tensor"}
GATHERS = {"getitem", "index_select", "gather", "take", "index"}
_STAMPS = {
    "setitem",
    "copy",
    "fill",
    "where",
    "masked_fill",
    "index_put",
    "index_fill",
    "index_copy",
    "scatter",
}


class Count(NamedTuple):
    """A counter's value at the start of the graph, plus an offset."""

    # An input of the graph, or a module's int.
    counter: fx.Node | Attribute
    offset: float


class Age(NamedTuple):
    """`node` is `minuend - rows`, and the rows come from a tensor that is stamped with that counter."""

    node: fx.Node
    minuend: Any
    rows: fx.Node
    stamps: fx.Node
    counter: fx.Node | Attribute
    # How far this step's stamp is past the minuend.
    offset: float


def bare_name(node: fx.Node) -> str:
    return op_name(node).removeprefix("aten::").strip("_")


class Counters:
    def __init__(self, graph: fx.Graph) -> None:
        self.attributes = list(module_attributes())
        self._by_input = {each.placeholder: each for each in self.attributes}
        self._ints = [a for a in self.attributes if type(a.assigned) is int and a.assigned > a.value]
        self._owners = storage_owners(graph)
        # By storage, as it is at the node being played. An int may fit several counters.
        self._counts: dict[fx.Node, list[Count]] = {}
        self._rows: dict[fx.Node, fx.Node] = {}
        # For each input, its writes. One that is no stamp has no count.
        self._stamps: dict[fx.Node, list[list[Count]]] = defaultdict(list)
        self._differences: list[tuple[fx.Node, list[Count], fx.Node]] = []
        self.used: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            self._play(node)
        self._ends = {node: self._counts.get(node) for node in graph.find_nodes(op="placeholder")}
        results = {node.name: node for node in graph.output_node().all_input_nodes}
        for node in self._ends:
            assigned = getattr(self._by_input.get(node.name), "assigned", None)
            if assigned in results and self._owners[results[assigned]] is not node:
                counts = self._ends[node] = self.counts_of(results[assigned])
                if counts and counts[0].counter is not node:
                    self._stamps[node].append(counts)

    def name_of(self, state: fx.Node | Attribute) -> str:
        if isinstance(state, Attribute):
            return state.name
        known = self._by_input.get(state.name)
        return known.name if known else state.name.strip("_").rpartition("buffers_")[2].removeprefix("l_")

    def unsaved(self) -> Iterator[tuple[Attribute, fx.Node | None]]:
        """The modules' counters that `state_dict` lacks, each tensor with a node that computes with it."""
        yield from ((attribute, None) for attribute in self._ints)
        for counter, user in self.used.items():
            attribute = self._by_input.get(counter.name)
            if attribute and not attribute.is_saved and self._step(counter):
                yield attribute, user

    def ages(self) -> Iterator[Age]:
        for node, minuends, stamps in self._differences:
            for counter, offset in minuends:
                writes = [[c.offset for c in write if c.counter is counter] for write in self._stamps[stamps]]
                if writes and all(writes) and self._only_grows(counter, stamps):
                    offset = max(0, *(max(offsets) - offset for offsets in writes))
                    yield Age(node, node.args[0], node.all_input_nodes[-1], stamps, counter, offset)
                    break

    def _step(self, counter: fx.Node) -> float | None:
        end = self._ends.get(counter)
        return end[0].offset if end and end[0].counter is counter else None

    def _only_grows(self, counter: fx.Node | Attribute, stamps: fx.Node) -> bool:
        """One that is advanced elsewhere is known by its kind: an integer, on the rows of a table."""
        if isinstance(counter, Attribute):
            return True
        step, value = self._step(counter), tensor_of(counter)
        is_integer = value is None or not value.is_floating_point()
        return step is not None and (step > 0 or (step == 0 and is_integer and not _is_scalar(stamps)))

    def counts_of(self, operand: Any) -> list[Count]:
        if isinstance(operand, fx.Node):
            return self._counts.get(self._owners[operand], [])
        if type(operand) not in (int, float):
            return []
        return [Count(a, operand - a.value) for a in self._ints if operand in (a.value, a.assigned)]

    def table_of(self, operand: Any) -> fx.Node | None:
        """The input that the operand is, or holds rows of."""
        owner = (
            self._owners[operand] if isinstance(operand, fx.Node) and tensor_of(operand) is not None else None
        )
        return owner if owner is None or owner.op == "placeholder" else self._rows.get(owner)

    def _play(self, node: fx.Node) -> None:
        name, owner, written = bare_name(node), self._owners[node], written_by(node)
        if node.op == "placeholder" and _is_scalar(node):
            self._counts[owner] = [Count(owner, 0)]
        if not name or (owner is not node and not written):
            return
        first, *others = [*node.args, *node.kwargs.values()] or [None]
        if name in ("sub", "subtract") and len(others) == 1 and not written:
            minuends, table = self.counts_of(first), self.table_of(others[0])
            if minuends and table and first is not others[0]:
                self._differences.append((node, minuends, table))
        counts = self._result_counts(name, first, others)
        # With its condition alone, `where` is `nonzero`.
        if name in _STAMPS and others:
            self._note_stamp(node, name, written)
        for target in (self._owners[each] for each in written):
            self._rows.pop(target, None)
            self._counts[target] = counts if _is_scalar(target) else []
            if name not in _STAMPS:
                self._stamps[target].append([])
        if not written:
            self._counts[owner] = counts
            if name in COPIES | GATHERS and (table := self.table_of(first)):
                self._rows[owner] = table
        for operand in node.all_input_nodes if not counts else ():
            for counter, _ in self.counts_of(operand):
                if isinstance(counter, fx.Node):
                    self.used.setdefault(counter, node)

    def _result_counts(self, name: str, first: Any, others: list[Any]) -> list[Count]:
        if name in _SIGNS and len(others) == 1:
            counted, step = (
                (others[0], first) if _SIGNS[name] > 0 and _is_number(first) else (first, others[0])
            )
            if _is_number(step):
                return [Count(c, offset + _SIGNS[name] * step) for c, offset in self.counts_of(counted)]
        if name in ("copy", "fill", *_SPREADS):
            position = 1 if name == "new_full" else 0
            value = first if name.endswith("tensor") else others[position] if others else None
            return self.counts_of(value)
        return self.counts_of(first) if name in COPIES else []

    def _note_stamp(self, node: fx.Node, name: str, written: list[fx.Node]) -> None:
        operands = [arg for arg in node.args if not isinstance(arg, bool)]
        operands += [
            value for key, value in node.kwargs.items() if key in ("value", "values", "src", "other")
        ]
        accumulates = any(arg is True for arg in node.args) or {"accumulate", "reduce"} & node.kwargs.keys()
        target, value = written[0] if written else operands[0], operands[-1]
        if name == "where":
            choices = sorted([o for o in operands if not _is_mask(o)][-2:] or operands, key=self._is_counted)
            target, value = choices[0], choices[-1]
        table = self.table_of(target)
        if not written and table:
            self._rows[node] = table
        is_reset = isinstance(value, (int, float)) and value <= 0 and not self.counts_of(value)
        is_own = table is not None and (self.table_of(value) is table or self.is_count_of(value, table))
        if table and not (is_reset or is_own):
            self._stamps[table].append([] if accumulates and name != "copy" else self.counts_of(value))

    def _is_counted(self, operand: Any) -> bool:
        return bool(self.counts_of(operand))

    def is_count_of(self, operand: Any, counter: fx.Node | Attribute) -> bool:
        return any(count.counter is counter for count in self.counts_of(operand))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_mask(operand: Any) -> bool:
    return (tensor := tensor_of(operand)) is not None and tensor.dtype == torch.bool


def _is_scalar(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.SymInt) or (
        isinstance(value, torch.Tensor) and all(type(size) is int and size == 1 for size in value.shape)
    )
