"""`offload` on plain modules: the budget, the host's memory, and the model as a module."""

import contextlib
import copy
import functools
import gc
import io
import logging
import os
import pickle
import re
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import late_streams
import pytest
import torch
from offloaded_models import (
    bytes_at,
    is_in_host_memory,
    layers,
    pinned_so_far,
    resident_and_offloaded,
    weight_bytes,
)
from torch import nn

import fxpasses
from fxpasses.analysis import DeviceProfile
from fxpasses.runtime.block import block_of
from fxpasses.runtime.device import device_of
from fxpasses.runtime.driver import Driver
from fxpasses.runtime.stores.pinned import PinnedStore

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]
MATRIX_BYTES, LAYER_BYTES = 64 * 64 * 4, 64 * 65 * 4


def batch():
    return torch.randn(1, 64, device="cuda")


def pinned_bytes():
    gc.collect()
    return device_of(torch.device("cuda", 0)).runtime.host.slabs.nbytes


def mappings():
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return [(int(start, 16), int(stop, 16)) for start, stop in ranges]


class Scaling(nn.Module):
    """With no matmul, whose workspace would count in the peak, and which Inductor could not fuse."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(256, 256), requires_grad=False)

    def forward(self, x):
        return x * self.weight


def peak_above(before, step):
    step()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        step()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("way", ["eager", "inference mode", "fxpasses", "inductor"])
def test_results_equal_the_resident_models_with_each_stream_late(way):
    resident, model = resident_and_offloaded(layers(), 0.7)
    run = torch.compile(model, backend=way, fullgraph=True) if way in ("fxpasses", "inductor") else model
    with torch.inference_mode(way == "inference mode"):
        for late in [None, None, torch.cuda.current_stream(), *late_streams.copy_streams()]:
            x = batch()
            late and late_streams.delay(late)
            torch.testing.assert_close(run(x), resident(x))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("layers_in_budget", [1, 2.5, 7])
def test_the_weights_on_the_gpu_stay_within_the_budget(layers_in_budget, is_compiled):
    model, x = nn.Sequential(*(Scaling() for _ in range(12))), torch.rand(256, 256, device="cuda")
    gc.collect()
    before, budget = torch.cuda.memory_allocated(), int(layers_in_budget * x.nbytes)
    fxpasses.offload(model, budget)
    run = torch.compile(model, backend="fxpasses") if is_compiled else model
    assert budget * 0.7 < peak_above(before, lambda: run(x)) <= budget + 2 * x.nbytes


def test_a_budget_under_the_largest_layer_is_refused_with_the_least_that_would_do():
    model = layers()
    with pytest.raises(ValueError, match=rf"at least {LAYER_BYTES:,}: the layer 0\.0 "):
        fxpasses.offload(model, "16 kB")
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_a_model_that_fits_is_simply_moved():
    model = fxpasses.offload(layers())
    assert all(type(p) is nn.Parameter and p.is_cuda for p in model.parameters())
    assert all(p.is_cpu for p in fxpasses.restore(model).parameters())


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("1.5e5", 150_000),
        (1.5e5, 150_000),
        (" 64 KiB", 2**16),
        ("50%", 0.5),
        ("12.5 %", 0.125),
        (0.5, 0.5),
        (".5", 0.5),
    ],
)
def test_a_budget_is_read_as_people_type_it(typed, expected):
    expected = int(expected * torch.cuda.mem_get_info()[1]) if expected < 1 else expected
    assert fxpasses.placement(fxpasses.offload(layers(), typed)).max_weight_bytes == expected


def test_blocks_of_one_class_share_one_compile():
    resident, model = resident_and_offloaded(layers(), 0.85)
    graphs = []

    class Block(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in model:
        block.__class__ = Block
        block.compile(backend=counting)
    x = batch()
    torch.testing.assert_close(model(x), resident(x))
    assert len(graphs) == 1


def assert_reads_and_trains_as(resident, model):
    x = batch()
    for each in (resident, model):
        each.requires_grad_()(x).sum().backward()
        torch.optim.Adam(each.parameters(), 0.1).step()
        each[2][0].weight.data[3:5].neg_()
    torch.testing.assert_close((model(x), model.state_dict()), (resident(x), resident.state_dict()))


@pytest.mark.parametrize("pinned_layers", [0, 2])
def test_one_limit_covers_what_all_models_pin_and_their_gradients(own_runtime, pinned_layers):
    limit = pinned_so_far() + pinned_layers * MATRIX_BYTES
    resident, model = resident_and_offloaded(layers(), 0.4, max_pinned_bytes=limit)
    other = fxpasses.offload(layers(), 2 * LAYER_BYTES, max_pinned_bytes=limit)
    assert (bytes_at(model, "pinned"), bytes_at(other, "pinned")) == (pinned_layers * MATRIX_BYTES, 0)
    assert_reads_and_trains_as(resident, model)
    assert pinned_bytes() == limit


@pytest.mark.parametrize("refused", ["pin", "device_address"])
def test_the_model_runs_right_when_cuda_refuses_to_pin_or_to_map(refused, monkeypatch, own_runtime):
    monkeypatch.setattr(Driver, refused, lambda *arguments: None)
    with pytest.warns(match="could not be pinned") if refused == "pin" else contextlib.nullcontext():
        resident, model = resident_and_offloaded(layers(), 0.4)
    assert_reads_and_trains_as(resident, model)


def test_whoever_takes_the_address_of_an_unpinned_weight_gets_one_that_kernels_reach():
    resident, model = resident_and_offloaded(layers(), 0.4, max_pinned_bytes=0)
    with pytest.warns(fxpasses.WeightBudgetWarning, match="moved to the GPU"):
        torch.from_dlpack(model[0][0].weight).mul_(2)
    resident[0][0].weight.mul_(2)
    x = batch()
    torch.testing.assert_close(model(x), resident(x))
    assert bytes_at(model, "gpu") <= weight_bytes(model) * 0.4


def test_pinned_memory_is_kept_from_a_forked_child_and_outlasts_share_memory():
    resident, model = resident_and_offloaded(layers(), 0.4)
    address = block_of(model[0][0].weight).store.extent.slab.address
    pickled = ForkingPickler.dumps(model.share_memory().state_dict()["0.0.weight"])
    if (child := os.fork()) == 0:
        del model
        gc.collect()
        os._exit(any(start <= address < stop for start, stop in mappings()))
    assert os.waitpid(child, 0)[1] == 0 and any(start <= address < stop for start, stop in mappings())
    assert_reads_and_trains_as(resident, model)
    assert pickled
    with pytest.raises(RuntimeError, match="call offload in each process"):
        ForkingPickler.dumps(model[0][0].weight)


def test_a_table_that_is_only_indexed_sends_its_rows():
    resident, model = resident_and_offloaded(nn.Embedding(4096, 64).requires_grad_(False), 0)
    ids = torch.tensor([[4095, 7, 7]], device="cuda")
    for run in (model, torch.compile(model, backend="fxpasses")):
        assert peak_above(torch.cuda.memory_allocated(), functools.partial(run, ids)) < 4096
        torch.testing.assert_close(run(ids), resident(ids))


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_rows_come_with_no_wait_for_the_indices(share):
    resident, model = resident_and_offloaded(nn.Embedding(100, 8).requires_grad_(False), share)
    ids = torch.randperm(100, device="cuda").view(4, 25)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = model(ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(rows, resident(ids))


def test_a_weight_may_be_read_anywhere_and_in_part():
    resident, model = resident_and_offloaded(layers())

    def read(model):
        first, second = model[0][0].weight, model[4][0].weight
        return (
            first.t()[3:9, ::2].sum(0),
            first * second,
            torch.cat(second.chunk(2), 1),
            first.cpu(),
            first[2].tolist(),
        )

    torch.testing.assert_close(read(model), read(resident))


@pytest.mark.parametrize("share", [0.4, 0.9])
def test_each_way_of_writing_a_weight_reaches_the_next_step(share):
    resident, model = resident_and_offloaded(layers(), share)
    other = layers().state_dict()
    writes = [
        lambda model: model.load_state_dict(other),
        lambda model: [parameter.mul_(2) for parameter in model.parameters()],
        lambda model: [parameter.data[:3].zero_() for parameter in model.parameters()],
        lambda model: torch._foreach_add_(list(model.parameters()), 0.01),
        lambda model: [tensor.neg_() for tensor in model.state_dict().values()],
        torch.compile(lambda model: model[0][0].weight.sub_(0.5).sum(), backend="fxpasses"),
    ]
    for number, write in enumerate(writes):
        x = batch()
        model(x), write(model), write(resident)
        torch.testing.assert_close(model(x), resident(x), msg=f"write {number} is lost")


def tied_model():
    model = nn.Sequential(layers(), nn.BatchNorm1d(64)).eval()
    model[0][1][0].weight = model[0][0][0].weight
    return model


def test_a_checkpoint_loads_without_fxpasses_and_keeps_its_ties(tmp_path):
    original = copy.deepcopy(model := tied_model())
    torch.save(fxpasses.offload(model, 3.5 * LAYER_BYTES).state_dict(), tmp_path / "state.pt")
    assert b"fxpasses" not in (tmp_path / "state.pt").read_bytes()
    saved = torch.load(tmp_path / "state.pt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(saved, original.state_dict())
    assert saved["0.1.0.weight"].data_ptr() == saved["0.0.0.weight"].data_ptr()


def test_the_restored_model_and_a_pickle_loaded_on_the_cpu_are_plain():
    original = copy.deepcopy(model := tied_model())
    torch.save(fxpasses.offload(model, 2 * LAYER_BYTES), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for plain in (loaded, fxpasses.restore(model)):
        assert all(type(p) is nn.Parameter and p.is_cpu and not vars(p) for p in plain.parameters())
        assert plain[0][1][0].weight is plain[0][0][0].weight
        torch.testing.assert_close(plain.state_dict(), original.state_dict())
    for module, expected in zip(model.modules(), original.modules(), strict=True):
        assert vars(module).keys() == vars(expected).keys() and not module._forward_pre_hooks


CHANGES = {
    "copy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "clone": lambda model: {name: value.clone() for name, value in model.state_dict().items()},
    "cast": nn.Module.double,
    "there and back": lambda model: model.cpu().to("cuda"),
    "replace": lambda model: [setattr(each, "weight", nn.Parameter(each.weight * 2)) for each in model],
    "assign": lambda model: [setattr(each.weight, "data", each.weight.data * 2) for each in model],
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_change_needs_the_model_to_fit(name):
    model = nn.Sequential(*(Scaling() for _ in range(48)))
    fxpasses.offload(model, budget := weight_bytes(model) // 8)
    gc.collect(), torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    CHANGES[name](model)
    assert torch.cuda.max_memory_allocated() - before <= 1.5 * budget


def test_a_model_that_comes_to_fit_is_a_plain_one_and_the_other_way_round():
    model = fxpasses.offload(layers(), 4 * LAYER_BYTES).half()
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert bytes_at(model.float(), "pinned") >= 2 * MATRIX_BYTES


def test_a_model_that_is_dropped_leaves_nothing_pinned_or_allocated_with_no_help_from_the_collector(
    own_runtime,
):
    layers().requires_grad_().cuda()(batch()).sum().backward()  # each thread gets a cuBLAS workspace
    pinned, allocated = pinned_bytes(), torch.cuda.memory_allocated()
    gc.disable()
    try:
        model = fxpasses.offload(layers().requires_grad_(), 3 * LAYER_BYTES)
        model(batch()).sum().backward()
        del model
        assert (
            device_of(torch.device("cuda", 0)).runtime.host.slabs.nbytes,
            torch.cuda.memory_allocated(),
        ) == (
            pinned,
            allocated,
        )
    finally:
        gc.enable()


def test_a_failure_half_way_leaves_the_model_as_it_was(monkeypatch):
    original, write, calls = copy.deepcopy(model := layers()), PinnedStore.write, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(PinnedStore, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fxpasses.offload(model, 2 * LAYER_BYTES)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_long_work_shows_its_progress_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr("fxpasses.offloading.progress._SECONDS_UNSEEN", 0)
    for is_a_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_a_terminal: answer)
        fxpasses.offload(layers(), 2 * LAYER_BYTES)
        assert bool(capsys.readouterr().err) == is_a_terminal


def test_the_report_tells_where_the_weights_are_and_what_read_them_in_place():
    model = nn.ModuleDict({"<b>": nn.Embedding(64, 64), "blocks": layers()}).requires_grad_(False)
    fxpasses.offload(model, 4 * LAYER_BYTES)
    weight = next(weight for weight in model["blocks"].parameters() if is_in_host_memory(weight))
    weight.cumsum(0)
    report = fxpasses.placement(model, "rtx4090")
    assert report.resident_bytes + report.window_bytes == 4 * LAYER_BYTES
    assert report.step_bytes == weight_bytes(model) - MATRIX_BYTES - report.resident_bytes
    assert report.step_seconds == report.step_bytes / DeviceProfile.load("rtx4090").link_bytes_per_second
    assert [*report.reads_in_place] == ["cumsum"] and "blocks.*.*.weight" in str(report)
    assert "&lt;b&gt;.weight" in report._repr_html_()
    with pytest.raises(ValueError, match="not been offloaded"):
        fxpasses.placement(layers())


def test_each_decision_has_a_reason_in_the_report_and_in_the_log(caplog):
    with caplog.at_level(logging.DEBUG, "fxpasses"):
        model = fxpasses.offload(
            nn.Sequential(nn.Embedding(64, 64), layers()).requires_grad_(False), 4 * LAYER_BYTES
        )
        model[1][0][0].weight.data = torch.ones(64, 64, device="cuda")
        report = fxpasses.placement(model)
    assert "table" in report.weights[0].reason and "window" in report.reasons[0]
    assert all(each.reason in caplog.text and each.reason in repr(report) for each in report.weights)
    assert "1.0.0.weight has been replaced" in caplog.text


def test_a_call_does_not_look_at_the_weights_that_it_leaves_alone():
    class Sparse(nn.ModuleList):
        def forward(self, x):
            return self[0](x)

    def python_calls(count):
        model, x, calls = Sparse(layers(count)), batch(), []
        fxpasses.offload(model, 3 * LAYER_BYTES)(x), model(x)
        sys.setprofile(lambda *event: calls.append(None))
        try:
            model(x)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert python_calls(300) < python_calls(10) + 100


@torch.library.custom_op("offload_tests::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


def test_an_unknown_op_that_keeps_reading_a_large_weight_in_place_is_named():
    model = fxpasses.offload(layers(3, width=512), 2**21)
    x = torch.ones(1, 512, device="cuda")
    product(x[:, :8], model[0][0].weight[:8])
    with pytest.warns(RuntimeWarning, match="offload_tests::product reads offloaded weights in place"):
        product(x[:, :8], model[0][0].weight[:8])


def test_another_budget_may_follow_and_so_may_another_stream():
    resident, model = resident_and_offloaded(layers(), 0.9)
    fxpasses.offload(model, weight_bytes(model) // 2).cuda()
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x = batch()
            torch.testing.assert_close(model(x), resident(x))


def test_more_weights_at_once_than_the_budget_holds_work_with_a_warning():
    resident, model = resident_and_offloaded(layers(), 0.2)
    with pytest.warns(fxpasses.WeightBudgetWarning, match="pass max_weight_bytes by"):
        squared = model[0][0].weight @ model[1][0].weight
    torch.testing.assert_close(squared, resident[0][0].weight @ resident[1][0].weight)


def test_bad_arguments_are_refused_by_name():
    for arguments, cause in [
        ((layers().to("meta"),), "0.0.weight is on the meta device"),
        ((layers(), "lots"), "max_weight_bytes must be"),
        ((layers(), "150%"), "at most 100%"),
        ((layers(), 1.0), "one byte or all"),
        ((layers(), None, 12), r'max_pinned_bytes of 12 .* "12GiB"'),
        ((layers(), None, " 12"), "max_pinned_bytes of"),
        ((layers(), -1), "max_weight_bytes must be"),
        ((layers(), None, None, "cpu"), "device must be"),
        (("gpt2",), "nn.Module"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            fxpasses.offload(*arguments)


def test_a_weights_download_finishes_the_callers_earlier_one():
    model = fxpasses.offload(layers(8), 4 * LAYER_BYTES)
    weight = next(weight for weight in model.parameters() if getattr(weight, "is_offloaded", False))
    values = torch.randn(64, device="cuda")
    late_streams.delay(torch.cuda.current_stream())
    earlier = values.to("cpu", non_blocking=True)
    weight.cpu()
    torch.testing.assert_close(earlier.clone(), values.cpu())


def test_aliases_that_torch_refuses_beside_an_offloaded_weight_run_uncompiled():
    resident, model = resident_and_offloaded(layers(), 0.7)

    def doubled_first(net, x, row):
        x.mul_(2)
        return net(row)

    def two_views(net, x, row):
        y = net(x.clone()) * scale
        return y.t(), y[0]

    scale = torch.ones(1, device="cuda", requires_grad=True)
    for function in (doubled_first, two_views):
        ours = batch()
        theirs = ours.clone()
        with pytest.warns(UserWarning, match="runs uncompiled"):
            actual = torch.compile(function, backend="fxpasses")(model, ours, ours[0])
        torch.testing.assert_close((actual, ours), (function(resident, theirs, theirs[0]), theirs))


def test_a_model_that_is_dropped_inside_a_virtual_gpu_is_unpinned_after_it(own_runtime):
    before, model = pinned_so_far(), fxpasses.offload(layers(), 40_000)
    assert pinned_bytes() > before
    with fxpasses.virtual_gpu():
        del model
        gc.collect()
    assert pinned_bytes() == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_released_pickle_is_offloaded_as_it_loads_and_then_names_one_function(version):
    path = Path(__file__).parents[1] / "released" / f"offloaded_model_{version}.pt"
    expected, x = torch.load(path, map_location="cpu", weights_only=False), torch.ones(2, 8)
    for again in (lambda same: same, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        model = again(torch.load(path, weights_only=False))
        torch.testing.assert_close(model(x.cuda()).cpu(), expected(x))
        assert fxpasses.placement(model).max_weight_bytes == 700 and bytes_at(model, "pinned")
        assert set(re.findall(rb"fxpasses\.[\w.]+\n\w+", pickle.dumps(model, 2))) == {
            b"fxpasses.offloading.stored\nrebuild"
        }
        assert all(vars(each).keys() == vars(nn.Linear(1, 1)).keys() for each in fxpasses.restore(model))
