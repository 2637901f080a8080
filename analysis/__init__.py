"""Answers questions about a graph, and never changes it."""

from .hazard import Hazard
from .layout import Layout
from .profile import DeviceProfile
from .prover import statically_known
from .races import find_hazards
from .source_lines import SourceLine
from .strides import layout_of

__all__ = ["DeviceProfile", "Hazard", "Layout", "SourceLine", "find_hazards", "layout_of", "statically_known"]
