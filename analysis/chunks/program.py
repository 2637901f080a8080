"""`Program`: an ATen graph as plain data, which is pickled with the compiled code and read at run time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fxpasses.analysis.dialect import (
    Fetch,
    FetchChosen,
    FetchRows,
    MultiplyExperts,
    NoteWrite,
    ParkGradient,
    Store,
)
from fxpasses.analysis.graph.aliases import viewed_by
from fxpasses.analysis.graph.effects import Effect, effect_of, written_by
from fxpasses.analysis.graph.nodes import gpus_of, is_a_number, op_name, tensors_of, value_of
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.analysis.torch_internals import (
    OpOverload,
    device_of,
    draws_by_position,
    expression_of,
    size_hint,
    tree_leaves,
)

_OUR_OPS = {
    each.op for each in (Fetch, FetchChosen, FetchRows, MultiplyExperts, NoteWrite, ParkGradient, Store)
}
_MOST_CONSTANT_BYTES = 2**20
_GETITEM = "getitem"
# In a checkpoint, torch runs each random op through this one, with a generator as that keyword.
WITH_A_GENERATOR, GENERATOR = "graphsafe_run_with_rng_state", "rng_state"
RANDOM = "prims::inductor_random"
Sizes = dict[sympy.Basic, int]


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False, repr=False)
class Call:
    """One node. An input and a constant have no op."""

    name: str
    op: Any
    args: Any
    kwargs: Any
    # A list for an op with several results. For a constant, the tensor is in `args`.
    type: Any
    is_a_view: bool = False
    effect: Effect = Effect.NONE
    # Filled in for one call's sizes. An operand is listed as often as it is passed.
    position: int = 0
    operands: list["Call"] = field(default_factory=list)
    users: list["Call"] = field(default_factory=list)

    def __repr__(self) -> str:
        return self.name

    @property
    def first_type(self) -> Any:
        return self.type[0] if isinstance(self.type, list) else self.type

    @property
    def nbytes(self) -> int:
        """What it allocates on the GPU. Of several results, each counts where it is taken."""
        is_new = isinstance(self.type, TensorType) and self.op is not None and not self.is_a_view
        return self.type.nbytes if is_new and self.type.device.type == "cuda" else 0

    @property
    def owner(self) -> "Call":
        """The call that made its memory."""
        call = self
        while call.is_a_view:
            call = call.operands[0]
        return call

    def argument(self, name: str) -> Any:
        for position, formal in enumerate(self.op._schema.arguments):
            if formal.name == name:
                is_positional = position < len(self.args) and not formal.kwarg_only
                return self.args[position] if is_positional else self.kwargs.get(name, formal.default_value)
        return None


class SizedProgram(NamedTuple):
    """A program at the sizes of one call. The inputs come first in `calls`, and the output last."""

    calls: list[Call]


class Program:
    def __init__(self, graph: fx.Graph) -> None:
        """For a graph against which `obstacle_in` has nothing."""
        inputs = graph.find_nodes(op="placeholder")
        self._sources = size_sources(inputs)
        made: dict[fx.Node, Any] = {}
        self._calls = []
        for node in (*inputs, *(each for each in graph.nodes if each.op != "placeholder")):
            if node.op == "placeholder" or not _is_a_size(node):
                self._calls.append(_call_for(node, made))
            made[node] = _term(value_of(node)) if _is_a_size(node) else self._calls[-1]

    @property
    def size_sources(self) -> dict[sympy.Basic, tuple[int, str, int]]:
        return self._sources

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it writes to nothing, and draws no random number."""
        return all(each.effect is Effect.NONE for each in self._calls)

    @functools.cached_property
    def needs_triton(self) -> bool:
        return any(each.op == "prims.inductor_random.default" for each in self._calls)

    def size_reader(self) -> Callable[[Sequence[Any]], tuple[int, ...]]:
        """Returns a function that gives the sizes of a call's inputs, in the order of `size_sources`."""
        sources = list(self._sources.values())
        if len(sources) > 1 and not any(method for _, method, _ in sources):
            return operator.itemgetter(*(at for at, _, _ in sources))
        return lambda inputs: tuple(
            [getattr(inputs[at], method)(dim) if method else inputs[at] for at, method, dim in sources]
        )

    def at(self, sizes: Sizes) -> SizedProgram:
        made: dict[Call, Call] = {}
        evaluated: Callable[[Any], Any] = functools.cache(lambda term: _number(term.xreplace(sizes)))

        def sized(value: Any) -> Any:
            if isinstance(value, TensorType):
                shape, stride = (tuple(map(sized, each)) for each in (value.shape, value.stride))
                return TensorType(shape, stride, value.dtype, value.device)
            return (
                made[value] if isinstance(value, Call) else evaluated(value) if _is_a_term(value) else value
            )

        for position, old in enumerate(self._calls):
            args, kwargs = mapped((old.args, old.kwargs), sized)
            kind = [*map(sized, old.type)] if isinstance(old.type, list) else sized(old.type)
            new = made[old] = Call(old.name, _op_named(old.op), args, kwargs, kind, old.is_a_view, old.effect)
            new.position = position
            new.operands = [each for each in _leaves((args, kwargs)) if isinstance(each, Call)]
            for operand in dict.fromkeys(new.operands):
                operand.users.append(new)
        return SizedProgram(list(made.values()))


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies the function to each leaf of some arguments, in order."""
    if isinstance(value, (list, tuple)):
        members = [mapped(each, function) for each in value]
        return members if isinstance(value, list) else tuple(members)
    return (
        {key: mapped(each, function) for key, each in value.items()}
        if isinstance(value, dict)
        else function(value)
    )


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def size_sources(inputs: Sequence[fx.Node]) -> dict[sympy.Basic, tuple[int, str, int]]:
    """For each symbolic size: the input that tells it, and for a tensor the method and its dimension."""
    sources: dict[sympy.Basic, tuple[int, str, int]] = {}
    for at, value in enumerate(map(value_of, inputs)):
        if isinstance(value, torch.SymInt) and _is_a_term(term := _term(value)):
            sources[term] = at, "", 0
    for at, value in enumerate(map(value_of, inputs)):
        for method in ("size", "stride") if isinstance(value, torch.Tensor) else ():
            for dim, term in enumerate(map(_term, getattr(value, method)())):
                if _is_a_term(term) and not term.free_symbols <= sources.keys():
                    sources.setdefault(term, (at, method, dim))
    return sources


def example_sizes(graph: fx.Graph) -> Sizes:
    """Returns those that the graph was traced with."""
    values = [*map(value_of, inputs := graph.find_nodes(op="placeholder"))]
    return {
        term: size_hint(getattr(values[at], method)(dim) if method else values[at])
        for term, (at, method, dim) in size_sources(inputs).items()
    }


def obstacle_in(graph: fx.Graph) -> tuple[fx.Node, str] | None:
    """Returns a node that keeps the graph from running op by op with the same values, and the reason."""
    if uses_streams(graph):
        return graph.output_node(), "the graph schedules streams of its own"
    known = dict.fromkeys(size_sources(graph.find_nodes(op="placeholder")), 2)
    is_known = functools.cache(lambda term: not sympy.sympify(term.xreplace(known)).free_symbols)
    devices = set()
    for node in graph.nodes:
        devices.update(gpus_of(node))
        if reason := _why_it_cannot_run(node) or "the graph uses several GPUs" * (len(devices) > 1):
            return node, reason
        sizes = (
            [value_of(node)]
            if _is_a_size(node)
            else [size for each in tensors_of(node) for size in each.shape]
        )
        if not all(is_known(term) for term in map(_term, sizes) if _is_a_term(term)):
            return node, "a size depends on the values of a tensor"
    return None


def _why_it_cannot_run(node: fx.Node) -> str:
    name = op_name(node)
    if node.op == "get_attr":
        value = operator.attrgetter(str(node.target))(node.graph.owning_module)
        is_small = type(value) is torch.Tensor and value.nbytes <= _MOST_CONSTANT_BYTES
        return "" if is_small else "the graph has a subgraph or a large constant"
    if any(each.layout != torch.strided for each in tensors_of(node)):
        return "the graph has a sparse tensor"
    if (
        node.op != "call_function"
        or node.target is operator.getitem
        or node.target in _OUR_OPS
        or _is_a_size(node)
    ):
        return ""
    if name == WITH_A_GENERATOR and isinstance(node.args[0], OpOverload):
        return ""
    is_ours_to_draw = name == RANDOM and draws_by_position() and bool(gpus_of(node))
    if name.startswith("prims::inductor_rand") and not is_ours_to_draw:
        return "only Inductor's own kernels can draw its random numbers"
    if transfer_at(node) or name.startswith("fxpasses::"):
        return "the graph has copies or checks of its own"
    is_plain = isinstance(node.target, OpOverload) and "c10d" not in name
    return "" if is_plain else f"{name or node.name} runs only in compiled code"


def _is_a_size(node: fx.Node) -> bool:
    return node.op != "output" and is_a_number(node)


def _is_a_term(value: Any) -> bool:
    return isinstance(value, sympy.Basic)


def _term(value: Any) -> Any:
    if not isinstance(value, torch.types.py_sym_types):
        return value
    term = expression_of(value) if isinstance(value, torch.SymInt) else value.node.expr
    return term if term.free_symbols else _number(term)


def _number(term: Any) -> Any:
    if isinstance(term, int) or term.is_Integer:
        return int(term)
    return bool(term) if term.is_Boolean else float(term)


def _type_of(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [*map(_type_of, value)]
    if not isinstance(value, torch.Tensor):
        return None
    return TensorType(
        tuple(map(_term, value.shape)), tuple(map(_term, value.stride())), value.dtype, device_of(value)
    )


def _call_for(node: fx.Node, made: dict[fx.Node, Any]) -> Call:
    kind = None if node.op == "output" else _type_of(value_of(node))
    if node.op == "get_attr":
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return Call(node.name, None, (constant,), {}, _type_of(constant))
    args, kwargs = mapped(
        (tree_leaves(node.args) if node.op == "output" else node.args, node.kwargs),
        lambda each: made[each] if isinstance(each, fx.Node) else _term(each),
    )
    if node.target is Fetch.op:
        args = (*args[:3], None, *args[4:])  # its `after` only holds Inductor back
    if node.op != "call_function":
        return Call(node.name, None, args if node.op == "output" else (), {}, kind)
    op, effect = node.target, Effect.MUTATES if written_by(node) else effect_of(node)
    if op_name(node) == WITH_A_GENERATOR:
        op, args, effect = args[0], args[1:], Effect.ORDERED
    if str(op).startswith("aten._scaled_dot_product") and not Call("", op, args, kwargs, kind).argument(
        "dropout_p"
    ):
        effect = Effect.NONE
        kwargs.pop(GENERATOR, None)
    name = _GETITEM if op is operator.getitem else str(op)
    return Call(node.name, name, args, kwargs, kind, viewed_by(node) is not None, effect)


@functools.cache
def _op_named(name: str | None) -> Any:
    return name and (operator.getitem if name == _GETITEM else operator.attrgetter(name)(torch.ops))
