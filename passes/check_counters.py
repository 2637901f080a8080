"""The pass that fails a step whose stamps are ahead of its counter."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx

from fxpasses.analysis.counter_resets import guard_against_reset
from fxpasses.analysis.counters import GATHERS, Age, Counters, bare_name
from fxpasses.analysis.dialect import Checked, RaiseIf
from fxpasses.analysis.graph.aliases import is_view
from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import Stage, argument, tensor_of, value_of
from fxpasses.analysis.graph.source_lines import source_line
from fxpasses.analysis.shapes.prover import statically_known
from fxpasses.analysis.shapes.strides import is_pointwise
from fxpasses.analysis.torch_module_state import is_read_besides_its_update

from .inductor import patches
from .infra.base import Pass
from .infra.builders import insert, insert_call, replace
from .infra.options import check_flag
from .infra.remarks import Remark

aten = torch.ops.aten


class CounterWarning(RuntimeWarning):
    """A step counter is not saved, or saving it has a cost."""


@dataclass(frozen=True)
class CheckCounters(Pass):
    """Fails a step whose stamps are ahead of its counter, as they are when a checkpoint lost the counter.

    `decay ** (iter - prev_iter - 1)` would then blow up with no error. A program that clamps or tests
    that difference handles the case itself, and gets no check.

    Args:
        reject_equal_stamps: Also fail for a stamp that equals the counter.

    >>> from fxpasses.testing import capture, op_names
    >>> def age(step, stamps, rows):
    ...     elapsed = step.add_(1) - stamps[rows]
    ...     stamps[rows] = step
    ...     return elapsed
    >>> module = capture(age, torch.tensor(0), torch.zeros(9, dtype=torch.long), torch.arange(3))
    >>> _ = CheckCounters()(module)
    >>> op_names(module).count("fxpasses::checked")
    1
    """

    reject_equal_stamps: bool = False

    stages: ClassVar[tuple[Stage, ...]] = ("pre_grad",)

    def __post_init__(self) -> None:
        check_flag(self, "reject_equal_stamps")

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        for node in list(graph.nodes):
            if bare_name(node) == "assert_async" and len(node.args) + len(node.kwargs) == 1:
                yield self.applied(node, "gave this assertion a message, without which torch deletes it")
                _keep_assertion(node)
        if Checked.all_in(graph):
            return
        counters = Counters(graph)
        for attribute, user in counters.unsaved():
            if user or is_read_besides_its_update(attribute.name.rpartition(".")[2]):
                message = f"the step counter {attribute.name} is not in state_dict, so a checkpoint loses it"
                warnings.warn(f"{message}. fxpasses.persist_counters saves it.", CounterWarning, stacklevel=1)
                yield self.declined(user or graph.output_node(), message, "call fxpasses.persist_counters")
        for age in list(counters.ages()):
            stamps, counter = counters.name_of(age.stamps), counters.name_of(age.counter)
            kind, result = value_of(age.stamps), value_of(age.node)
            if result.requires_grad or (kind.is_floating_point() and kind.itemsize < 4):
                yield self.declined(
                    age.node,
                    f"{stamps} needs a gradient, or is too coarse to hold steps",
                    "make it an int64 buffer",
                )
                continue
            if guard := guard_against_reset(age, counters):
                yield self.declined(guard, f"the program itself handles {stamps} being ahead of {counter}")
                continue
            relation = ">=" if self.reject_equal_stamps else ">"
            self._check(age, f"{stamps} {relation} {counter}: the stamps are ahead of the step counter")
            yield self.applied(age.node, f"the step now fails if {stamps} {relation} {counter}")

    def _check(self, age: Age, failure: str) -> None:
        patches.key_caches_on_our_source()
        node = _rows_taken_from(age) or age.node

        def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
            return insert_call(op, *args, before=age.node, **kwargs)

        rows = age.rows if node is age.node else _gather_like(node, age.rows, before=age.node)
        dtype, bound = value_of(age.stamps).dtype, age.minuend
        if tensor_of(bound) is None:
            bound = call(aten.new_full.default, rows, [], bound, dtype=dtype)
        bound = call(aten.add.Tensor, bound, age.offset) if age.offset else bound
        if dtype.is_floating_point:
            # Rounded as the stamps were, which never reverses an order.
            bound = call(aten._to_copy.default, bound, dtype=dtype)
        is_ahead = call(aten.gt.Tensor, rows, bound)
        if self.reject_equal_stamps:
            is_equal = call(aten.eq.Tensor, rows, bound)
            if dtype.is_floating_point:  # past this, two steps can share a stamp
                is_exact = call(aten.lt.Scalar, bound, 2 / torch.finfo(dtype).eps)
                is_equal = call(aten.logical_and.default, is_equal, is_exact)
            is_ahead = call(aten.logical_or.default, is_ahead, is_equal)
        # Zero is a row that was never stamped, and what a kernel's unused lanes load.
        fails = call(aten.logical_and.default, is_ahead, call(aten.ne.Scalar, rows, 0))
        message = _printable(f"{failure}. Was the counter restored from the checkpoint?")
        node = _last_of_its_size(node) if value_of(node).is_cpu else node
        readers = list(node.users)
        checked = insert(Checked(node, fails, message), before=node.next, like=age.node)
        for reader in readers:
            reader.replace_input_with(node, checked)


def _rows_taken_from(age: Age) -> fx.Node | None:
    """Of `(iter - stamps)[rows]`, Inductor computes only those rows, and so must the check."""
    node = age.node
    while len(node.users) == 1 and value_of(node).dim() == value_of(age.rows).dim():
        node, operand = next(iter(node.users)), node
        others = [other for other in node.all_input_nodes if other is not operand]
        if bare_name(node) in GATHERS and argument(node, 0, "input") is operand:
            return node if others and all(other < age.node for other in others) else None
        if others or tensor_of(node) is None or not is_pointwise(bare_name(node)):
            break
    return None


def _last_of_its_size(node: fx.Node) -> fx.Node:
    """The host stores what it checks. A row's decay is then worked out once, and not for each column."""
    last = node
    while [*node.users] == [node.next] and node.next.all_input_nodes == [node]:
        node, result = node.next, tensor_of(node.next)
        # Storing 16-bit floats would round them, and Inductor has no kernels for complex numbers.
        if result is None or result.itemsize < 4 or result.is_complex() or written_by(node):
            break
        if is_pointwise(bare_name(node)):
            last = node
        elif not (is_view(node) and statically_known(result.numel() == value_of(last).numel())):
            break
    return last


def _gather_like(gather: fx.Node, table: fx.Node, before: fx.Node) -> fx.Node:
    with before.graph.inserting_before(before):
        rows = before.graph.node_copy(gather)
    rows.update_arg(0, table)
    rows.meta["example_value"] = value_of(gather).to(value_of(table).dtype, copy=True)
    return rows


def _keep_assertion(node: fx.Node) -> None:
    (condition,), line = node.all_input_nodes, source_line(node)
    message = _printable(f"assertion failed at {line}")
    if value_of(condition).is_cpu:
        fails = insert_call(aten.logical_not.default, condition, before=node)
        replace(node, insert(RaiseIf(fails, message), before=node))
    else:
        replace(node, insert_call(aten._assert_async.msg, condition, message, before=node))


def _printable(message: str) -> str:
    """Inductor pastes it into source code, within several layers of quotes."""
    return re.sub(r"[^\w .,:;?<>=()\[\]/+*-]", "_", message, flags=re.ASCII)
