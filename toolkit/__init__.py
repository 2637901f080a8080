"""FX passes that overlap host/device copies under `torch.compile`, and the tools to check them."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import analysis, passes
from .batches import record_stream
from .counters import persist_counters
from .hooks import Registration, register
from .passes.infra.switches import config
from .pipeline import Pipeline, default_pipeline

if TYPE_CHECKING:
    from .emit import Program, emit
    from .explain import Report, explain
    from .offloading import Placement, WeightBudgetWarning, offload, offload_on_load, placement, restore
    from .prefetching import Prefetcher, prefetch
    from .speculation import speculate
    from .views.graph_picture import draw
    from .virtual import VirtualGpu, virtual_gpu

__all__ = [
    "Pipeline",
    "Placement",
    "Prefetcher",
    "Program",
    "Registration",
    "Report",
    "VirtualGpu",
    "WeightBudgetWarning",
    "analysis",
    "config",
    "default_pipeline",
    "draw",
    "emit",
    "explain",
    "offload",
    "offload_on_load",
    "passes",
    "persist_counters",
    "placement",
    "prefetch",
    "record_stream",
    "register",
    "restore",
    "speculate",
    "virtual_gpu",
]

# Loaded on first use: a compile needs neither their import time nor their deeper hooks into torch.
_TOOLS = {
    "Placement": ".offloading",
    "Prefetcher": ".prefetching",
    "Program": ".emit",
    "Report": ".explain",
    "VirtualGpu": ".virtual",
    "WeightBudgetWarning": ".offloading",
    "draw": ".views.graph_picture",
    "emit": ".emit",
    "explain": ".explain",
    "offload": ".offloading",
    "offload_on_load": ".offloading",
    "placement": ".offloading",
    "prefetch": ".prefetching",
    "restore": ".offloading",
    "speculate": ".speculation",
    "virtual_gpu": ".virtual",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "testing":
            return importlib.import_module(".testing", __name__)
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return vars(self).setdefault(name, getattr(importlib.import_module(_TOOLS[name], __name__), name))

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `emit` or `explain` would hide the function of that name.
        if not (name in _TOOLS and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *_TOOLS})


sys.modules[__name__].__class__ = _Package
config.read_environment()
