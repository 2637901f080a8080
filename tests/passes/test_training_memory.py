"""Weights that backward uploads again, and activations that wait for it on the host."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses.passes import ActivationBudgetWarning, OffloadActivations

pytestmark = pytest.mark.inductor
OVERLAPPED = {"fxpasses.always_overlap": True}
ROWS, WIDTH = 6, 8
ACTIVATION_BYTES = ROWS * WIDTH * 4


def streamed(x, weights):
    for weight in weights:
        x = nn.functional.linear(x, weight.to("cuda", torch.float32, non_blocking=True)).sin()
    return x.sum()


def resident(x, weights):
    for weight in weights:
        x = (x @ weight).sin()
    return x.sum()


def checkpointed(x, weights):
    for weight in weights:
        x = checkpoint(lambda x, weight: (x @ weight).sin() @ weight, x, weight, use_reentrant=False)
    return x.sum()


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH).cuda().requires_grad_()


def device_weights():
    return [(torch.randn(WIDTH, WIDTH) / 3).cuda().requires_grad_() for _ in range(4)]


def saved_by(run, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return run(*args), saved


def host_weights(dtype=torch.float32):
    shapes = [(64, WIDTH), (65, 64), (66, 65)]
    return [nn.Parameter(torch.randn(shape, dtype=dtype).pin_memory() / 8, False) for shape in shapes]


def uploads_in_backward(gpu, loss):
    first = len(gpu.copies)
    loss.backward()
    return [copy.nbytes for copy in gpu.copies[first:]]


# Room for the activations, and for no weight.
TIGHT = {"fxpasses.max_activation_bytes": 8000}


@pytest.mark.parametrize("options", [{}, OVERLAPPED], ids=["in-order", "overlapped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_under_a_budget_backward_uploads_each_weight_again_in_its_own_order(gpu, options, dtype):
    x, weights = batch(), host_weights(dtype)
    (expected,) = torch.autograd.grad(streamed(x, weights), x)
    loss, saved = saved_by(fxpasses.emit(streamed, x, weights, options=options | TIGHT), x, weights)
    assert not any(tensor.is_cuda and tensor.dim() and len(tensor) != ROWS for tensor in saved)
    assert uploads_in_backward(gpu, loss)[:3] == [weight.nbytes for weight in reversed(weights)]
    for weight in weights:
        weight.zero_()
    torch.testing.assert_close(x.grad, expected, rtol=1e-4, atol=1e-4)
    assert gpu.hazards == []


@pytest.mark.parametrize("options", [{}, {"fxpasses.max_activation_bytes": "1MiB"}])
def test_weights_that_fit_are_kept_and_may_change_before_backward(gpu, options):
    x, weights = batch(), host_weights()
    (expected,) = torch.autograd.grad(streamed(x, weights), x)
    loss = fxpasses.emit(streamed, x, weights, options=options)(x, weights)
    weights[0].add_(1)
    assert uploads_in_backward(gpu, loss) == []
    torch.testing.assert_close(x.grad, expected)


def test_only_the_weights_that_the_gpu_has_no_room_for_are_uploaded_again(gpu, monkeypatch):
    monkeypatch.setattr("fxpasses.passes.repeat_uploads._free_bytes", lambda device: 40_000)
    x, weights = batch(), host_weights()
    loss = fxpasses.emit(streamed, x, weights)(x, weights)
    assert uploads_in_backward(gpu, loss)[:2] == [weights[1].nbytes, weights[0].nbytes]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weight: weight.add_(1), "modified by an inplace operation"),
        (lambda weight: weight.data[3, 3].add_(1e-3), "has changed between forward and backward"),
        (lambda weight: weight.data.copy_(weight.roll(1, 0)), "has changed between forward and backward"),
    ],
)
def test_a_weight_that_changes_before_it_is_uploaded_again_raises(gpu, change, cause):
    x, weights = batch(), host_weights()
    loss = fxpasses.emit(streamed, x, weights, options=TIGHT)(x, weights)
    change(weights[1])
    with pytest.raises(RuntimeError, match=cause):
        loss.backward()
    assert x.grad is None


@pytest.mark.parametrize("options", [{}, TIGHT])
def test_a_plain_input_may_be_refilled_before_backward(gpu, options):
    x, weights = batch(), [weight.detach() for weight in host_weights()]
    (expected,) = torch.autograd.grad(streamed(x, weights), x)
    loss = fxpasses.emit(streamed, x, weights, options=options)(x, weights)
    weights[1].numpy()[:] = 0
    loss.backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize(
    "function", [lambda layer, x: layer(x.cuda()), lambda layer, x: layer.weight @ x.cuda().t()]
)
def test_the_batch_is_saved_and_may_be_filled_again(gpu, function):
    layer, x = nn.Linear(WIDTH, WIDTH).cuda(), torch.ones(ROWS, WIDTH)
    result = fxpasses.emit(function, layer, x)(layer, x)
    x.zero_()
    result.sum().backward()
    assert layer.weight.grad.unique().tolist() == [ROWS]


@pytest.mark.parametrize("options", [{}, OVERLAPPED], ids=["in-order", "overlapped"])
@pytest.mark.parametrize("function", [resident, checkpointed])
def test_saved_activations_stay_within_the_budget(gpu, function, options):
    x, weights = batch(), device_weights()
    options = options | {"fxpasses.max_activation_bytes": 2 * ACTIVATION_BYTES}
    loss, saved = saved_by(fxpasses.emit(function, x, weights, options=options), x, weights)
    inputs = {tensor.data_ptr() for tensor in (x, *weights)}
    activations = [tensor for tensor in saved if tensor.data_ptr() not in inputs]
    assert sum(tensor.is_cuda for tensor in activations) == 2 < len(activations)
    expected = torch.autograd.grad(function(x, weights), [x, *weights])
    torch.testing.assert_close(torch.autograd.grad(loss, [x, *weights]), expected)
    assert gpu.hazards == []


def test_a_budget_that_cannot_be_met_says_what_can(gpu):
    def with_a_slice(x, weights):
        return ((x @ weights[0])[:, :4] @ weights[1][:4]).sum()

    with pytest.warns(ActivationBudgetWarning, match=f"the least that can be met is {ACTIVATION_BYTES}"):
        fxpasses.emit(
            with_a_slice, batch(), device_weights(), options={"fxpasses.max_activation_bytes": "1 B"}
        )


def test_a_registration_puts_the_partitioner_back():
    with fxpasses.register([OffloadActivations("1GiB")]):
        assert torch._inductor.config.custom_partitioner_fn.uuid()
    with fxpasses.register():
        assert torch._inductor.config.custom_partitioner_fn is None


def test_an_upload_starts_no_earlier_than_hiding_it_takes(gpu):
    def long_work_then_a_weight(x, first, second):
        x = x @ first.cuda()
        for _ in range(4):
            x = x @ x
        return x @ second.cuda()

    x, weights = torch.empty(4096, 4096, device="cuda"), [torch.empty(4096, 4096) for _ in range(2)]
    module = fxpasses.testing.capture(long_work_then_a_weight, x, *weights, stage="post_grad")
    remarks = fxpasses.default_pipeline()(module)
    names = [name.partition("::")[2] for name in fxpasses.testing.op_names(module)]
    assert names[-5:] == ["start_transfer", "mm", "wait_transfer", "mm", "finish_uploads"]
    assert f"expected to hold {3 * x.nbytes:,} bytes" in remarks[-1].message
