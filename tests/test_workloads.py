"""The benchmarks' variants, shrunk, under the virtual GPU: the hand-written ones must be right too."""

import pytest
import torch
from wrappers import launches

import fxpasses
from benchmarks import feature_ingest, harness, round_trip, streamed_weights, training_loop, worker

BY_HAND = ["streamed-weights", "streamed-weights-training", "round-trip", "feature-ingest", "training-loop"]


@pytest.fixture
def overlapped(monkeypatch):
    monkeypatch.setattr(fxpasses.passes.overlap_transfers, "reason_to_decline", lambda *plans: None)


@pytest.mark.parametrize("name", BY_HAND)
def test_every_variant_matches_eager_with_no_hazard(gpu, overlapped, name):
    workload = worker.WORKLOADS[name](256)
    assert workload.variants.keys() >= {"eager", "stock", "fxpasses", "by hand"}
    harness.check_results(workload)
    assert gpu.hazards == []


@pytest.mark.parametrize(
    ("eager", "other", "complaint"),
    [(1e-9, 0, "other is wrong by 100"), (0, 0, "cannot be checked"), (1, torch.nan, "other is wrong")],
)
def test_a_wrong_or_an_empty_result_fails_however_small(gpu, eager, other, complaint):
    x = torch.arange(4.0).cuda()
    with pytest.raises(AssertionError, match=complaint):
        harness.check_results(
            harness.Workload("", {"eager": lambda: x * eager, "other": lambda: x * other}, [x])
        )


def test_a_result_left_over_from_the_call_before_fails(gpu):
    x = torch.arange(4.0).cuda()
    stale = x.clone()
    with pytest.raises(AssertionError, match="stale is wrong"):
        harness.check_results(harness.Workload("", {"stale": lambda: stale, "eager": x.clone}, [x]))


@pytest.mark.parametrize(
    "example",
    [
        lambda: streamed_weights.example(256),
        lambda: round_trip.example(256),
        lambda: feature_ingest.example(16),
        lambda: training_loop.example(256),
    ],
)
def test_no_more_launches_than_stock(gpu, overlapped, example):
    made = example()
    ours = fxpasses.emit(made.function, *made.args)
    stock = fxpasses.emit(made.function, *made.args, pipeline=fxpasses.Pipeline([]))
    for part in ("wrapper", "backward") if stock.backward else ("wrapper",):
        assert launches(getattr(ours, part)) <= launches(getattr(stock, part))


def test_a_promised_batch_runs_beside_the_step_before_though_its_labels_are_needed_last(gpu):
    made = training_loop.example()
    report = fxpasses.explain(made.function, *made.args, options=training_loop.PROMISE)
    assert any(remark.message.endswith("beside the previous call") for remark in report.remarks)
