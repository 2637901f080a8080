"""The host's waits in a program with streams of its own, where each also orders those streams."""

import torch
from torch import fx

from fxpasses.analysis.dialect import KeepAlive, Sync, TransferInto, UnsplitTransfer, WaitIfPinned
from fxpasses.analysis.graph.effects import written_by
from fxpasses.analysis.graph.nodes import first_call, value_of
from fxpasses.analysis.graph.user_streams import Streams, has_streams
from fxpasses.analysis.hazards.accesses import accesses_of
from fxpasses.analysis.hazards.blocking import blocks_in_eager
from fxpasses.passes.infra.builders import insert


def spell_out_host_waits(graph: fx.Graph) -> None:
    """Inductor may move a blocking op, or delete it as unused, but leaves a `Sync` where it is."""
    streams = Streams(graph)
    for node in list(filter(blocks_in_eager, graph.nodes)):
        for device in {access.view.device for access in accesses_of(node) if has_streams(access.view)}:
            insert(Sync("synchronize", streams.handle_at(node, device)), before=node.next, like=node)


def finish_last_kernel(last: fx.Node, device: torch.device, streams: Streams) -> None:
    """Eager's blocking upload is whole when it returns, so another stream may read it with no wait."""
    if UnsplitTransfer.match(last) or TransferInto.match(last):
        return
    following = last.next
    insert(Sync("synchronize", streams.handle_at(last, device)), before=following, like=last)
    for target in written_by(last):
        insert(KeepAlive(target), before=following, like=last)


def wait_before_copying_input(placeholder: fx.Node) -> None:
    """For a host input that a download fills through a copy of it. Eager's host would not read it there."""
    if not value_of(placeholder).is_cpu:
        return
    copies = filter(None, map(TransferInto.match, placeholder.users))
    for device in {value_of(copy.source).device for copy in copies if copy.target is placeholder}:
        insert(WaitIfPinned([placeholder], device), before=first_call(placeholder.graph))
