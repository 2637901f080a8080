"""Assertions on a captured graph."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.nodes import graph_of, stage_of
from fxpasses.passes.infra.switches import config
from fxpasses.views.listing import format_changes, format_graph, rows_of

from .capturing import op_names
from .watching import watched

_HOMES_OF_OPS = (torch.ops.aten, torch.ops.prims, torch.ops.fxpasses, torch, torch.Tensor, operator)


def assert_unchanged(a_pass: Callable[..., Any], graph: fx.Graph | fx.GraphModule) -> None:
    """Runs a pass on a graph, and fails with the diff if there is one.

    Args:
        a_pass: A pass, a pipeline or a function of a graph.
        graph: A captured graph.
    """
    __tracebackhide__ = True
    bare = graph_of(graph)
    before, stage = rows_of(bare), stage_of(bare)
    for each in watched(a_pass, stage):
        with config.patch(strict=True, disable=False):
            each(graph, stage)
        if (after := rows_of(bare)) != before:
            raise AssertionError(f"{each.name} changed the graph:\n{format_changes(before, after)}")


def assert_op_counts(graph: fx.Graph | fx.GraphModule, counts: Mapping[Any, int]) -> None:
    """Fails unless a graph calls each op as often as expected.

    Args:
        graph: A captured graph.
        counts: By op. `torch.ops.aten.mm`, "aten::mm", "aten.mm" and "mm" each stand for all its overloads.

    >>> from fxpasses.testing import capture
    >>> assert_op_counts(capture(lambda x: x @ x @ x, torch.ones(2, 2), stage="joint"), {"mm": 2, "clone": 0})
    """
    __tracebackhide__ = True
    names, wrong = op_names(graph), []
    for op, expected in counts.items():
        name = _name_of(op)
        found = sum(_matches(name, each) for each in names)
        if not found and not _exists(name):
            raise ValueError(f"there is no op named {name!r}")
        if found != expected:
            wrong.append(f"{name}: expected {expected}, found {found}")
    if wrong:
        raise AssertionError(f"{'; '.join(wrong)}, in\n{format_graph(graph)}")


def assert_order(graph: fx.Graph | fx.GraphModule, *ops: Any) -> None:
    """Fails unless a graph has certain calls in a certain order. Others may lie between them.

    Args:
        graph: A captured graph.
        ops: The calls, named as for `assert_op_counts`.
    """
    __tracebackhide__ = True
    if not ops:
        raise ValueError("assert_order needs at least one op")
    remaining, wanted = iter(op_names(graph)), [_name_of(op) for op in ops]
    for index, name in enumerate(wanted):
        if not any(_matches(name, each) for each in remaining):
            place = f" after {', '.join(wanted[:index])}" * bool(index)
            raise AssertionError(f"there is no {name}{place}, in\n{format_graph(graph)}")


def _name_of(op: Any) -> str:
    if isinstance(op, str) or hasattr(op, "overloads") or hasattr(op, "overloadpacket"):
        return "::".join(str(op).strip().removeprefix("torch.ops.").replace("::", ".").split(".")[:2])
    return str(op.__name__)


def _matches(wanted: str, name: str) -> bool:
    return wanted in (name, name.rpartition("::")[2])


def _exists(name: str) -> bool:
    """Or a misspelt op would always be found zero times."""
    space, _, bare = name.rpartition("::")
    homes = [getattr(torch.ops, space)] if space else [*_HOMES_OF_OPS, torch.nn.functional]
    return any(hasattr(home, bare) for home in homes)
