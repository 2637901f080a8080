"""Lets a pass rewrite the graph of an `ExportedProgram` in place."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves


@contextmanager
def rewriting(program: ExportedProgram) -> Iterator[fx.Graph]:
    yield program.graph
    # The signature names the node of each result.
    results = tree_leaves(program.graph.output_node().args)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, fx.Node):
            spec.arg.name = result.name
    program.graph_module.recompile()
