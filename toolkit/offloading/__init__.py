"""`offload` and `restore`: a model runs on a GPU, while the weights that do not fit stay on the host."""

from fxpasses.runtime.weight_queue import WeightBudgetWarning

from .models import offload, restore

__all__ = ["WeightBudgetWarning", "offload", "restore"]
