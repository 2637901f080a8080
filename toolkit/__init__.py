"""FX passes that overlap host/device copies under `torch.compile`, and the tools to check them."""

from . import analysis, passes
from .batches import record_stream
from .counters import persist_counters
from .emit import emit
from .explain import explain
from .hooks import register
from .passes.switches import config
from .pipeline import Pipeline, default_pipeline
from .views.graph_picture import draw
from .virtual import virtual_gpu

__all__ = [
    "Pipeline",
    "analysis",
    "config",
    "default_pipeline",
    "draw",
    "emit",
    "explain",
    "passes",
    "persist_counters",
    "record_stream",
    "register",
    "virtual_gpu",
]

config.read_environment()
