"""The benchmarks' variants, shrunk, under the virtual GPU: the hand-written ones must be right too."""

import pytest
from wrappers import launches

import fxpasses
from benchmarks import feature_ingest, harness, round_trip, small_copy, streamed_weights, training_loop

WORKLOADS = {
    "streamed weights": streamed_weights.workload,
    "streamed training": lambda: streamed_weights.workload(trains=True),
    "round trip": lambda: round_trip.workload(8, 16),
    "feature ingest": lambda: feature_ingest.workload(16),
    "training loop": lambda: training_loop.workload(8, 16),
    "small copy": small_copy.workload,
}


@pytest.fixture(autouse=True)
def shrunk_and_overlapped(monkeypatch):
    for name, value in {"LAYERS": 3, "WIDTH": 16, "MODELLED_BATCH": 256}.items():
        monkeypatch.setattr(streamed_weights, name, value)
    monkeypatch.setattr(streamed_weights, "median_seconds", lambda step: 1)
    monkeypatch.setattr(fxpasses.passes.overlap_transfers, "_WORTHWHILE_SPEEDUP", 0)
    streamed_weights.host_weights.cache_clear()


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_variant_matches_eager_with_no_hazard(gpu, monkeypatch, name):
    monkeypatch.setattr(harness, "_memory", lambda *args: {"peak_mib": 0})
    workload = WORKLOADS[name]()
    workload.calls_per_sample = 2
    assert harness.measure(workload, rounds=1)["figures"].keys() >= {"eager", "stock", "fxpasses", "by hand"}
    assert gpu.hazards == []


@pytest.mark.parametrize(
    "example",
    [
        streamed_weights.example,
        lambda: round_trip.example(8, 16),
        lambda: feature_ingest.example(16),
        lambda: training_loop.example(8, 16),
    ],
)
def test_no_more_launches_than_stock(gpu, example):
    made = example()
    ours = fxpasses.emit(made.function, *made.args, options=made.options)
    stock = fxpasses.emit(made.function, *made.args, pipeline=fxpasses.Pipeline([]))
    for part in ("wrapper", "backward") if stock.backward else ("wrapper",):
        assert launches(getattr(ours, part)) <= launches(getattr(stock, part))
