"""`offload` on plain modules: the budget, the host's memory, and the model as a module."""

import copy
import functools
import gc
import io
import pickle

import late_streams
import pytest
import torch
from offloaded_models import layers, resident_and_offloaded, weight_bytes
from torch import nn

import fxpasses
from fxpasses.runtime import weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]
LAYER_BYTES = 64 * 65 * 4


def batch():
    return torch.randn(1, 64, device="cuda")


def host_tensors(model):
    return [tensor for tensor in model.state_dict().values() if tensor.is_cpu]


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
    with pytest.raises(ValueError, match=rf"at least {LAYER_BYTES:,}: the layer 0\.0"):
        fxpasses.offload(model, "16 kB")
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_a_model_that_fits_is_simply_moved():
    model = fxpasses.offload(layers())
    assert all(type(p) is nn.Parameter and p.is_cuda for p in model.parameters())
    assert all(p.is_cpu for p in fxpasses.restore(model).parameters())


def test_the_next_steps_first_weights_are_on_their_way_when_a_step_ends():
    model = fxpasses.offload(layers(), 3 * LAYER_BYTES)
    model(batch()), model(batch())
    queue, first = weights._look_up(model[0][0].weight.host.view(-1))
    assert any(upload.weight is first for upload in queue._queued)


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


@pytest.mark.parametrize("pinned_layers", [0, 2, 6])
def test_weights_are_pinned_where_they_are_up_to_the_cap(pinned_layers):
    model, cap = layers(), pinned_layers * LAYER_BYTES
    addresses = {parameter.data_ptr() for parameter in model.parameters()}
    resident, model = resident_and_offloaded(model, 0.4, max_pinned_bytes=cap)
    assert {tensor.data_ptr() for tensor in host_tensors(model)} <= addresses
    assert sum(tensor.nbytes for tensor in host_tensors(model) if tensor.is_pinned()) == cap
    x = batch()
    torch.testing.assert_close(model(x), resident(x))
    assert not any(tensor.is_pinned() for tensor in host_tensors(fxpasses.restore(model)))


def test_weights_mapped_from_a_file_stay_there_past_the_cap(tmp_path):
    plain = layers()
    torch.save(plain.state_dict(), tmp_path / "weights.pt")
    model, mapped = layers(), torch.load(tmp_path / "weights.pt", mmap=True)
    model.load_state_dict(mapped, assign=True)
    fxpasses.offload(model, 2 * LAYER_BYTES, max_pinned_bytes=2 * LAYER_BYTES)
    state, x = model.state_dict(), batch()
    assert (
        state["0.0.weight"].is_pinned() and state["5.0.weight"].data_ptr() == mapped["5.0.weight"].data_ptr()
    )
    torch.testing.assert_close(model(x), plain.cuda()(x))


def test_a_table_that_is_only_indexed_sends_its_rows():
    resident, model = resident_and_offloaded(nn.Embedding(4096, 64).requires_grad_(False), 0)
    ids = torch.tensor([[4095, 7, 7]], device="cuda")
    for run in (model, torch.compile(model, backend="fxpasses")):
        assert peak_above(torch.cuda.memory_allocated(), functools.partial(run, ids)) < 4096
        torch.testing.assert_close(run(ids), resident(ids))


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_many_rows_come_from_pieces_of_the_table_with_no_wait_for_the_indices(share):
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
        lambda model: (torch.cuda.synchronize(), [tensor.neg_() for tensor in model.state_dict().values()]),
        torch.compile(lambda model: model[0][0].weight.sub_(0.5).sum(), backend="fxpasses"),
    ]
    for number, write in enumerate(writes):
        x = batch()
        model(x), write(model), write(resident)
        torch.testing.assert_close(model(x), resident(x), msg=f"write {number} is lost")


def test_a_copy_a_checkpoint_and_the_restored_model_are_plain():
    model = nn.Sequential(layers(), nn.BatchNorm1d(64)).eval()
    model[0][1][0].weight = model[0][0][0].weight
    original, file = copy.deepcopy(model), io.BytesIO()
    fxpasses.offload(model, 2 * LAYER_BYTES)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    torch.testing.assert_close(saved, original.state_dict())
    wrapped = copy.deepcopy(nn.Sequential(model))[0]
    assert not wrapped[0][0][0]._state_dict_hooks
    for plain in (
        wrapped,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)).cpu(),
        fxpasses.restore(model),
    ):
        assert all(type(p) is nn.Parameter and p.is_cpu for p in plain.parameters())
        assert plain[0][1][0].weight is plain[0][0][0].weight
        torch.testing.assert_close(plain.state_dict(), original.state_dict())
    assert vars(model).keys() == vars(original).keys() and not model[0][0][0]._state_dict_hooks


def test_a_model_that_is_dropped_leaves_nothing_pinned_or_queued():
    model = fxpasses.offload(layers(), 3 * LAYER_BYTES)
    model(batch())
    held, owners = host_tensors(model), len(weights._owners)
    last = model[-1]
    del model
    assert last.state_dict()["0.weight"].is_pinned()
    del last
    assert len(weights._owners) == owners - len(held) and not any(tensor.is_pinned() for tensor in held)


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
        stacked = torch.stack([block[0].weight for block in model])
    torch.testing.assert_close(stacked, torch.stack([block[0].weight for block in resident]))


def test_bad_arguments_and_other_libraries_hooks_are_refused_by_name():
    accelerate, hooks = pytest.importorskip("accelerate"), pytest.importorskip("diffusers.hooks")
    grouped = layers()
    hooks.apply_group_offloading(grouped, torch.device("cuda"), offload_type="leaf_level")
    for arguments, cause in [
        ((accelerate.cpu_offload(layers(), torch.device("cuda")),), "accelerate's hooks"),
        ((grouped,), "diffusers' group offloading"),
        ((layers().to("meta"),), "0.0.weight is on the meta device"),
        ((layers(), "lots"), "max_weight_bytes must be"),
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
