"""Copies between the host and a GPU."""

from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any, Self

import torch
from torch import fx

from .op import Op, Tensor, Viewed, Written, fake_alias, fake_moved, library

ALWAYS, IF_PAGEABLE = "always", "if-pageable"


class UnsplitTransfer(Op, name="transfer", returns="Tensor", fake=fake_moved, is_traced_by_autograd=True):
    """A whole copy, with a gradient. After autograd it becomes a `Start` and a `Wait`."""

    source: Tensor
    device: torch.device
    non_blocking: bool
    # The host's side is pinned first.
    pin: bool
    # The copy has landed by the time the graph returns.
    awaited: bool
    _: KW_ONLY
    # No caller gets hold of the host's side: the program made the source, or does not return the result.
    is_private: bool = False
    # An upload of an input that the program has written to. Only that input may be read after the call.
    is_of_a_written_input: bool = False
    # An upload of a parameter or a buffer.
    is_of_a_weight: bool = False
    # It only tells backward's upload from forward's, which the partitioner would merge.
    is_repeat: bool = False


class TransferInto(Op, name="transfer_", is_traced_by_autograd=True):
    """A copy into a tensor that is there already. It also matches inside AOTAutograd's functional wrapper."""

    target: Written
    source: Tensor
    non_blocking: bool
    awaited: bool
    _: KW_ONLY
    is_private: bool = False
    is_of_a_written_input: bool = False

    @classmethod
    def match(cls, node: fx.Node) -> Self | None:
        if not cls._is_wrapped(node):
            return super().match(node)
        given: dict[str, Any] = {f.name: node.kwargs[f.name] for f in cls._fields if f.name in node.kwargs}
        bases: Any = node.kwargs.get("_all_bases")
        return cls(**given | ({"target": bases[0]} if bases else {}))._read_from(node)

    def update(self, **changes: Any) -> None:
        if not self._is_wrapped(self.node):
            return super().update(**changes)
        vars(self).update(changes)
        self.node.kwargs = {**self.node.kwargs, **changes}

    @classmethod
    def _is_wrapped(cls, node: fx.Node) -> bool:
        return bool(node.args) and node.args[0] is cls.op


class Start(Op, name="start_transfer", returns="Tensor", fake=fake_moved):
    """Begins a copy. Only its `Wait` may read the result."""

    source: Tensor
    device: torch.device
    non_blocking: bool
    pin: bool
    copy_stream: bool = False
    # The most bytes that this thread may have uploaded ahead of their waits.
    budget: int = 0
    # If not 0, a larger pageable upload goes through pinned chunks of this many bytes.
    chunk: int = 0
    # ALWAYS or IF_PAGEABLE, for an upload that need not wait for the caller's earlier work.
    run_ahead: str = ""
    # The call's first such upload: the host waits here until the call before the last is over.
    throttles: bool = False
    # A download whose result is not pinned, though it runs on a copy stream.
    pageable: bool = False
    # A host input with the result's layout, which a download fills. The result is then left unwritten.
    into: fx.Node | None = None
    # If the host's side turns out to be pageable, the copy stays on the caller's stream.
    only_if_pinned: bool = False

    @property
    def is_upload(self) -> bool:
        return self.device.type != "cpu"

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.copy_stream and not self.non_blocking:
            yield "a copy on a copy stream must be non_blocking"
        if self.run_ahead not in ("", ALWAYS, IF_PAGEABLE):
            yield f"run_ahead cannot be {self.run_ahead!r}"
        if self.run_ahead and not (self.copy_stream and self.is_upload):
            yield "only an upload on a copy stream can run ahead"
        if self.pageable and (self.is_upload or self.pin or not self.copy_stream):
            yield "only an unpinned download on a copy stream can be marked pageable"
        if self.into and (self.is_upload or self.pin or self.pageable):
            yield "only a plain download can fill an input"


class Wait(Op, name="wait_transfer", returns="Tensor(a)", fake=fake_alias, has_side_effect=True):
    """Has the caller's stream, and with `on_host` the host too, wait for a `Start`."""

    target: Viewed
    # An argument so that Inductor neither frees nor reuses it before this point.
    source: Tensor
    on_host: bool

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if (start := Start.match(self.target)) is None:
            yield f"its target {self.target.name} is no start of a copy"
        elif start.source is not self.source:
            yield f"it holds {self.source.name}, and its copy reads {start.source.name}"


def _remember_origin(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    source, _, ctx.non_blocking, *_ = inputs
    ctx.origin = source.device


def _transfer_back(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if gradient.device != ctx.origin:
        # Autograd accumulates the result on the host as soon as backward returns.
        gradient = UnsplitTransfer.op(gradient, ctx.origin, ctx.non_blocking, pin=False, awaited=True)
    return gradient, None, None, None, None


torch.library.register_autograd(
    UnsplitTransfer.op, _transfer_back, setup_context=_remember_origin, lib=library
)
