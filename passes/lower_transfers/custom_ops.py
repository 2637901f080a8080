"""Keeps AOTAutograd from having a custom op write to the wrong part of an input with a storage offset."""

from collections.abc import Iterator

import torch
from torch import fx

from fxpasses.analysis.miscompiled import misplaced_writes
from fxpasses.passes.infra.builders import insert_call


def write_through_copies(graph: fx.Graph) -> Iterator[fx.Node]:
    """Gives each such call a copy of that part, which is then written back. Yields the calls."""
    for call, targets in misplaced_writes(graph).items():
        for target in targets:
            # A flip of no dimension is a copy. torch 2.11 would drop a clone as needless.
            own = insert_call(torch.ops.aten.flip.default, target, [], before=call)
            call.replace_input_with(target, own)
            insert_call(torch.ops.aten.copy_.default, target, own, before=call.next, like=call)
        yield call
