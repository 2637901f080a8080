"""The ops that the passes insert. They are not public: graphs get them from the passes only."""

from fxpasses.passes.torch_support import missing_hook

from .definitions import (
    checked,
    enter_stream,
    finish_uploads,
    keep_alive,
    leave_stream,
    pack,
    raise_if,
    record_stream,
    start_transfer,
    stream_boundary,
    stream_plan,
    sync,
    transfer,
    transfer_,
    unpack,
    wait_on_host,
    wait_transfer,
)

if not missing_hook():
    from . import torch_check_lowering, torch_lowering, torch_stream_lowering  # noqa: F401

__all__ = [
    "checked",
    "enter_stream",
    "finish_uploads",
    "keep_alive",
    "leave_stream",
    "pack",
    "raise_if",
    "record_stream",
    "start_transfer",
    "stream_boundary",
    "stream_plan",
    "sync",
    "transfer",
    "transfer_",
    "unpack",
    "wait_on_host",
    "wait_transfer",
]
