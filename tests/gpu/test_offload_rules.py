"""The five rules of an offloaded weight, on programs that each would go wrong if one were broken."""

import copy
import faulthandler
import gc
import io
import threading

import native
import pytest
import torch
from against_stock import allocated, llama, mlp, nbytes, offloaded, rows, tokens, train
from torch import nn
from torch.utils.dlpack import to_dlpack

import fxpasses
from fxpasses.offloading.membership import offloader_of
from fxpasses.runtime import torch_structs
from fxpasses.runtime.block import block_of
from fxpasses.runtime.device import device_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fxpasses.WeightBudgetWarning")]
traces = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
has_the_hook = pytest.mark.skipif(torch.__version__ < "2.16", reason="torch cannot serve such a request")


# 1. Memory is true.


@offloaded(0.5)
def test_blocks_tuned_in_float32(place):
    """As OmniQuant and other calibrations by block do."""
    model = place(llama(hidden_size=64, intermediate_size=128, num_hidden_layers=8).half())
    for layer in model.model.layers:
        block = layer.mlp.float()
        train(block, torch.optim.AdamW(block.parameters(), 0.01))
        block.zero_grad()
        block.half()
    return model.state_dict()


@offloaded()
def test_clipped_gradient_through_to_dlpack(place):
    model = place(mlp())
    model(rows()).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return [torch.from_dlpack(to_dlpack(weight.grad)).clone() for weight in model.parameters()]


@traces
@offloaded()
def test_traced_model_saved_after_a_step(place):
    model = place(mlp())
    traced = torch.jit.trace(model, rows(), check_trace=False)
    train(model, torch.optim.Adam(model.parameters(), 0.01))
    return torch.jit.load(io.BytesIO(traced.save_to_buffer()), map_location="cpu").state_dict()


@offloaded()
def test_hooks_find_the_earlier_gradients_at_their_addresses(place):
    model, seen = place(mlp()), []
    weights = [block[0].weight for block in model]
    for weight in weights:
        weight.register_post_accumulate_grad_hook(
            lambda _: seen.extend(
                native.at_its_address(each.grad) for each in weights if each.grad is not None
            )
        )
    for seed in range(2):
        model(rows(seed=seed)).sum().backward()
    for weight in weights:
        weight._post_accumulate_grad_hooks.clear()
    return seen


# 2. Identity is for life.


@offloaded()
def test_gradient_averaged_on_a_side_stream(place):
    """A hand-written DDP: each hook starts a reduction, and the step waits for them."""
    model, side = place(mlp()), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def reduce(weight):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000), weight.grad.div_(4)

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(reduce)
    optimizer.register_step_pre_hook(lambda *_: torch.cuda.current_stream().wait_stream(side))
    train(model, optimizer)
    return model.state_dict()


@offloaded()
def test_hook_from_before_offload_works_on_a_side_stream(place):
    model, side, arrays = mlp(), torch.cuda.Stream(), []

    def halve_on_the_side(weight):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000), weight.grad.div_(2)

    model[2][0].weight.register_post_accumulate_grad_hook(halve_on_the_side)
    model[3][0].weight.register_post_accumulate_grad_hook(lambda it: arrays.append(native.writable(it.grad)))
    place(model)(rows()).square().sum().backward()
    torch.cuda.current_stream().wait_stream(side), arrays[0].mul_(3)
    return [weight.grad for weight in model.parameters()]


@offloaded(1.5)
def test_gradient_after_a_reference_pass(place):
    model = place(mlp())
    output = model(rows())
    with torch.no_grad():
        target = model(rows(seed=2))
    loss = (output - target).square().sum()
    gradients = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True, materialize_grads=True)
    loss.backward()
    return gradients, [weight.grad for weight in model.parameters()]


@offloaded(1.5)
def test_optimizer_in_backward_after_an_evaluation(place):
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = place(mlp())
    with torch.no_grad():
        model(rows())
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01})
    model(rows()).sum().backward()
    return model.state_dict()


