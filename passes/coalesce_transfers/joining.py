"""Replaces a `cat` or a `stack` of uploads by one upload of its result, which the host puts together."""

from collections.abc import Mapping

import torch
from torch import fx

from fxpasses.analysis.dialect import Join, Start, Wait
from fxpasses.analysis.graph.nodes import argument, value_of
from fxpasses.analysis.graph.transfers import Transfer
from fxpasses.analysis.shapes.strides import compiled_layout
from fxpasses.passes.infra.builders import insert, insert_call, replace

aten = torch.ops.aten


def cats_of(uploads: list[Transfer]) -> dict[fx.Node, list[Transfer]]:
    """Each `cat` that reads some of these uploads and nothing else, where nothing else reads them."""
    by_result = {_last_view(upload.wait): upload for upload in uploads if upload.wait}
    cats = dict.fromkeys(
        user for result in by_result for user in result.users if user.target is aten.cat.default
    )
    return {
        cat: [by_result[operand] for operand in cat.all_input_nodes]
        for cat in cats
        if _can_join(cat, by_result)
    }


def dim_of(cat: fx.Node) -> int:
    return argument(cat, 1, "dim", 0) % value_of(cat).dim()


def _last_view(wait: fx.Node) -> fx.Node:
    """A `stack` may first give each tensor another dimension."""
    first, *others = wait.users or [wait]
    return first if not others and first.target is aten.unsqueeze.default else wait


def _can_join(cat: fx.Node, uploads: Mapping[fx.Node, Transfer]) -> bool:
    result, layout = value_of(cat), compiled_layout(cat)
    return bool(layout and layout.contiguous) and all(
        operand in uploads
        and len(operand.users) == 1
        and (value_of(operand).dtype, value_of(operand).dim()) == (result.dtype, result.dim())
        for operand in cat.all_input_nodes
    )


def join(cat: fx.Node, uploads: list[Transfer], are_ready: bool, may_upload: bool) -> None:
    first, device, operands = min(upload.node for upload in uploads), uploads[0].device, cat.all_input_nodes
    on_the_host = {}
    for operand, upload in zip(operands, uploads, strict=True):
        source = Start.of(upload.node).source
        if operand is not upload.wait:
            source = insert_call(aten.unsqueeze.default, source, argument(operand, 1, "dim"), before=first)
        on_the_host[operand] = source
    sources = [on_the_host[operand] for operand in argument(cat, 0, "tensors")]
    dim = dim_of(cat)
    length = size if isinstance(size := value_of(cat).shape[dim], int) else 0
    joined = insert(Join(sources, dim, length, device, are_ready, may_upload), before=first)
    start = insert(Start(joined, device, non_blocking=True, pin=False), before=first)
    replace(cat, insert(Wait(start, joined, on_host=False), before=first))
    for operand, upload in zip(operands, uploads, strict=True):
        for node in dict.fromkeys((operand, upload.wait, upload.node)):
            assert node is not None
            node.graph.erase_node(node)
