"""Whether fxpasses is slower than stock on a card that is not what the cost model believes.

    python -m benchmarks.other_rates [workload ...]

The passes keep their default profile. The card is the H100 with one rate changed, then each other one.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fxpasses.analysis.cost.cards import CARD_NAMES, DEFAULT_CARD, PROFILE_FORMAT, load_card

from .running import results, timing_card

WORKLOADS = """
    streamed-weights-copy-bound round-trip training-loop feature-ingest-64 kept-results small-pinned-inputs
    small-pageable-inputs one-pinned-input pageable-weights graph-break-after-each-block scalar-metrics
    scalar-metrics-async
"""
RATES = """
    link_bytes_per_second pageable_bytes_per_second memory_bytes_per_second half_flops copy_latency
    kernel_latency pinning_bytes_per_second
"""


def cards(folder: Path) -> Iterator[tuple[str, str]]:
    """A label, and what `--card` takes."""
    believed = load_card()
    for rate in RATES.split():
        for factor in (0.5, 2):
            card, path = {"name": believed.name, rate: getattr(believed, rate) * factor}, folder / "card.json"
            path.write_text(json.dumps({"format": PROFILE_FORMAT, "card": card}))
            yield f"{rate} x {factor}", str(path)
    yield from ((name, name) for name in CARD_NAMES if name != DEFAULT_CARD)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for label, card in cards(Path(folder)):
            speeds = {}
            with timing_card(card) as environment:
                for name, result in results(names, environment, has_peers=False):
                    if "figures" not in result:
                        raise RuntimeError(f"{name} did not run on {label}: {result}")
                    speeds[name] = result["figures"]["fxpasses"]["times_stock"]
            slowest = (f"{name} {speeds[name]:.2f}" for name in sorted(speeds, key=speeds.__getitem__)[:3])
            print(f"{label:34} simulated, times stock: {', '.join(slowest)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS.split())
