"""Step counters that survive a checkpoint."""

from .persisting import persist_counters

__all__ = ["persist_counters"]
