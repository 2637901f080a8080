"""The pass that keeps saved activations on the host between forward and backward."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from fxpasses.analysis.dialect import UnsplitTransfer
from fxpasses.analysis.graph.aliases import storage_owners, view_chain
from fxpasses.analysis.graph.nodes import is_on_gpu, value_of
from fxpasses.analysis.graph.transfers import hinted_bytes
from fxpasses.analysis.graph.user_streams import uses_streams
from fxpasses.analysis.shapes.layout import traced_layout
from fxpasses.analysis.torch_internals import FakeTensor, device_of

from .infra.base import PartitionPass
from .infra.builders import insert, set_value
from .infra.options import check_bytes
from .infra.remarks import Remark

# What forward saves after this share is needed again at once, so it goes only if nothing else is left.
_EARLY_SHARE = 0.8
# A smaller tensor costs more of the host's time than it frees memory.
_SMALL_BYTES = 2**20


class ActivationBudgetWarning(RuntimeWarning):
    """`max_activation_bytes` is less than what must stay on the GPU."""


@dataclass
class _Storage:
    nbytes: int
    # The saved tensors that lie in it. It is freed only if they all go.
    tensors: list[fx.Node]


@dataclass(frozen=True)
class OffloadActivations(PartitionPass):
    """Downloads tensors that forward saves, and has backward upload each again just before its first use.

    Args:
        max_activation_bytes: The most that a graph may keep on the GPU. With None, the pass does nothing.

    >>> import fxpasses
    >>> def layers(x, w): return (x @ w).sin() @ w
    >>> with fxpasses.virtual_gpu():
    ...     x, w = torch.ones(8, 8, device="cuda"), torch.ones(8, 8, device="cuda", requires_grad=True)
    ...     program = fxpasses.emit(layers, x, w, options={"fxpasses.max_activation_bytes": 256})
    >>> [remark.message for remark in program.remarks if remark.pass_name == "offload-activations"][-1]
    'forward keeps 256 of the 512 bytes that it saves'
    """

    max_activation_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.max_activation_bytes is not None:
            check_bytes(self, "max_activation_bytes")

    @property
    def is_wanted(self) -> bool:
        return self.max_activation_bytes is not None

    def rewrite_both(
        self, forward: fx.Graph, backward: fx.Graph, saved: dict[fx.Node, fx.Node]
    ) -> Iterator[Remark]:
        assert self.max_activation_bytes is not None
        storages, output = _storages(forward, saved), forward.output_node()
        total = sum(storage.nbytes for storage in storages)
        if total <= self.max_activation_bytes:
            return
        if uses_streams(forward):
            yield self.declined(output, "the graph schedules streams of its own")
            return
        movable = [s for s in storages if all(_can_move(tensor, saved[tensor]) for tensor in s.tensors)]
        chosen = _choose(movable, total - self.max_activation_bytes)
        moved = {tensor: _move(tensor, saved[tensor]) for storage in chosen for tensor in storage.tensors}
        output.args = fx.node.map_arg(output.args, lambda node: moved.get(node, node))
        for tensor in moved:
            yield self.applied(
                tensor, f"{hinted_bytes(value_of(tensor)):,} bytes wait for backward on the host"
            )
        kept = total - sum(storage.nbytes for storage in chosen)
        if kept > self.max_activation_bytes:
            message = f"max_activation_bytes is too small: the least that can be met is {kept:,}"
            warnings.warn(message, ActivationBudgetWarning, stacklevel=1)
            yield self.declined(output, message, "what is not dense stays; checkpointing may save less")
        else:
            yield self.applied(output, f"forward keeps {kept:,} of the {total:,} bytes that it saves")


def _storages(forward: fx.Graph, saved: dict[fx.Node, fx.Node]) -> list[_Storage]:
    """In forward's order. Those of its inputs and of the caller's results are held anyway."""
    owners, members = storage_owners(forward), defaultdict(list)
    held = {owners[result] for result in forward.output_node().all_input_nodes if result not in saved}
    for tensor in sorted(saved):
        if is_on_gpu(tensor) and owners[tensor].op == "call_function" and owners[tensor] not in held:
            members[owners[tensor]].append(tensor)
    return [
        _Storage(
            max(hinted_bytes(value_of(n)) for n in (owner, *tensors) if torch.is_tensor(value_of(n))), tensors
        )
        for owner, tensors in members.items()
    ]


def _can_move(tensor: fx.Node, in_backward: fx.Node) -> bool:
    """The upload must have the strides that backward was traced with."""
    value = value_of(tensor)
    layout = traced_layout(value) if type(value) is FakeTensor and value.layout == torch.strided else None
    # Attention saves its random state as a scalar, which a kernel may expect in one place.
    return bool(layout and layout.dense and value.dim() and in_backward.users)


def _choose(storages: list[_Storage], excess: int) -> list[_Storage]:
    """Evenly over most of forward, so that the link keeps pace and few sources wait for their turn."""
    large = [storage for storage in storages if storage.nbytes >= _SMALL_BYTES]
    span = max(sum(storage.nbytes for storage in large) * _EARLY_SHARE, 1)
    chosen: dict[int, _Storage] = {}
    seen = freed = 0
    for storage in large:
        seen += storage.nbytes
        if freed < excess * min(seen / span, 1):
            chosen[id(storage)], freed = storage, freed + storage.nbytes
    for storage in (*large, *storages):
        if freed < excess and id(storage) not in chosen:
            chosen[id(storage)], freed = storage, freed + storage.nbytes
    return list(chosen.values())


def _take_views_early(tensor: fx.Node) -> None:
    """A view that only backward needs comes last in forward, and its memory would be held until then."""
    for view in reversed(view_chain(tensor)[:-1]):
        if (last := max(view.all_input_nodes)).op != "placeholder":
            last.append(view)


def _move(tensor: fx.Node, in_backward: fx.Node) -> fx.Node:
    """Gives the download, which forward is to save in the tensor's place."""
    _take_views_early(tensor)
    gpu, readers = device_of(value_of(tensor)), list(in_backward.users)
    download = insert(
        UnsplitTransfer(tensor, torch.device("cpu"), True, False, False), before=tensor.next, like=tensor
    )
    set_value(in_backward, value_of(download))
    # Awaited, so that the host cannot run steps ahead, each with pinned memory of its own.
    upload = insert(UnsplitTransfer(in_backward, gpu, True, False, awaited=True), before=min(readers))
    for reader in readers:
        reader.replace_input_with(in_backward, upload)
    return download
