"""Replaces a group of copies by one copy of a packed buffer, and views of it."""

import functools
import itertools

import torch
from torch import fx

from fxpasses.analysis.dialect import Pack, Start, Unpack, Wait
from fxpasses.analysis.graph.aliases import possibly_written, storage_owners
from fxpasses.analysis.graph.nodes import value_of
from fxpasses.analysis.graph.transfers import Transfer, transfer_at
from fxpasses.analysis.shapes.strides import compiled_layout
from fxpasses.passes.infra.builders import SizeNodes, insert, insert_call, insert_item, replace

aten = torch.ops.aten


def only_read(graph: fx.Graph) -> set[fx.Node]:
    """The owners of the storages that stay in the graph, and that nothing may write to."""
    owners = storage_owners(graph)
    returned = {owners[result] for result in graph.output_node().all_input_nodes}
    return set(owners.values()) - returned - possibly_written(graph, owners)


def section_of(transfer: Transfer, shared: set[fx.Node]) -> tuple[str, bool]:
    """Its dtype, and whether it is copied out of the buffer."""
    return str(value_of(transfer.node).dtype).removeprefix("torch."), transfer.node not in shared


def pack(
    group: list[Transfer], shared: set[fx.Node], sizes: SizeNodes, are_ready: bool, may_upload: bool
) -> None:
    section = functools.partial(section_of, shared=shared)
    first, device = min(transfer.node for transfer in group), group[0].device
    is_download = group[0].direction == "download"
    # Looked up again, since an earlier merge may have replaced a source.
    group = sorted(filter(None, (transfer_at(transfer.node) for transfer in group)), key=section)
    kinds, counts = zip(
        *((kind, len(list(members))) for kind, members in itertools.groupby(group, section)), strict=True
    )
    dtypes, copied = map(list, zip(*kinds, strict=True))

    orders = [layout.memory_order[::-1] for transfer in group if (layout := compiled_layout(transfer.node))]
    flat = [_flattened(transfer.source, order, first) for transfer, order in zip(group, orders, strict=True)]
    lengths = [sizes.of(source, 0, before=first) for source in flat]
    packed = insert(Pack(flat, list(counts), device, are_ready, may_upload), before=first)
    target = value_of(first).device
    start = insert(Start(packed, target, non_blocking=True, pin=False), before=first)
    wait = insert(Wait(start, packed, on_host=is_download), before=first)
    parts = insert(Unpack(wait, lengths, list(counts), dtypes, copied), before=first)
    results = []
    for index, (transfer, order) in enumerate(zip(group, orders, strict=True)):
        result = insert_item(parts, index, before=first, like=transfer.node)
        result = insert_call(
            aten.as_strided.default, result, [lengths[index]], [1], before=first, like=transfer.node
        )
        if len(order) != 1:
            shape = [sizes.of(transfer.source, dim, before=first) for dim in order]
            result = insert_call(aten.reshape.default, result, shape, before=first, like=transfer.node)
        if order != sorted(order):
            inverse = sorted(range(len(order)), key=order.__getitem__)
            result = insert_call(aten.permute.default, result, inverse, before=first, like=transfer.node)
        results.append(result)
    for transfer, result in zip(group, results, strict=True):
        assert transfer.wait is not None
        replace(transfer.wait, result)
        transfer.node.graph.erase_node(transfer.node)


def _flattened(source: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    """In the order of the result's memory, which costs nothing if the source is dense."""
    if order != sorted(order):
        source = insert_call(aten.permute.default, source, order, before=before)
    return source if len(order) == 1 else insert_call(aten.reshape.default, source, [-1], before=before)
