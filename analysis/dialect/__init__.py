"""The ops that the passes insert. Each is one class: its schema, its typed view and its verifier.

`Start.of(node).source` reads a node, `Start.of(node).update(pin=True)` changes it, and
`passes.infra.builders.insert(Start(...), before=node)` makes one. They are not public: graphs get them
from the passes only.
"""

from .checks import Checked, RaiseIf
from .experts import FetchChosen, FetchRows, MultiplyExperts
from .op import Op, view_of
from .packing import Join, Pack, Unpack
from .streams import EnterStream, KeepAlive, LeaveStream, RecordStream, StreamBoundary, StreamPlan, Sync
from .transfers import Start, TransferInto, UnsplitTransfer, Wait
from .waits import FinishUploads, HoldsHost, MarkCallersWork, WaitForCallersWork, WaitIfPinned, WaitOnHost
from .weights import Fetch, HostGradient, NoteWrite, ParkGradient, ReleaseWeights, Store

__all__ = [
    "Checked",
    "EnterStream",
    "Fetch",
    "FetchChosen",
    "FetchRows",
    "FinishUploads",
    "HoldsHost",
    "HostGradient",
    "Join",
    "KeepAlive",
    "LeaveStream",
    "MarkCallersWork",
    "MultiplyExperts",
    "NoteWrite",
    "Op",
    "Pack",
    "ParkGradient",
    "RaiseIf",
    "RecordStream",
    "ReleaseWeights",
    "Start",
    "Store",
    "StreamBoundary",
    "StreamPlan",
    "Sync",
    "TransferInto",
    "Unpack",
    "UnsplitTransfer",
    "Wait",
    "WaitForCallersWork",
    "WaitIfPinned",
    "WaitOnHost",
    "view_of",
]