@offloaded(1.5)
def test_own_gradient_buffers_after_an_evaluation(place):
    model = place(mlp())
    with torch.no_grad():
        model(rows())
    buffers = [torch.zeros_like(weight) for weight in model.parameters()]
    for weight, buffer in zip(model.parameters(), buffers, strict=True):
        weight.grad = buffer
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(3):
        torch._foreach_zero_(buffers)
        model(rows(seed=step)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@offloaded()
def test_list_kept_in_the_state(place):
    model = place(mlp())
    train(model, optimizer := torch.optim.Adam(model.parameters(), 0.01), 1)
    for weight in model.parameters():
        optimizer.state[weight]["snapshots"] = [weight.detach().clone()]
    train(model, optimizer, 1)
    return [optimizer.state[weight]["snapshots"] for weight in model.parameters()]


@offloaded()
def test_shallow_copy_moved(place):
    twin = copy.copy(model := place(mlp()))
    twin.forward = model[0].forward
    return twin.to("cuda")(rows())


@offloaded()
def test_graphed_callable(place):
    return torch.cuda.make_graphed_callables(place(mlp()), (rows(),))(rows())


@offloaded()
def test_average_resumed(place):
    model = place(mlp())
    torch.save([weight.detach().clone() for weight in model.parameters()], file := io.BytesIO())
    average = torch.load(io.BytesIO(file.getvalue()))
    return [
        mean.lerp_(weight.detach(), 0.1) for mean, weight in zip(average, model.parameters(), strict=True)
    ]


@offloaded()
def test_parameter_made_as_quantizers_do(place):
    return [
        torch.Tensor._make_subclass(nn.Parameter, weight.data, False) for weight in place(mlp()).parameters()
    ]


@offloaded()
def test_parametrization_removed_after_a_call(place):
    model = place(mlp())
    layer = nn.utils.parametrizations.spectral_norm(model[1][0])
    train(model, torch.optim.Adam(model.parameters(), 0.01))
    output = model(rows())
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    return output, layer.weight


@pytest.mark.parametrize("options", [{}, {"max_pinned_bytes": 0}])
def test_a_compiled_model_notices_that_its_weights_have_left(options):
    torch.compiler.reset()
    model, inputs = fxpasses.offload(mlp().requires_grad_(False), 2 * nbytes(mlp())), []

    def backend(graph, example_inputs):
        inputs.append(sum(getattr(each, "is_offloaded", False) for each in example_inputs))
        return graph

    compiled = torch.compile(model, backend=backend)
    expected = [compiled(rows()) for _ in range(2)][-1]
    fxpasses.offload(model, nbytes(model) // 2, **options)
    assert torch.equal(compiled(rows()), expected)
    assert inputs[0] == 0 and inputs[-1] > 0


@offloaded(1.5)
def test_a_weight_moves_between_forward_and_backward_under_a_view(place):
    model = place(mlp())
    storage = model[0][0].weight.untyped_storage()._cdata
    loss = model(rows()).square().sum()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    view = model[0][0].weight.detach()[:2]
    loss.backward(), optimizer.step(), train(model, optimizer)
    return view, model.state_dict(), model[0][0].weight.untyped_storage()._cdata == storage


# 3. An address that the program may hold stays valid.


@torch.no_grad()
def _captured(model):
    x, graph = rows(), torch.cuda.CUDAGraph()
    model(x), model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    return lambda: (graph.replay(), x, y)[2]


@offloaded(1.5)
def test_graph_replayed_after_training(place):
    """Rollouts from a graph, between updates."""
    model = place(mlp())
    replay = _captured(model)
    train(model, torch.optim.Adam(model.parameters(), 0.01))
    return replay()


ROUTES = {
    "data_ptr": lambda weight: native.over(weight.data_ptr(), weight.nbytes, weight),
    "pybind": lambda weight: native.writable(weight),
    "to_dlpack": lambda weight: torch.from_dlpack(to_dlpack(weight.detach())),
}


@pytest.mark.parametrize("share", [0.6, 1.5])
@pytest.mark.parametrize("route", ROUTES)
def test_arrays_kept_over_training(route, share):
    @offloaded(share)
    def program(place):
        model = place(mlp())
        arrays = [ROUTES[route](weight) for weight in model.parameters()]
        train(model, torch.optim.Adam(model.parameters(), 0.01))
        return [array.clone() for array in arrays]

    program()


@offloaded(1.5)
def test_an_array_of_new_data_is_kept_too(place):
    model = place(mlp())
    for block in model:
        block[0].weight.data = block[0].weight.data * 2
    arrays = [ROUTES["data_ptr"](block[0].weight) for block in model]
    train(model, torch.optim.Adam(model.parameters(), 0.01))
    return [array.clone() for array in arrays]


def tightened(model):
    """Gives an offloaded model that had room for all its training a budget under its size."""
    if offloader_of(model):
        # The second model has weights in host memory even if none of the first can move.
        fxpasses.offload(model, nbytes(model) // 2), fxpasses.offload(mlp(), nbytes(model) // 2)


@offloaded(12)
def test_arrays_of_gradients_kept_while_the_budget_shrinks(place):
    model = place(mlp())
    model(rows()).square().sum().backward()
    arrays = [native.writable(weight.grad) for weight in model.parameters()]
    tightened(model)
    model(rows()).square().sum().backward()
    return [array.clone() for array in arrays]


@offloaded(12)
def test_arrays_of_state_kept_while_the_budget_shrinks(place):
    model = place(mlp())
    train(model, optimizer := torch.optim.Adam(model.parameters(), 0.01))
    arrays = [native.writable(state["exp_avg"]) for state in optimizer.state.values()]
    tightened(model), train(model, optimizer)
    return [array.clone() for array in arrays]


@offloaded(12)
def test_step_replayed_after_the_budget_has_shrunk(place):
    model, x, graph = place(mlp()), rows(), torch.cuda.CUDAGraph()
    train(model, optimizer := torch.optim.Adam(model.parameters(), 0.01, capturable=True))
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(x).square().sum().backward(), optimizer.step()
    graph.replay(), tightened(model)
    train(model, optimizer), graph.replay()
    return model(x)


def test_the_report_says_what_cannot_move_and_a_dropped_graph_lets_go():
    model = fxpasses.offload(mlp(), nbytes(mlp()) * 3 // 2)
    model[0][0].weight.data_ptr()
    replay = _captured(model)
    train(model, torch.optim.Adam(model.parameters()))
    reasons = {each.name: each.reason for each in fxpasses.placement(model).weights}
    assert "given out" in reasons["0.0.weight"] and "a CUDA graph has its address" in reasons["1.0.weight"]
    del replay
    assert [each.place for each in fxpasses.placement(model).weights[:1]] == ["gpu"]
    assert any(each.place == "pinned" for each in fxpasses.placement(model).weights)


@pytest.mark.parametrize("write", ["load_state_dict", "an optimizer"])
def test_torchs_own_writes_to_a_plain_weight_keep_no_address(write):
    model = fxpasses.offload(mlp(), 20 * nbytes(mlp()))
    model.load_state_dict(mlp().state_dict()) if write == "load_state_dict" else train(
        model, torch.optim.SGD(model.parameters())
    )
    assert fxpasses.placement(fxpasses.offload(model, nbytes(model) // 2)).resident_bytes < nbytes(model) // 2


# 4. A copy is used only while we can show that it is current.


@offloaded(1.6)
@torch.no_grad()
def test_retained_upload_written_through_to_dlpack(place):
    model, _ = place([mlp(), mlp()])
    model(rows()), model(rows()), model(rows())
    for block in model:
        torch.from_dlpack(to_dlpack(block[0].weight.detach())).mul_(0.5)
    return model(rows())


class _Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacks = nn.ParameterList(torch.randn(8, 64, 64) / 8 for _ in range(2))

    def forward(self, x):
        for stack in self.stacks:
            x = torch.bmm(stack[torch.tensor([1, 1, 2, 1], device="cuda")], x[..., None])[..., 0].tanh()
        return x


@offloaded()
@torch.no_grad()
def test_pybind_writes_cached_experts(place):
    model = place(_Experts())
    model(rows()), model(rows()), native.halve(model.stacks[0])
    return model(rows())


@offloaded()
@torch.no_grad()
def test_pybind_writes_in_a_call(place):
    model = place(mlp())
    for block in model:
        block[0].register_forward_pre_hook(
            lambda layer, _: (torch.cuda._sleep(10_000_000), native.halve(layer.weight))[1]
        )
    return model(rows())


@offloaded()
@torch.no_grad()
def test_pybind_writes_experts_between_two_replays(place):
    model, x, graph = place(_Experts()), rows(), torch.cuda.CUDAGraph()
    ids = torch.tensor([1, 1, 2, 1], device="cuda")
    model.stacks[0][ids]
    with torch.cuda.graph(graph):
        y = model.stacks[0][ids] @ x[0]
    graph.replay(), native.halve(model.stacks[0]), graph.replay()
    return y


@torch.no_grad()
def test_graph_captured_before_offload():
    model, x, graph = mlp().cuda(), rows(), torch.cuda.CUDAGraph()
    expected = model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    with pytest.warns(fxpasses.WeightBudgetWarning, match="stay on the GPU"):
        fxpasses.offload(model, nbytes(model) // 2)
    in_any_freed_memory = [torch.ones(64, 64, device="cuda") for _ in range(20)]
    graph.replay()
    assert torch.equal(y, expected)

    del graph, y, in_any_freed_memory
    fxpasses.offload(other := mlp().cuda(), nbytes(other) // 2)
    assert fxpasses.placement(other).resident_bytes <= nbytes(other) // 2


class _WithATable(torch.optim.Optimizer):
    """Keeps its state's addresses, as fused optimizers of other libraries do."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.table = {}

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight not in self.table:
                self.state[weight]["sum"] = torch.zeros(weight.shape, device="cuda")
                self.table[weight] = native.writable(self.state[weight]["sum"])
            weight.sub_(self.table[weight].add_(weight.grad), alpha=0.01)


@offloaded(12)
def test_an_unknown_optimizers_table_from_when_training_fitted(place):
    model = place(mlp(4))
    train(model, optimizer := _WithATable(model.parameters()))
    model.append(mlp(60).requires_grad_(False).cuda())
    train(model, optimizer)
    sums = [state["sum"] for state in optimizer.state.values()]
    assert not (offloader_of(model) and any(block_of(each).can_move for each in sums))
    return model.state_dict(), sums


# 5. When values and memory conflict, values win. Native code never gets an address that it cannot use.

UNREACHABLE = pytest.mark.parametrize("options", [{"compress": True}, {"max_pinned_bytes": 0}], ids=str)


@has_the_hook
@UNREACHABLE
def test_pybind_reads_a_weight_with_no_address_in_a_call(options):
    @offloaded(0.5, **options)
    @torch.no_grad()
    def program(place):
        model = mlp().bfloat16()
        for block in model:
            block[0].forward = lambda x, layer=block[0]: x @ native.writable(layer.weight).T
        return place(model)(rows().bfloat16())

    program()


@UNREACHABLE
def test_a_request_that_cannot_be_served_raises(options):
    model = fxpasses.offload(mlp().bfloat16(), 40_000, **options)
    with pytest.raises(RuntimeError, match=r"offloaded|COW"):
        native.read_only(model[0][0].weight)
    with (
        model[0].register_forward_pre_hook(lambda block, _: native.read_only(block[0].weight)),
        pytest.raises(RuntimeError, match="no address that native code could use"),
    ):
        model(rows().bfloat16())
    expected = model[0][0].weight.cpu()
    model[0][0].weight.data_ptr()
    assert torch.equal(native.read_only(model[0][0].weight).cpu(), expected)


@traces
@offloaded(0.5, compress=True)
def test_traced_compressed_model_saved(place):
    traced = torch.jit.trace(place(mlp().bfloat16()), rows().bfloat16(), check_trace=False)
    return torch.jit.load(io.BytesIO(traced.save_to_buffer()), map_location="cpu").state_dict()


def test_on_a_torch_with_other_structs_nothing_moves_and_all_is_right(monkeypatch):
    monkeypatch.setattr(torch_structs, "_layout", lambda: None)
    for program in (test_gradient_averaged_on_a_side_stream, test_clipped_gradient_through_to_dlpack):
        program()


# Threads and streams.


@torch.no_grad()
def test_models_are_collected_while_another_reads_from_disk():
    dropped = [fxpasses.offload(mlp(2), "20KiB") for _ in range(20)]
    pinned = device_of(torch.device("cuda", 0)).runtime.host.slabs.nbytes
    model, x = fxpasses.offload(mlp(24, 256), "600KiB", max_pinned_bytes=pinned + 2**22), rows(256)
    expected, thresholds = model(x), gc.get_threshold()
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        while dropped:
            gc.collect(0), gc.set_threshold(37 * len(dropped))
            (cycle := [dropped.pop()]).append(cycle)
            del cycle
            assert torch.equal(model(x), expected)
    finally:
        gc.set_threshold(*thresholds), faulthandler.cancel_dump_traceback_later()


def test_second_model_loaded_beside_a_thread():
    first, errors, stop = fxpasses.offload(mlp()), [], threading.Event()

    def serve():
        while not stop.is_set():
            try:
                tuple(index for index in range(50))
            except SystemError as error:
                errors.append(error)

    (thread := threading.Thread(target=serve)).start()
    others = [fxpasses.offload(mlp(1)) for _ in range(5)]
    stop.set(), thread.join()
    assert not errors and all(weight.is_cuda for model in (first, *others) for weight in model.parameters())


@offloaded(0.85)
@torch.no_grad()
def test_cache_emptied_after_two_streams(place):
    """Unlike cudaFree, unmapping a segment does not wait for the kernels that read it."""
    torch.cuda.empty_cache(), torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        model, x, results = place(mlp(6, 1024)), rows(1024), []
        torch.cuda.synchronize()
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                results.append(model(x))
        torch.cuda.empty_cache(), torch.cuda.synchronize()
        return [result.cpu() for result in results]
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


@pytest.mark.parametrize("is_training", [False, True])
def test_an_interrupt_at_any_switch_of_streams_leaves_the_current_one_as_it_was(is_training, monkeypatch):
    model, x, set_stream = fxpasses.offload(mlp(3), 40_000), rows(), torch.accelerator.set_stream
    optimizer, switches = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9), []

    def step():
        train(model, optimizer, 1) if is_training else model(x)

    def interrupted(stream):
        switches.append(stream)
        if len(switches) == moment // 2 and moment % 2:
            raise KeyboardInterrupt
        set_stream(stream)
        if len(switches) == moment // 2:
            raise KeyboardInterrupt

    expected, moment = (step(), model(x))[1], 0
    monkeypatch.setattr(torch.accelerator, "set_stream", interrupted)
    step()
    for moment in range(2, 2 * len(switches), 3):  # noqa: B007
        switches.clear()
        with pytest.raises(KeyboardInterrupt):
            step()
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
    moment = 0
    assert torch.equal(model(x), expected)


# Limits and growth.


@torch.no_grad()
def test_budget_after_merge_and_unload():
    peft = pytest.importorskip("peft")

    mlp(1).cuda()(rows())
    before, model = allocated(), llama(hidden_size=128, intermediate_size=256, num_hidden_layers=8)
    budget, config = nbytes(model) // 5, peft.LoraConfig(r=2, target_modules="all-linear")
    model = fxpasses.offload(peft.get_peft_model(model, config), budget).merge_and_unload()
    gc.collect(), model.half()(tokens())
    assert allocated() - before <= 1.1 * budget, f"{allocated() - before:,} bytes for a budget of {budget:,}"


@torch.no_grad()
def test_budget_after_pruning():
    """And after the older `weight_norm`: each keeps its computed weight as an attribute."""
    from torch.nn.utils import prune

    mlp(1, 256).cuda()(rows(256))
    before, model = allocated(), mlp(24, 256)
    for block in fxpasses.offload(model, budget := nbytes(model) // 5):
        prune.l1_unstructured(block[0], "weight", 0.5)
    model(rows(256))
    assert allocated() - before <= 1.1 * budget, f"{allocated() - before:,} bytes for a budget of {budget:,}"


@torch.no_grad()
def test_a_backbone_keeps_its_limits():
    mlp(1).cuda()(rows())
    before, model = allocated(), llama(hidden_size=128, intermediate_size=256, num_hidden_layers=8)
    backbone = fxpasses.offload(model, budget := nbytes(model) // 5).model
    del model
    gc.collect(), backbone.double()(tokens())
    assert allocated() - before <= 1.1 * budget and fxpasses.placement(backbone).max_weight_bytes == budget


def test_pinned_memory_with_lengths_that_vary():
    """A cast of a table's first rows, as of rotary embeddings."""
    model, slabs = mlp(4), device_of(torch.device("cuda", 0)).runtime.host.slabs
    model.register_buffer("cos", torch.randn(1024, 64))
    optimizer, before = torch.optim.SGD(fxpasses.offload(model, 300_000).parameters(), 0.01), slabs.nbytes
    for length in range(600, 750, 3):
        x = torch.ones(length, 64, device="cuda")
        for block in model:
            x = block(x) * model.cos[:length].to(torch.bfloat16)
        x.sum().backward(), optimizer.step(), optimizer.zero_grad()
    assert (grown := slabs.nbytes - before) < 10 * nbytes(model), (
        f"{grown:,} more are pinned, for a model of {nbytes(model):,}"
    )
