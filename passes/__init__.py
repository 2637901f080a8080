"""The graph rewrites. Each works alone, as one of Inductor's custom passes, or in a `Pipeline`."""

import fxpasses.runtime  # noqa: F401

from . import inductor  # noqa: F401
from .check_counters import CheckCounters, CounterWarning
from .chunk_activations import ChunkActivations
from .coalesce_transfers import CoalesceTransfers
from .elide_layout_copies import ElideLayoutCopies
from .gather_experts import GatherExperts
from .infra.base import Pass, PassFailedWarning, WrongStageWarning
from .infra.builders import insert_call
from .infra.remarks import Remark
from .infra.rollback import VerificationError
from .infra.torch_support import TorchSupportWarning
from .lower_transfers import LowerTransfers
from .offload_activations import ActivationBudgetWarning, OffloadActivations
from .overlap_transfers import OverlapTransfers
from .propagate_strides import PropagateStrides
from .record_streams import RecordStreams, StreamRaceWarning
from .repeat_uploads import RepeatUploads
from .schedule_weights import ScheduleWeights
from .stream_attention import StreamAttention

__all__ = [
    "ActivationBudgetWarning",
    "CheckCounters",
    "ChunkActivations",
    "CoalesceTransfers",
    "CounterWarning",
    "ElideLayoutCopies",
    "GatherExperts",
    "LowerTransfers",
    "OffloadActivations",
    "OverlapTransfers",
    "Pass",
    "PassFailedWarning",
    "PropagateStrides",
    "RecordStreams",
    "Remark",
    "RepeatUploads",
    "ScheduleWeights",
    "StreamAttention",
    "StreamRaceWarning",
    "TorchSupportWarning",
    "VerificationError",
    "WrongStageWarning",
    "insert_call",
]
