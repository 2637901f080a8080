"""A graph as lines of text, and the difference between two such listings."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.nodes import graph_of, op_name, tensors_of
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.analysis.graph.user_streams import Streams, has_streams, uses_streams
from fxpasses.analysis.torch_internals import device_of

_SYMBOL = re.compile(r"\b([su])\d+\b")


@dataclass(frozen=True)
class Row:
    """One node. The last four are empty for a node that gives no tensor."""

    name: str
    call: str
    shape: str = ""
    strides: str = ""
    device: str = ""
    stream: str = ""

    @property
    def facts(self) -> str:
        return " ".join(
            filter(None, (self.shape, self.strides, self.device, self.stream and f"on {self.stream}"))
        )

    def __str__(self) -> str:
        return self.call + (f"  # {self.facts}" if self.facts else "")


def rows_of(graph: fx.Graph, names: dict[fx.Node, str] | None = None) -> list[Row]:
    streams = Streams(graph) if uses_streams(graph) else None
    # Most tensors share a few shapes, and sympy is slow to print one.
    texts: dict[Any, str] = {}

    def numbers(values: Sequence[Any]) -> str:
        terms = [value.node.expr if isinstance(value, torch.SymInt) else value for value in values]
        return ", ".join(texts.get(term) or texts.setdefault(term, str(term)) for term in terms)

    def row(node: fx.Node) -> Row:
        name, call = names[node] if names else node.name, _call(node, names)
        if node.op == "output" or not (tensors := tensors_of(node)):
            return Row(name, call)
        shape = ", ".join(f"{str(t.dtype).removeprefix('torch.')}[{numbers(t.shape)}]" for t in tensors)
        strides = ", ".join(f"({numbers(t.stride())})" for t in tensors if t.layout == torch.strided)
        device, transfer, stream = device_of(tensors[0]), transfer_at(node), ""
        if transfer and transfer.on_copy_stream:
            stream = transfer.direction
        elif node.op != "placeholder" and (transfer or has_streams(tensors[0])):
            lane = (
                streams.lane(streams.handle_at(node, transfer.device if transfer else device))
                if streams
                else ""
            )
            stream = "compute" if not lane or lane.startswith("current:") else lane
        return Row(name, call, shape, strides, str(device), stream)

    return [row(node) for node in graph.nodes]


def _call(node: fx.Node, names: dict[fx.Node, str] | None) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value] if names else value.name
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, slice):
            return ":".join(
                "" if part is None else shown(part) for part in (value.start, value.stop, value.step)
            )
        # A function's repr has its address in it.
        return (
            str(value) if isinstance(value, torch.device) else getattr(value, "__name__", None) or repr(value)
        )

    if node.op == "output":
        return f"return {shown(node.args[0])}"
    if node.op == "placeholder":
        return f"{shown(node)} = input"
    arguments = [*map(shown, node.args), *(f"{key}={shown(value)}" for key, value in node.kwargs.items())]
    return f"{shown(node)} = {op_name(node).replace('::', '.') or node.target}({', '.join(arguments)})"


def format_graph(graph: fx.Graph | fx.GraphModule, *, metadata: bool = True) -> str:
    """Returns a graph as text, one line a node. Nodes and symbols are numbered, so the text is stable.

    Args:
        graph: Any FX graph.
        metadata: Whether to show each result's dtype, sizes, strides, device and stream.

    >>> from fxpasses.testing import capture
    >>> print(format_graph(capture(lambda x: x.t().cuda(), torch.ones(2, 3), stage="post_grad")))
    in0 = input  # float32[2, 3] (3, 1) cpu
    permute0 = aten.permute(in0, [1, 0])  # float32[3, 2] (1, 3) cpu
    device_put0 = prims.device_put(permute0, cuda:0)  # float32[3, 2] (1, 3) cuda:0 on compute
    return [device_put0]
    """
    graph = graph_of(graph)
    counts, names, symbols = Counter[str](), {}, dict[str, str]()
    for node in graph.nodes:
        kind = op_name(node).rpartition("::")[2] or ("in" if node.op == "placeholder" else node.op)
        names[node] = f"{kind}{counts[kind]}"
        counts[kind] += 1
    text = "\n".join(str(row) if metadata else row.call for row in rows_of(graph, names))
    return _SYMBOL.sub(lambda found: symbols.setdefault(found[0], f"{found[1]}{len(symbols)}"), text)


def changes(before: Sequence[Row], after: Sequence[Row], context: int = 2) -> Iterator[tuple[str, list[Row]]]:
    """Runs of rows, each marked "-", "+", " ", or "..." where it is unchanged and far from a change."""
    steps = difflib.SequenceMatcher(None, before, after).get_opcodes()
    for index, (kind, old_start, old_stop, start, stop) in enumerate(steps):
        rows = list(after[start:stop])
        runs = [("-", list(before[old_start:old_stop])), ("+", rows)]
        if kind == "equal":
            head = context if index > 0 else 0
            tail = len(rows) - context if index < len(steps) - 1 else len(rows)
            folded = [(" ", rows[:head]), ("...", rows[head:tail]), (" ", rows[tail:])]
            runs = folded if tail - head > 1 else [(" ", rows)]
        yield from (run for run in runs if run[1])


def format_changes(before: Sequence[Row], after: Sequence[Row]) -> str:
    return "\n".join(
        f"  ... {len(rows)} unchanged" if mark == "..." else "\n".join(f"{mark} {row}" for row in rows)
        for mark, rows in changes(before, after)
    )
