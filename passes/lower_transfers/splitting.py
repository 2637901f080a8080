"""Splits each transfer of a post-grad graph into a start and a wait."""

from collections.abc import Iterator

from torch import fx

from fxpasses.analysis.dialect import Start, TransferInto, UnsplitTransfer, Wait
from fxpasses.analysis.graph.nodes import value_of
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.passes import host_sync
from fxpasses.passes.infra.builders import insert, reorder, replace, replacing_many
from fxpasses.passes.infra.ordering import with_overwrites_after_reads
from fxpasses.passes.infra.torch_internals import let_inductor_clone_operands

from .input_snapshots import keep_results_pageable, restore_snapshots


def split_transfers(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Gives each of the host's waits, with its reason."""
    undo_harm_of_dropped_copies(graph)
    if any(map(TransferInto.match, graph.nodes)):
        reorder(graph, with_overwrites_after_reads(graph))
    must_land = {}
    with replacing_many(graph):
        for node in graph.find_nodes(op="call_function", target=UnsplitTransfer.op):
            if transfer_at(node):
                copy, value = UnsplitTransfer.of(node), value_of(node)
                start = insert(
                    Start(copy.source, copy.device, copy.non_blocking, copy.pin), before=node, value=value
                )
                wait = insert(Wait(start, copy.source, on_host=False), before=node, value=value)
                replace(node, wait)
                if copy.non_blocking:
                    must_land[wait] = copy.awaited
    yield from host_sync.place_waits(graph, must_land)


def undo_harm_of_dropped_copies(graph: fx.Graph) -> None:
    host_sync.settle_guarantees(graph)
    restore_snapshots(graph)
    keep_results_pageable(graph)
    let_inductor_clone_operands(graph)
