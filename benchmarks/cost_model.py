"""The cost model's time for one call, against the time that the call takes."""

import statistics
from collections.abc import Callable

from fxpasses.cli.calibrating import measure_profile

from . import distilgpt2, everyday, feature_ingest, offloaded_adam, round_trip, streamed_weights
from .harness import Example, seconds
from .printing import print_result

_SECONDS_EACH = 0.5
EXAMPLES: dict[str, Callable[[], Example | None]] = {
    "streamed-weights": streamed_weights.example,
    "round-trip": round_trip.example,
    "offloaded-adam": lambda: offloaded_adam.example(count=8),
    "pageable-weights": lambda: everyday.pageable_weights().example,
    "small-pinned-inputs": lambda: everyday.small_pinned_inputs().example,
    "small-pageable-inputs": lambda: everyday.small_pageable_inputs().example,
    "one-pinned-input": lambda: everyday.one_pinned_input().example,
    "scalar-metrics": lambda: everyday.scalar_metrics().example,
    "scalar-metrics-async": lambda: everyday.scalar_metrics(non_blocking=True).example,
    "feature-ingest-64": lambda: feature_ingest.example(64),
    "distilgpt2": lambda: distilgpt2.made_of(distilgpt2.load()),
}


def compare() -> dict[str, object]:
    """With the profile that `fxpasses calibrate` measures, on programs of its own."""
    figures, profile = {}, measure_profile()
    for name, make in EXAMPLES.items():
        example = make()
        assert example is not None
        steps = example.variants(profile=profile)
        for variant, modelled in example.modelled_seconds(profile).items():
            steps[variant]()
            # Short calls need more rounds, to outlast a slow spell of the host.
            rounds = max(15, int(_SECONDS_EACH / modelled))
            taken = statistics.median(seconds(steps[variant]) for _ in range(rounds))
            figures[f"{name}, {variant}"] = {
                "ms": taken * 1e3,
                "modelled_ms": modelled * 1e3,
                "ratio": modelled / taken,
            }
    return {
        "kind": "modelled, against the card in use",
        "description": "one call on an idle GPU",
        "figures": figures,
    }


if __name__ == "__main__":
    print_result("cost-model", compare())
