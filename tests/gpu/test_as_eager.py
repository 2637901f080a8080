"""Programs that stock Inductor gets wrong or cannot compile, and that must give eager's values."""

import numpy as np
import pytest
import torch
from against_stock import against, rows
from torch import nn

import fxpasses

pytestmark = pytest.mark.gpu


def registered(function):
    compiled = torch.compile(function)

    def call(*args):
        with fxpasses.register():
            return compiled(*args)

    return call


WAYS = {
    "backend": lambda function: torch.compile(function, backend="fxpasses", fullgraph=True),
    "register": registered,
}


def as_eager(program, way="backend"):
    torch.compiler.reset()
    against(lambda function: function, WAYS[way])(program)()


def write_to_the_result(host, values):
    host.pin_memory().copy_(values)
    return values + 1


def write_to_the_source(host, values):
    pinned = host[1:].pin_memory()
    host.add_(1)
    return pinned.cuda() + values[1:]


def return_the_result(host, values):
    return host.pin_memory()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("step", [write_to_the_result, write_to_the_source, return_the_result])
def test_pin_memory_gives_a_pinned_tensor_itself_and_a_copy_of_any_other(step, way):
    def program(compile):
        hosts, run = [torch.zeros(4, 64), torch.zeros(4, 64).pin_memory()], compile(step)
        return [run(host, rows()).add_(1) for host in hosts], hosts

    as_eager(program, way)


@torch.library.custom_op("as_eager::add", mutates_args=["target"])
def add(target: torch.Tensor, other: torch.Tensor) -> None:
    target.add_(other.clone())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "step", [lambda x: add(x[1:3], x[:2] * 2), lambda x: add(x[1:3], x[:2])], ids=["apart", "shared"]
)
def test_a_custom_op_writes_to_a_slice_of_an_input_with_an_offset(step, way):
    def program(compile):
        base, run = torch.arange(9.0, device="cuda"), compile(lambda x: (step(x), x * 2)[1])
        return run(base[2:8]), run(base[3:]), base

    as_eager(program, way)


def test_arguments_may_come_to_share_memory_or_cease_to():
    def step(a, b):
        a.add_(1)
        return b * 2

    def program(compile):
        x, y, run = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda"), compile(step)
        pairs = [(x[:4], y[:4]), (x[:4], x[2:6]), (x[:4], x[4:]), (x[:3], x[1:4]), (x[:3], y[:3])]
        return [run(*pair) for pair in pairs], x

    as_eager(program)


def test_a_buffer_is_refilled_before_backward():
    def program(compile):
        score = compile(lambda query, keys: (query @ keys.to("cuda")).sin().sum())
        query, buffer, loss = rows(16).requires_grad_(), np.zeros((16, 16), "float32"), 0
        for seed in range(3):
            buffer[:] = np.random.default_rng(seed).normal(size=buffer.shape)
            loss = loss + score(query, torch.from_numpy(buffer))
        loss.backward()
        return query.grad

    as_eager(program)


def test_a_weight_that_is_uploaded_again_gives_its_gradient_or_a_clear_error():
    def step(x):
        return (x @ weight.to("cuda", non_blocking=True)).sin().sum()

    weight, x = nn.Parameter(torch.randn(64, 64).pin_memory()), rows().requires_grad_()
    compiled = torch.compile(step, backend="fxpasses", options={"fxpasses.max_activation_bytes": 4096})
    torch.testing.assert_close(
        *(torch.autograd.grad(run(x), [x, weight]) for run in (compiled, step)), rtol=1e-3, atol=1e-3
    )
    loss = compiled(x)
    torch.cuda.synchronize()
    weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="has changed between forward and backward"):
        loss.backward()
