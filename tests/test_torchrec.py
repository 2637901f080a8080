"""TorchRec's own code, unmodified. `make models` installs it."""

import pytest
import torch

import fxpasses
from benchmarks.model_zoo import FEATURES, dlrm

torchrec = pytest.importorskip("torchrec")
from torchrec.datasets.utils import Batch  # noqa: E402
from torchrec.distributed.train_pipeline import TrainPipelineBase  # noqa: E402
from torchrec.models.dlrm import DLRMTrain  # noqa: E402


def batches(inputs, count):
    return [Batch(*inputs(5), torch.randint(2, (5,))) for _ in range(count)]


def train(device):
    torch.manual_seed(0)
    module, _, inputs = dlrm()
    model, data = DLRMTrain(module).to(device), batches(inputs, 4)
    pipeline = TrainPipelineBase(model, torch.optim.SGD(model.parameters(), 0.1), torch.device(device))
    loader = (batch.pin_memory() if device == "cuda" else batch for batch in data)
    losses = [pipeline.progress(loader)[0] for _ in data]
    return [loss.item() for loss in losses]


def test_the_base_train_pipeline_has_no_hazard():
    expected = train("cpu")
    with fxpasses.virtual_gpu() as gpu:
        assert train("cuda") == pytest.approx(expected)
    assert gpu.hazards == []
    assert len({copy.stream for copy in gpu.copies if copy.direction == "upload"}) == 2


def test_the_pipeline_races_without_its_wait(gpu, monkeypatch):
    monkeypatch.setattr(type(torch.cuda.current_stream()), "wait_stream", lambda stream, other: None)
    train("cuda")
    assert "race" in {hazard.kind for hazard in gpu.hazards}
    assert any("non_blocking" in hazard.first.code for hazard in gpu.hazards)


def test_the_pipeline_frees_its_batch_early_without_its_records(gpu, monkeypatch):
    monkeypatch.setattr(Batch, "record_stream", lambda batch, stream: None)
    train("cuda")
    assert {hazard.kind for hazard in gpu.hazards} == {"use-after-free"}


def test_prefetch_moves_its_batches(gpu):
    data = batches(dlrm()[2], 4)
    for batch, original in zip(fxpasses.prefetch(data), data, strict=True):
        moved, expected = batch.sparse_features, original.sparse_features
        assert moved.values().is_cuda and expected.values().is_cpu and moved.keys() == expected.keys()
        torch.testing.assert_close(moved[FEATURES[1]].values().cpu(), expected[FEATURES[1]].values())
        torch.testing.assert_close(batch.dense_features.cpu(), original.dense_features)
    assert gpu.hazards == [] and not any(c.blocking for c in gpu.copies if c.direction == "upload")


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("is_split", "options", "eager_copies", "our_blocking"),
    [
        (False, {}, 3, [False] * 3),
        (False, {"fxpasses.always_coalesce": True}, 3, [False]),
        (True, {}, 17, [False, False, True]),
    ],
    ids=["one-kjt", "one-kjt-always-coalesced", "a-kjt-for-each-feature"],
)
def test_blocking_feature_uploads_come_out_async_and_merged(
    gpu, is_split, options, eager_copies, our_blocking
):
    module, _, inputs = dlrm()
    dense, sparse = inputs(5)
    parts = [part.sync() for part in sparse.split([1] * len(FEATURES))] if is_split else [sparse]
    module.cuda().requires_grad_(False)

    def step(dense, parts):
        parts = [part.to(torch.device("cuda")) for part in parts]
        return module(dense.cuda(), torchrec.KeyedJaggedTensor.concat(parts) if is_split else parts[0])

    def run(function):
        earlier, result = len(gpu.copies), function(dense, parts)
        return [copy.blocking for copy in gpu.copies[earlier:]], result

    program = fxpasses.emit(step, dense, parts, options=options)
    (eager, expected), (ours, actual) = run(step), run(program)
    assert (eager, ours) == ([True] * eager_copies, our_blocking)
    torch.testing.assert_close(actual, expected)
    assert gpu.hazards == []
