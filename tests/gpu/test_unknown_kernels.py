"""A kernel that we do not know gets an upload, and a write that its schema hides is not lost."""

import pytest
import torch
import triton
import triton.language as tl
from offloaded_models import layers, resident_and_offloaded

import fxpasses

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
WIDTH = 256


@torch.library.custom_op("unknown_kernels::multiply", mutates_args=())
def multiply(x: torch.Tensor, weight: torch.Tensor, writes: bool) -> torch.Tensor:
    if writes:
        weight.data[3].add_(1)
    return x @ weight


@triton.jit
def _first_row(weight, result, WRITES: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.load(weight + tl.arange(0, WIDTH))
    tl.store(result + tl.arange(0, WIDTH), row)
    if WRITES:
        tl.store(weight + tl.arange(0, WIDTH), row + 1)


def first_row(x, weight, writes):
    _first_row[(1,)](weight, result := torch.empty_like(x[0]), writes, WIDTH)
    return x + result


@pytest.mark.parametrize("max_pinned_bytes", [None, 0], ids=["pinned", "disk"])
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("kernel", [multiply, first_row], ids=["op", "triton"])
def test_it_reads_an_upload_and_its_writes_arrive(kernel, writes, max_pinned_bytes):
    resident, model = resident_and_offloaded(layers(6, WIDTH), max_pinned_bytes=max_pinned_bytes)
    x = torch.randn(2, WIDTH, device="cuda")

    def run(each):
        return [kernel(x, block[0].weight, writes) for _ in range(3) for block in each], each(x)

    torch.testing.assert_close(run(model), run(resident), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), resident.state_dict(), rtol=0, atol=0)
    report = fxpasses.placement(model)
    # An op's very first call shows whether it keeps its operands.
    assert sum(sum(counts.values()) for counts in report.reads_in_place.values()) <= 1
    assert not [each for each in report.weights if "cannot move" in each.reason]


@torch.library.custom_op("unknown_kernels::multiply_integers", mutates_args=())
def multiply_integers(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    weight.data[3].add_(1)
    return x @ weight.float() / 64


multiply_integers.register_fake(lambda x, weight: torch.empty_like(x))


class Quantized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), False)

    def forward(self, x):
        return multiply_integers(x, self.weight)


@pytest.mark.parametrize(
    ("backend", "max_pinned_bytes"), [("fxpasses", None), ("fxpasses", 0), ("inductor", None)]
)
def test_a_compiled_graph_keeps_its_writes_to_a_quantized_matrix(backend, max_pinned_bytes):
    model = torch.nn.Sequential(*(Quantized() for _ in range(6)))
    resident, model = resident_and_offloaded(model, max_pinned_bytes=max_pinned_bytes)
    x, compiled = torch.randn(2, WIDTH, device="cuda"), torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), resident(x), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), resident.state_dict(), rtol=0, atol=0)
    assert backend == "inductor" or not fxpasses.placement(model).reads_in_place
