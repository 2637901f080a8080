"""Keeps a graph's other ways to run with its compiled code, in Inductor's caches too.

The code itself stays stock's. A graph that is not being compiled gets a call that chooses among the ways.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._guards import TracingContext
from torch._inductor.output_code import CompiledFxGraph
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from fxpasses.analysis.chunks.program import Program, Sizes
from fxpasses.analysis.graph.nodes import gpus_of, value_of
from fxpasses.analysis.torch_internals import tree_leaves
from fxpasses.runtime.other_ways import OtherWays

_KEY = "fxpasses_other_ways"


class _Kept:
    """On a cache hit no pass runs, so unpickling this makes the changes to torch."""

    def __init__(self, ways: OtherWays) -> None:
        self.ways = ways
        _follow_compiled_graphs()

    def __reduce__(self) -> Any:
        return _Kept, (self.ways,)

    def __deepcopy__(self, memo: Any) -> "_Kept":
        return self


def ways_of(graph: fx.Graph) -> OtherWays | None:
    kept = graph.owning_module.meta.get(_KEY) if isinstance(graph.owning_module, fx.GraphModule) else None
    return kept and kept.ways


def is_being_compiled() -> bool:
    return TracingContext.try_get() is not None


def add_ways(graph: fx.Graph) -> OtherWays:
    """Returns the graph's record, for a pass to fill in."""
    if (ways := ways_of(graph)) is None:
        ways = OtherWays(Program(graph), next(gpu for node in graph.nodes for gpu in gpus_of(node)))
        graph.owning_module.meta[_KEY] = _Kept(ways)  # type: ignore[union-attr]
        if not is_being_compiled():
            _call_through(ways, graph)
    return ways


def _call_through(ways: OtherWays, graph: fx.Graph) -> None:
    copy = fx.Graph()
    copy.output(tree_leaves(copy.graph_copy(graph, {})))
    whole = fx.GraphModule(graph.owning_module, copy)  # type: ignore[arg-type]

    def run_in_chunks(*inputs: Any) -> Any:
        return ways.around(lambda values: fx.Interpreter(whole).boxed_run(values))(list(inputs))

    output, old = (
        graph.output_node(),
        [node for node in graph.nodes if node.op not in ("placeholder", "output")],
    )
    with graph.inserting_before(output):
        results, items = graph.call_function(run_in_chunks, tuple(graph.find_nodes(op="placeholder"))), {}
        results.meta["val"] = [*map(value_of, leaves := tree_leaves(output.args))]
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, fx.Node) and leaf not in items:
                items[leaf] = graph.call_function(operator.getitem, (results, at))
                items[leaf].meta["val"] = value_of(leaf)
    output.args = fx.node.map_arg(output.args, items.__getitem__)
    for node in reversed(old):
        graph.erase_node(node)


@functools.cache
def _follow_compiled_graphs() -> None:
    """All versions. Inductor has no hook around a compiled graph's call."""
    make, post_compile = CompiledFxGraph.__init__, CompiledFxGraph.post_compile

    @functools.wraps(make)
    def made(
        compiled: Any, function: Any, lowering: Any, gm: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> None:
        make(compiled, function, lowering, gm, *args, **kwargs)
        if _KEY in gm.meta:
            setattr(compiled, _KEY, gm.meta[_KEY])

    @functools.wraps(post_compile)
    def finished(compiled: Any, *args: Any, **kwargs: Any) -> None:
        post_compile(compiled, *args, **kwargs)
        if kept := getattr(compiled, _KEY, None):
            strides_at = functools.partial(_strides_at, compiled.output_strides)
            is_inference = bool(compiled.fx_kwargs.get("is_inference"))
            compiled.current_callable = kept.ways.around(
                compiled.current_callable, strides_at, is_inference=is_inference
            )

    CompiledFxGraph.__init__, CompiledFxGraph.post_compile = made, finished  # type: ignore[method-assign,assignment]


def _strides_at(printed: Any, sizes: Sizes) -> list[tuple[int, ...] | None]:
    """Inductor keeps its results' strides as Python's expressions, and evaluates them so itself."""
    names = {str(term): size for term, size in sizes.items()}
    evaluated: Callable[[str], int] = lambda text: int(eval(text, SYMPY_INTERP, names))  # noqa: E731
    return [each and tuple(map(evaluated, each)) for each in printed]
