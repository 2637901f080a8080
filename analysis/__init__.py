"""Answers questions about a graph, and never changes it."""

from .cost.memory import PeakMemory, peak_memory
from .cost.profile import DeviceProfile
from .graph.source_lines import SourceLine
from .hazards.hazard import Hazard
from .hazards.races import find_hazards
from .shapes.layout import Layout
from .shapes.prover import statically_known
from .shapes.strides import layout_of

__all__ = [
    "DeviceProfile",
    "Hazard",
    "Layout",
    "PeakMemory",
    "SourceLine",
    "find_hazards",
    "layout_of",
    "peak_memory",
    "statically_known",
]
