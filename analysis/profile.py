"""The path by which a pickled pipeline of version 1 names its device profile."""

from .cost.profile import DeviceProfile

__all__ = ["DeviceProfile"]
