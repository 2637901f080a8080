"""Runs workloads on whatever CUDA device this process has, and writes a line of JSON for each."""

import argparse
import functools
import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fxpasses.card.environment import current_mode

from . import (
    distilgpt2,
    everyday,
    feature_ingest,
    harness,
    input_pipeline,
    offload,
    offloaded_adam,
    offloaded_llama,
    round_trip,
    small_copy,
    streamed_weights,
    training,
    training_loop,
)

# Each takes the number by which to divide its sizes. `make gpu-check` goes in this order.
WORKLOADS: dict[str, Callable[[int], harness.Workload]] = {
    "streamed-weights": streamed_weights.workload,
    "offload-prefill": offload.prefill,
    "offload-prefill-blocks": functools.partial(offload.prefill, way="blocks"),
    "offload-prefill-eager": functools.partial(offload.prefill, way="eager"),
    "offload-decode": offload.decode,
    "round-trip": round_trip.workload,
    "training-loop": training_loop.workload,
    "feature-ingest-64": functools.partial(feature_ingest.workload, count=64),
    "kept-results": everyday.kept_results,
    "small-pinned-inputs": everyday.small_pinned_inputs,
    "small-pageable-inputs": everyday.small_pageable_inputs,
    "one-pinned-input": everyday.one_pinned_input,
    "pageable-weights": everyday.pageable_weights,
    "graph-break-after-each-block": everyday.graph_break_after_each_block,
    "scalar-metrics": everyday.scalar_metrics,
    "scalar-metrics-async": functools.partial(everyday.scalar_metrics, non_blocking=True),
    "offloaded-adam": offloaded_adam.workload,
    "input-pipeline": input_pipeline.workload,
    "input-pipeline-pageable": functools.partial(input_pipeline.workload, is_pinned=False),
    "streamed-weights-custom-op": streamed_weights.custom_op_workload,
    "small-copy": small_copy.workload,
    "streamed-weights-training": streamed_weights.training_workload,
    "streamed-weights-compute-bound": functools.partial(streamed_weights.workload, compute_per_copy=4),
    "streamed-weights-copy-bound": functools.partial(streamed_weights.workload, compute_per_copy=0.25),
    "offload-lora": training.lora,
    "offload-activations": training.activations,
    "offload-activations-long": functools.partial(training.activations, is_long=True),
    "offloaded-llama": offloaded_llama.workload,
    "distilgpt2": distilgpt2.workload,
    "feature-ingest": feature_ingest.workload,
}
SHRINK, ROUNDS, LEAST_SECONDS = 128, 15, 0.5


def run(name: str, is_small: bool, has_peers: bool = True) -> dict[str, Any]:
    try:
        workload = WORKLOADS[name](SHRINK if is_small else 1)
    except ModuleNotFoundError as error:
        return {"left_out": f"it needs {error.name}"}
    if not has_peers:
        names = (workload.reference, workload.baseline, "fxpasses")
        workload.variants, workload.parts = {name: workload.variants[name] for name in names}, {}
    if is_small:
        workload.calls_per_sample = 1
    if current_mode() != "timing":
        harness.check_results(workload)
    return {
        "kind": {None: "measured", "timing": "simulated", "computing": "rehearsed"}[current_mode()],
        "gpu": torch.cuda.get_device_name(),
        "description": workload.description,
        "figures": harness.measure(workload, *((1, 0.0) if is_small else (ROUNDS, LEAST_SECONDS))),
    }


def _forget_the_last_workload() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # noqa: TID251


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=WORKLOADS)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # Whatever else is printed goes to stderr.
    lines = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for name in args.names:
        try:
            _forget_the_last_workload()
            print(json.dumps(run(name, args.small, not args.no_peers)), file=lines, flush=True)
        except Exception:
            print(json.dumps({"error": traceback.format_exc()}), file=lines, flush=True)
            # After a CUDA error the process is of no more use.
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
