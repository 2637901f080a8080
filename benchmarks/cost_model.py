"""The cost model's time for one call, against the time that the call takes.

    fxpasses simulate --time -m benchmarks.cost_model [name ...]

It fails if they are more than 15% apart.
"""

import dataclasses
import functools
import gc
import sys
from collections.abc import Callable

import torch

import fxpasses
from fxpasses.analysis import DeviceProfile
from fxpasses.cli.calibrating import measure_profile
from fxpasses.cli.host_times import host_times_from, median_seconds, probes

from . import (
    distilgpt2,
    everyday,
    feature_ingest,
    offload,
    offloaded_adam,
    offloaded_llama,
    round_trip,
    small_copy,
    streamed_weights,
    training,
    training_loop,
)
from .harness import Example, Step, Workload, seconds, whole_call
from .printing import print_result

TOLERANCE = 0.15
_SECONDS_EACH, _LEAST_ROUNDS, _MOST_ROUNDS = 3.0, 15, 300


def _of(make: Callable[[], Workload]) -> Callable[[], Example]:
    def example() -> Example:
        made = make().example
        assert made is not None
        return made

    return example


def _streamed_training() -> Example:
    x, weights = streamed_weights.example().args
    return Example(streamed_weights.training_model, (x.requires_grad_(), weights))


def _llama_step(model: torch.nn.Module, sequences: int, **options: str) -> Example:
    ids = torch.randint(32000, (sequences, offload.LENGTH), device=offload.GPU)
    return Example(lambda ids: model(ids, use_cache=False).last_hidden_state[..., 0], (ids,), options)


def _offloaded(model: torch.nn.Module) -> Example:
    return _llama_step(fxpasses.offload(model, offload.budget_for(model)).model, offload.SEQUENCES)


def _offloaded_activations() -> Example:
    model = offload.llama(layers=training.LAYERS).model.to(offload.GPU).requires_grad_()
    return _llama_step(model, 8, **{"fxpasses.max_activation_bytes": "2GiB"})


# The benchmarks that compile. One that does so block by block is compiled whole here, or has one block.
EXAMPLES: dict[str, Callable[[], Example]] = {
    "streamed-weights": streamed_weights.example,
    "streamed-weights-custom-op": lambda: Example(
        streamed_weights.with_a_custom_op, streamed_weights.example().args
    ),
    "streamed-weights-compute-bound": functools.partial(streamed_weights.example, compute_per_copy=4),
    "streamed-weights-copy-bound": functools.partial(streamed_weights.example, compute_per_copy=0.25),
    "streamed-weights-training": _streamed_training,
    "round-trip": round_trip.example,
    "offloaded-adam": functools.partial(offloaded_adam.example, count=8),
    "training-loop": training_loop.example,
    "feature-ingest-64": functools.partial(feature_ingest.example, 64),
    "small-pinned-inputs": _of(everyday.small_pinned_inputs),
    "small-pageable-inputs": _of(everyday.small_pageable_inputs),
    "scalar-metrics": _of(everyday.scalar_metrics),
    "scalar-metrics-async": _of(functools.partial(everyday.scalar_metrics, non_blocking=True)),
    "kept-results": _of(everyday.kept_results),
    "one-pinned-input": _of(everyday.one_pinned_input),
    "small-copy": _of(small_copy.workload),
    "pageable-weights": _of(everyday.pageable_weights),
    "graph-break-after-each-block": _of(everyday.graph_break_after_each_block),
}
# These take minutes to compile.
LARGE_EXAMPLES: dict[str, Callable[[], Example]] = {
    "distilgpt2": lambda: distilgpt2.made_of(distilgpt2.load()),
    "offloaded-llama": offloaded_llama.example,
    "offload-prefill": lambda: _offloaded(offload.llama()),
    "offload-lora": lambda: _offloaded(training.with_lora(offload.llama())),
    "offload-activations": _offloaded_activations,
    "feature-ingest": feature_ingest.example,
}


def compare(
    example: Example, profile: DeviceProfile, probing: dict[str, Step]
) -> dict[str, dict[str, float]]:
    """The host's pace drifts, so the probes that give its times take turns with the calls."""
    variants = example.variants(profile=profile)
    calls = {name: whole_call(variants[name]) for name in ("stock", "fxpasses")}
    longest = max(min(seconds(call), seconds(call)) for call in calls.values())
    rounds = min(max(_LEAST_ROUNDS, int(_SECONDS_EACH / longest)), _MOST_ROUNDS)
    taken = median_seconds(probing | {name: _awaited(call) for name, call in calls.items()}, rounds)
    modelled = example.modelled(dataclasses.replace(profile, **host_times_from(taken)))
    return {
        name: {"ms": taken[name] * 1e3, "modelled_ms": schedule.seconds * 1e3}
        | {"ratio": schedule.seconds / taken[name]}
        for name, schedule in modelled.items()
    }


def _awaited(call: Step) -> Step:
    stream = torch.accelerator.current_stream()
    return lambda: (call(), stream.synchronize())


def main(names: list[str]) -> int:
    examples, profile, probing, misses = EXAMPLES | LARGE_EXAMPLES, measure_profile(), probes(), 0
    for name in names or examples:
        figures = compare(examples[name](), profile, probing)
        kind = "modelled, against the card in use"
        print_result(name, {"kind": kind, "description": "one call on an idle GPU", "figures": figures})
        misses += sum(abs(each["ratio"] - 1) > TOLERANCE for each in figures.values())
        gc.collect()
    print(f"\n{misses} are more than {TOLERANCE:.0%} off")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
