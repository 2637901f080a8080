"""Helpers for testing passes, ours and yours, on captured graphs."""

from fxpasses.views.listing import format_graph

from .assertions import assert_op_counts, assert_order, assert_unchanged
from .capturing import capture, op_names
from .equivalence import assert_equivalent
from .link import link_bytes
from .shrinking import shrink

__all__ = [
    "assert_equivalent",
    "assert_op_counts",
    "assert_order",
    "assert_unchanged",
    "capture",
    "format_graph",
    "link_bytes",
    "op_names",
    "shrink",
]
