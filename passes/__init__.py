"""The graph rewrites. Each works alone, as one of Inductor's custom passes, or in a `Pipeline`."""

from .base import Pass, PassFailedWarning
from .check_counters import CheckCounters, CounterWarning
from .checkpoint import VerificationError
from .coalesce_transfers import CoalesceTransfers
from .elide_layout_copies import ElideLayoutCopies
from .lower_transfers import LowerTransfers
from .overlap_transfers import OverlapTransfers
from .propagate_strides import PropagateStrides
from .record_streams import RecordStreams, StreamRaceWarning
from .remarks import Remark
from .torch_support import TorchSupportWarning

__all__ = [
    "CheckCounters",
    "CoalesceTransfers",
    "CounterWarning",
    "ElideLayoutCopies",
    "LowerTransfers",
    "OverlapTransfers",
    "Pass",
    "PassFailedWarning",
    "PropagateStrides",
    "RecordStreams",
    "Remark",
    "StreamRaceWarning",
    "TorchSupportWarning",
    "VerificationError",
]
