"""The pass that drops copies which only change a layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.dialect import Start
from fxpasses.analysis.graph.aliases import owner_of, possibly_written, storage_owners, view_chain
from fxpasses.analysis.graph.nodes import Stage, argument, value_of
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.analysis.shapes.strides import compiled_layout
from fxpasses.passes import host_sync
from fxpasses.passes.infra.base import Pass
from fxpasses.passes.infra.builders import replace, set_value
from fxpasses.passes.infra.remarks import Remark
from fxpasses.passes.infra.torch_internals import fake_result

from .relayout import Loss, Relayout, is_stored_as_traced, takes_strided_input
from .size_assertions import drop_settled_assertions

# An async upload straight from an input makes the host wait, which a smaller copy does not make up for.
_WORTH_A_WAIT_BYTES = 2**20


@dataclass(frozen=True)
class ElideLayoutCopies(Pass):
    """Drops a `contiguous()`, or the copy inside a `reshape`, where its readers do as well without it.

    Inductor fuses such a copy into a kernel of its own making, but runs it in front of a library call.

    >>> from fxpasses.testing import capture, op_names
    >>> def linear(x, w): return x @ w.t().contiguous()
    >>> module = capture(linear, torch.ones(2, 4), torch.ones(3, 4), stage="post_grad")
    >>> op_names(module)
    ['aten::permute', 'aten::clone', 'aten::mm']
    >>> _ = ElideLayoutCopies()(module)
    >>> op_names(module)
    ['aten::permute', 'aten::mm']
    """

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        for node, claim in drop_settled_assertions(graph):
            yield self.applied(node, f"dropped the assertion {claim}, which follows from the others")
        copies = graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
        if not copies or uses_streams(graph):
            return
        owners = storage_owners(graph)
        written = possibly_written(graph, owners)
        for copy in copies:
            owner = owner_of(argument(copy, 0, "self"))
            # The copy of a value that Inductor computes costs nothing: it writes the value that way.
            if not is_stored_as_traced(owner):
                continue
            if owner in written or copy in written:
                if takes_strided_input(copy):
                    yield self.declined(
                        copy, "the copy stays: it or its source is written to", "write to a new tensor"
                    )
                continue
            if _move_behind_its_upload(copy, owner):
                yield self.applied(copy, "the layout now changes on the GPU, after the upload")
            yield from self._elide(copy)

    def _elide(self, copy: fx.Node) -> Iterator[Remark]:
        source = argument(copy, 0, "self")
        if _is_last_use_in_the_same_layout(copy):
            yield self.applied(copy, "dropped a copy of a result that already has this layout")
            replace(copy, source)
        elif takes_strided_input(copy):
            try:
                relayout = Relayout(copy, owner_of(source))
            except Loss as loss:
                yield self.declined(
                    copy, f"the copy stays: {loss}", "store the source in the layout that is needed"
                )
            else:
                yield self.applied(copy, "dropped a copy: its readers take the source's layout")
                relayout.apply()


def _is_last_use_in_the_same_layout(copy: fx.Node) -> bool:
    """As after attention, whose result follows its query's layout. Nobody can tell the two apart."""
    chain = view_chain(argument(copy, 0, "self"))
    source, whole, made = (compiled_layout(node) for node in (chain[0], chain[-1], copy))
    return bool(
        chain[-1].op == "call_function"
        and all(len(node.users) == 1 for node in chain)
        and source
        and whole
        and made
        and (source.strides, source.offset) == (made.strides, 0)
        and whole.dense
        and source.holds(source.numel, "==", whole.numel)
    )


def _move_behind_its_upload(copy: fx.Node, owner: fx.Node) -> bool:
    """A GPU reorders a tensor far faster than the host, and often within the kernel that reads it."""
    source, layout = argument(copy, 0, "self"), compiled_layout(argument(copy, 0, "self"))
    upload = transfer_at(next(iter(copy.users))) if len(copy.users) == 1 else None
    if not upload or upload.direction != "upload" or Start.match(upload.node):
        return False
    # The copy was also a snapshot, after which the caller could overwrite a pinned input.
    needs_a_wait = upload.non_blocking and owner.op != "call_function"
    if not (layout and layout.dense) or (needs_a_wait and upload.nbytes < _WORTH_A_WAIT_BYTES):
        return False
    node, result = upload.node, value_of(upload.node)
    if needs_a_wait:
        host_sync.finish_before_return(upload)
    node.replace_input_with(copy, source)
    node.replace_all_uses_with(copy)
    node.append(copy)
    copy.update_arg(0, node)
    set_value(node, fake_result(node.target, *fx.node.map_arg((node.args, node.kwargs), value_of)))  # type: ignore[arg-type]
    set_value(copy, result)
    return True
