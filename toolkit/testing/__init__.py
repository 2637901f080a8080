"""Helpers for testing passes, ours and yours, on captured graphs."""

from .capturing import capture, op_names

__all__ = ["capture", "op_names"]
