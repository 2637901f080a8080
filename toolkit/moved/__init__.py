"""Keeps the released paths of modules importable, for programs, pickles and saved wrappers that name them."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Both under `fxpasses`.
NEW_PATHS = {
    "analysis.accesses": "analysis.hazards.accesses",
    "analysis.aliases": "analysis.graph.aliases",
    "analysis.blocking": "analysis.hazards.blocking",
    "analysis.effects": "analysis.graph.effects",
    "analysis.happens_before": "analysis.hazards.happens_before",
    "analysis.hazard": "analysis.hazards.hazard",
    "analysis.layout": "analysis.shapes.layout",
    "analysis.nodes": "analysis.graph.nodes",
    "analysis.overlap": "analysis.shapes.overlap",
    "analysis.profile": "analysis.cost.profile",
    "analysis.prover": "analysis.shapes.prover",
    "analysis.prover.assertions": "analysis.shapes.prover.assertions",
    "analysis.prover.cases": "analysis.shapes.prover.cases",
    "analysis.prover.elimination": "analysis.shapes.prover.elimination",
    "analysis.prover.polynomials": "analysis.shapes.prover.polynomials",
    "analysis.prover.queries": "analysis.shapes.prover.queries",
    "analysis.prover.torch_facts": "analysis.shapes.prover.torch_facts",
    "analysis.prover.translation": "analysis.shapes.prover.translation",
    "analysis.races": "analysis.hazards.races",
    "analysis.regions": "analysis.shapes.regions",
    "analysis.source_lines": "analysis.graph.source_lines",
    "analysis.spellings": "analysis.graph.spellings",
    "analysis.strides": "analysis.shapes.strides",
    "analysis.timeline": "analysis.cost.timeline",
    "analysis.transfers": "analysis.graph.transfers",
    "analysis.user_streams": "analysis.graph.user_streams",
    "emit.footprints": "card.footprints",
    "emit.interpreter": "card.triton_interpreter",
    "emit.libdevice": "card.libdevice",
    "emit.torch_autograd": "tracing.torch_autograd",
    "emit.torch_compiling": "virtual.torch_compiling",
    "emit.torch_settings": "tracing.torch_settings",
    "emit.torch_target": "tracing.torch_target",
    "emit.torch_tracing": "tracing.torch_tracing",
    "explain.torch_frames": "tracing.torch_frames",
    "passes.base": "passes.infra.base",
    "passes.checkpoint": "passes.infra.rollback",
    "passes.editing": "passes.infra.builders",
    "passes.fingerprint": "passes.infra.fingerprint",
    "passes.host_order": "passes.host_sync.guarantees",
    "passes.host_waits": "passes.host_sync.placing",
    "passes.input_snapshots": "passes.lower_transfers.input_snapshots",
    "passes.ops": "moved.ops",
    "passes.ops.checks": "passes.runtime.checks",
    "passes.ops.definitions": "moved.ops",
    "passes.ops.packing": "passes.runtime.packing",
    "passes.ops.runtime": "passes.runtime.copies",
    "passes.ops.stream_runtime": "passes.runtime.user_streams",
    "passes.ops.torch_check_lowering": "passes.inductor.checks",
    "passes.ops.torch_lowering": "passes.inductor.transfers",
    "passes.ops.torch_ordering": "passes.inductor.ordering",
    "passes.ops.torch_stream_lowering": "passes.inductor.streams",
    "passes.options": "passes.infra.options",
    "passes.ordering": "passes.infra.ordering",
    "passes.prefetching": "passes.overlap_transfers.prefetching",
    "passes.relayout": "passes.elide_layout_copies.relayout",
    "passes.remarks": "passes.infra.remarks",
    "passes.size_assertions": "passes.elide_layout_copies.size_assertions",
    "passes.splitting": "passes.lower_transfers.splitting",
    "passes.stream_order": "passes.record_streams.program_order",
    "passes.switches": "passes.infra.switches",
    "passes.torch_internals": "passes.infra.torch_internals",
    "passes.torch_support": "passes.infra.torch_support",
    "recording": "tracing.recording",
    "virtual.backward": "emulator.backward",
    "virtual.blocks": "analysis.hazards.blocks",
    "virtual.call_watcher": "emulator.call_watcher",
    "virtual.cards": "emulator.cards",
    "virtual.copies": "emulator.copies",
    "virtual.cuda_results": "emulator.cuda_results",
    "virtual.gpu": "moved.gpu",
    "virtual.machine": "emulator.machine",
    "virtual.op_watcher": "emulator.op_watcher",
    "virtual.streams": "emulator.streams",
    "virtual.timeline": "analysis.hazards.clocks",
    "virtual.torch_driver": "emulator.torch_driver",
    "virtual.torch_functions": "emulator.torch_functions",
    "virtual.torch_hooks": "emulator.torch_hooks",
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "fxpasses" and rest in NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        new_path = NEW_PATHS[module.__name__.removeprefix("fxpasses.")]
        sys.modules[module.__name__] = importlib.import_module(f"fxpasses.{new_path}")


def keep_importable() -> None:
    # First, or a module of a moved package would be loaded a second time under its old name.
    sys.meta_path.insert(0, _Finder())
