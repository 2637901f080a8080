"""Runs the benchmarks: measured on a GPU if there is one, else modelled."""

import argparse
import functools
import json
import platform
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from . import (
    feature_ingest,
    harness,
    layout_copies,
    lazy_decay,
    modelled,
    on_the_host,
    prover,
    round_trip,
    small_copy,
    streamed_weights,
    training_loop,
)


def _on_a_gpu(module: Any, *args: Any) -> dict[str, Any]:
    if not torch.cuda.is_available():
        return modelled.model(functools.partial(module.example, *args))
    torch.compiler.reset()
    return harness.measure(module.workload(*args))


GPU_BENCHMARKS: dict[str, Callable[[], dict[str, Any]]] = {
    "streamed-weights": functools.partial(_on_a_gpu, streamed_weights),
    "streamed-weights-compute-bound": functools.partial(_on_a_gpu, streamed_weights, 4),
    "streamed-weights-copy-bound": functools.partial(_on_a_gpu, streamed_weights, 0.25),
    "round-trip": functools.partial(_on_a_gpu, round_trip),
    "training-loop": functools.partial(_on_a_gpu, training_loop),
    "small-copy": functools.partial(_on_a_gpu, small_copy),
    "streamed-weights-training": functools.partial(_on_a_gpu, streamed_weights, 1, True),
    "feature-ingest": functools.partial(_on_a_gpu, feature_ingest),
}
BENCHMARKS = GPU_BENCHMARKS | {
    "virtual-gpu": on_the_host.virtual_gpu_slowdown,
    "packing": on_the_host.packing_time,
    "compile-time": on_the_host.compile_time,
    "import-time": on_the_host.import_time,
    "drawing": on_the_host.drawing_time,
    "prover": prover.measure,
    "layout-copies": layout_copies.measure,
    "counter-check": lazy_decay.measure,
}


def machine() -> dict[str, str | None]:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"gpu": card, "torch": torch.__version__, "python": platform.python_version()}


def run(names: Iterable[str]) -> dict[str, Any]:
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    results = {}
    for name in names:
        results[name] = result = BENCHMARKS[name]()
        print(f"\n{name} ({result['kind']}): {result['description']}")
        summary = {"": result["summary"]} if result.get("summary") else {}
        for label, figures in (result["figures"] | summary).items():
            print(f"  {label:<18}", *(f"{key} {value:<8.4g}" for key, value in figures.items()), flush=True)
        if drawing := result.pop("drawing", None):
            print(drawing)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", type=Path, help="write the figures to this file too")
    args = parser.parse_args()
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {min(unknown)!r}; the valid ones are {', '.join(BENCHMARKS)}")
    results = run(args.names or BENCHMARKS)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "benchmarks": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
