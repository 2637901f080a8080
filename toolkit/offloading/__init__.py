"""Runs a model on a GPU, while the weights that do not fit stay in host memory."""

from fxpasses.runtime.budget import WeightBudgetWarning

from . import stored  # noqa: F401
from .api import offload, offload_on_load, restore
from .report import Placement, placement

__all__ = ["Placement", "WeightBudgetWarning", "offload", "offload_on_load", "placement", "restore"]
