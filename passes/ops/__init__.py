"""The ops that the passes insert. They are not public: graphs get them from the passes only."""

from . import torch_lowering
from .definitions import finish_uploads, start_transfer, transfer, transfer_, wait_on_host, wait_transfer

__all__ = [
    "finish_uploads",
    "start_transfer",
    "torch_lowering",
    "transfer",
    "transfer_",
    "wait_on_host",
    "wait_transfer",
]
