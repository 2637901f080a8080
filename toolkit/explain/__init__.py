"""What the passes do to a function, as a report."""

from .explaining import explain
from .report import Report

__all__ = ["Report", "explain"]
