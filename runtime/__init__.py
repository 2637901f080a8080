"""Owns memory and streams, and moves the bytes: what the dialect's ops do when they run."""

from collections.abc import Callable
from typing import Any

from fxpasses.analysis import dialect
from fxpasses.analysis.dialect.op import library

from . import access, expert_reads, gradients, unknown_reads
from .transfers import checks, copies, packing, user_streams, waits


def _nothing(*args: Any) -> None:
    """For an op that only tells the compiler something."""


_KERNELS: dict[type[dialect.Op], Callable[..., Any]] = {
    dialect.UnsplitTransfer: copies.transfer,
    dialect.TransferInto: copies.transfer_,
    dialect.Start: copies.start_transfer,
    dialect.Wait: copies.wait_transfer,
    dialect.WaitOnHost: waits.wait_on_host,
    dialect.FinishUploads: waits.finish_uploads,
    dialect.HoldsHost: _nothing,
    dialect.MarkCallersWork: waits.mark_callers_work,
    dialect.WaitForCallersWork: waits.wait_for_callers_work,
    dialect.WaitIfPinned: waits.wait_if_pinned,
    dialect.Join: packing.join,
    dialect.Pack: packing.pack,
    dialect.Unpack: packing.unpack,
    dialect.Fetch: access.fetch,
    dialect.FetchChosen: expert_reads.fetch_chosen,
    dialect.FetchRows: expert_reads.fetch_rows,
    dialect.MultiplyExperts: expert_reads.multiply_experts,
    dialect.ReleaseWeights: unknown_reads.release_weights,
    dialect.Store: access.store_,
    dialect.NoteWrite: access.note_write,
    dialect.ParkGradient: gradients.park_gradient,
    dialect.Sync: user_streams.sync,
    dialect.EnterStream: user_streams.enter_stream,
    dialect.LeaveStream: user_streams.leave_stream,
    dialect.RecordStream: user_streams.record_stream,
    dialect.KeepAlive: _nothing,
    dialect.StreamBoundary: _nothing,
    dialect.StreamPlan: _nothing,
    dialect.Checked: checks.checked,
    dialect.RaiseIf: checks.raise_if,
}
for _op, _kernel in _KERNELS.items():
    library.impl(_op.name, _kernel, "CompositeExplicitAutograd")
    # Inductor's code calls this directly: the dispatcher takes longer than most of the kernels do.
    _op.op.kernel = _kernel
# And these, where it knows more than the ops' schemas say.
dialect.Fetch.op.borrow = access.borrow
dialect.Fetch.op.borrow_until_released = unknown_reads.borrow
dialect.ReleaseWeights.op.drop = access.drop_uploads
