"""The modelled memory of a graph, besides its inputs."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch import fx

from fxpasses.analysis.dialect import Fetch, Join, Pack, Start
from fxpasses.analysis.graph.aliases import storage_owners, viewed_by
from fxpasses.analysis.graph.nodes import graph_of, is_on_gpu, op_name, tensor_of, value_of
from fxpasses.analysis.graph.source_lines import SourceLine, source_line
from fxpasses.analysis.graph.transfers import hinted_bytes, transfer_at
from fxpasses.analysis.shapes.prover import statically_known
from fxpasses.analysis.torch_internals import expression_of

from .fusion import can_fuse, fused_kernels, runs_alone


class LiveTensor(NamedTuple):
    name: str
    nbytes: sympy.Expr
    line: SourceLine


@dataclass(frozen=True)
class PeakMemory:
    """What `peak_memory` returns. All of it is modelled, and leaves out the graph's inputs.

    Attributes:
        nbytes: The peak, as a sympy expression of the inputs' sizes.
        example_bytes: The same at the sizes that the graph was traced with.
        tensors: Those that are alive then, the largest first, each with its `name`, `nbytes` and `line`.
        timeline: The bytes that are held at each node, at those sizes.
    """

    nbytes: sympy.Expr
    example_bytes: int
    tensors: tuple[LiveTensor, ...]
    timeline: tuple[int, ...]


class _Lifetime(NamedTuple):
    """Of one buffer: the positions of the first and the last node during which it is held."""

    node: fx.Node
    first: int
    last: int


def peak_memory(graph: fx.Graph | fx.GraphModule) -> PeakMemory:
    """Returns the most GPU memory that Inductor's code for a graph holds at once. It adds no guard.

    Args:
        graph: A post-grad graph, as from a hook or from `fxpasses.testing.capture`.

    >>> import torch
    >>> from fxpasses.testing import capture
    >>> def mlp(x, w): return (x.cuda() @ w.cuda()).relu().sum()
    >>> peak = peak_memory(capture(mlp, torch.ones(8, 4), torch.ones(4, 16), stage="post_grad"))
    >>> peak.nbytes, [each.nbytes for each in peak.tensors]
    (896, [512, 256, 128])
    """
    graph = graph_of(graph)
    if any("example_value" in node.meta for node in graph.nodes):
        raise ValueError('peak_memory takes an ATen graph, such as that of the stage "post_grad"')
    lifetimes = [each for each in _buffers(graph) if each.node.target is not Fetch.op]
    timeline = _timeline(lifetimes, len(graph.nodes))
    top = timeline.index(max(timeline))
    alive = sorted(
        (each.node for each in lifetimes if each.first <= top <= each.last),
        key=lambda node: -hinted_bytes(value_of(node)),
    )
    tensors = tuple(LiveTensor(node.name, _bytes_of(node), source_line(node)) for node in alive)
    return PeakMemory(_symbolic_peak(lifetimes), timeline[top], tensors, tuple(timeline))


def _bytes_of(node: fx.Node) -> sympy.Expr:
    tensor = value_of(node)
    return _product(tuple(map(expression_of, tensor.shape))) * tensor.itemsize


@functools.lru_cache(maxsize=4096)
def _product(sizes: tuple[sympy.Expr, ...]) -> sympy.Expr:
    return sympy.sympify(math.prod(sizes))


def _symbolic_peak(lifetimes: list[_Lifetime]) -> sympy.Expr:
    """Keeps each moment that no other is above in all of its terms."""
    changes = sorted(
        itertools.chain(
            ((each.first, 1, at) for at, each in enumerate(lifetimes)),
            ((each.last + 1, -1, at) for at, each in enumerate(lifetimes)),
        )
    )
    terms = [_bytes_of(each.node).as_coeff_Mul() for each in lifetimes]
    held, tops, was_rising = Counter[sympy.Expr](), list[Counter[sympy.Expr]](), False
    for _, sign, at in changes:
        if was_rising and sign < 0 and not any(held <= top for top in tops):
            tops = [top for top in tops if not top <= held] + [+held]
        held[terms[at][1]] += sign * int(terms[at][0])
        was_rising = sign > 0
    sums = [sympy.Add(*(count * term for term, count in top.items())) for top in tops]
    return sympy.Max(*sums, evaluate=False) if len(sums) > 1 else sympy.Add(*sums)


def _buffers(graph: fx.Graph) -> list[_Lifetime]:
    """A fused kernel reads its buffers where it stores its result, which may take the place of one."""
    kernels, owners = fused_kernels(graph), storage_owners(graph)
    places = {node: at for at, node in enumerate(graph.nodes)}
    reads: dict[fx.Node, set[fx.Node]] = {}
    firsts, lasts = dict[fx.Node, int](), dict[fx.Node, int]()
    for node, at in places.items():
        read = {each for operand in node.all_input_nodes for each in reads[operand]}
        if owners[node] is not node and (viewed := viewed_by(node)):
            # A wait also holds its copy's source.
            reads[node] = reads[viewed]
            lasts |= dict.fromkeys(read, at)
            continue
        if can_fuse(node) and node not in kernels:
            reads[node] = read
            continue
        lasts |= dict.fromkeys(read, at)
        reads[node] = {node}
        if node.op == "call_function" and tensor_of(node) is not None and is_on_gpu(node):
            # One of several results exists from their op on.
            firsts[node] = at if hasattr(node.target, "_schema") else places[node.all_input_nodes[0]]
    ending: dict[int, list[fx.Node]] = {}
    for node in firsts:
        ending.setdefault(lasts.setdefault(node, firsts[node]), []).append(node)
    fused = (each for each in firsts if each in kernels and not runs_alone(each))
    for node in (each for each in fused if op_name(each) != "aten::clone"):
        alike = (each for each in ending.get(places[node], ()) if each is not node and _is_alike(each, node))
        if source := next(alike, None):
            lasts[source] -= 1
    lifetimes = [_Lifetime(node, first, lasts[node]) for node, first in firsts.items()]
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        # Inductor copies the caller's images to channels-last.
        images = node.all_input_nodes[0]
        if owners[images].op == "placeholder" and is_on_gpu(images) and value_of(images).dim() == 4:
            is_copied = statically_known(value_of(images).stride(1) == 1) is not True
            lifetimes += [_Lifetime(images, places[node], places[node])] * is_copied
    return lifetimes


def _is_alike(first: fx.Node, second: fx.Node) -> bool:
    return value_of(first).dtype == value_of(second).dtype and _bytes_of(first) == _bytes_of(second)


def _timeline(lifetimes: list[_Lifetime], length: int) -> list[int]:
    changes = [0] * (length + 1)
    for node, first, last in lifetimes:
        changes[first] += (nbytes := hinted_bytes(value_of(node)))
        changes[last + 1] -= nbytes
    return list(itertools.accumulate(changes))[:length]


def device_bytes(graph: fx.Graph) -> dict[fx.Node, int]:
    """What the graph holds on the GPU while each node runs."""
    return dict(zip(graph.nodes, _timeline(_buffers(graph), len(graph.nodes)), strict=True))


def peak_bytes(graph: fx.Graph) -> int:
    return max(device_bytes(graph).values(), default=0)


def peak_pinned_bytes(graph: fx.Graph) -> int:
    return max(_held(graph, _pins).values(), default=0)


def _pins(node: fx.Node) -> bool:
    if transfer := transfer_at(node):
        start = Start.match(node)
        is_async_download = transfer.direction == "download" and transfer.non_blocking
        return transfer.pin or (is_async_download and not (start and start.pageable))
    is_staging = node.target in (Pack.op, Join.op) and not is_on_gpu(node)
    return is_staging or op_name(node).endswith("pin_memory") or bool(node.kwargs.get("pin_memory"))


def _held(graph: fx.Graph, allocates: Callable[[fx.Node], bool]) -> dict[fx.Node, int]:
    owners = storage_owners(graph)
    last_uses = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    freed: Counter[fx.Node] = Counter()
    held, total = {}, 0
    for node in graph.nodes:
        tensor = tensor_of(node)
        if tensor is not None and node.op == "call_function" and owners[node] is node and allocates(node):
            total += hinted_bytes(tensor)
            freed[last_uses.get(node, node)] += hinted_bytes(tensor)
        held[node] = total
        total -= freed[node]
    return held
