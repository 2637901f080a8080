"""Runs a model on a GPU, while the weights that do not fit stay in host memory."""

from fxpasses.runtime.weights import WeightBudgetWarning

from .models import offload, restore
from .report import Placement, placement

__all__ = ["Placement", "WeightBudgetWarning", "offload", "placement", "restore"]
