"""A graph that runs in chunks has the values and the gradients of the whole, and a lower peak."""

import functools

import pytest
import torch
import torch.nn.functional as F
from against_stock import allocated, llama
from offloaded_models import uploaded_by
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses.analysis.chunks.schedule import Loop
from fxpasses.passes import ChunkActivations
from fxpasses.runtime.chunks import Run
from fxpasses.testing import capture, op_names

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_runtime")]
ROWS, WIDTH, WIDE = 300, 16, 128


@pytest.fixture
def chunks(monkeypatch):
    """Lists the loop and the rows of each chunk that runs."""
    seen, run = [], Run._chunk
    monkeypatch.setattr(Run, "_chunk", lambda *args: (seen.append(args[1:4]), run(*args))[1])
    return seen


def mlp(x, up, down):
    return x + F.silu(F.rms_norm(x, [WIDTH]) @ up) @ down


def attention(x, up, down, **options):
    query, key, value = (x @ up)[..., : 3 * 32].unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).half()
    result = F.scaled_dot_product_attention(query, key, value, **options)
    return mlp(result.transpose(1, 2).sum(2).float(), up, down)


def masked(x, up, down):
    positions = torch.arange(x.shape[1], device="cuda")
    return attention(x, up, down, attn_mask=(positions[:, None] - positions).abs() < 50)


PROGRAMS = {
    "mlp": mlp,
    "attention": attention,
    "causal": lambda *inputs: attention(*inputs, is_causal=True),
    "masked": masked,
    "scores": lambda x, up, down: (x @ x.mT / 9).softmax(-1) @ x,
    "a sum over rows": lambda x, up, down: (x @ up).sin().flatten(0, 1).T @ (x @ up).flatten(0, 1) @ down,
    "a mean over rows": lambda x, up, down: mlp(x - mlp(x, up, down).mean(1, keepdim=True), up, down),
    "a scan over rows": lambda x, up, down: mlp(mlp(x, up, down).cumsum(1) / 99, up, down),
    "a shift of rows": lambda x, up, down: mlp(mlp(x, up, down).roll(1, 1) + x.flip(1), up, down),
    "a write": lambda x, up, down: mlp(mlp(x, up, down), up, down) + x.mul_(2),
    "views of a result": lambda x, up, down: ((y := mlp(x, up, down))[:, -1], y.mT),
}


def inputs_for(batch, rows=ROWS, requires_grad=False):
    torch.manual_seed(0)
    sizes = (batch, rows, WIDTH), (WIDTH, WIDE), (WIDE, WIDTH)
    return [(torch.randn(size, device="cuda") / 4).requires_grad_(requires_grad) for size in sizes]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_captured_graph_keeps_its_values(name, batch, chunks):
    module = capture(PROGRAMS[name], *inputs_for(batch), stage="post_grad")
    inputs = [(torch.randn(node.meta["val"].shape, device="cuda") / 4) for node in module.graph.find_nodes(op="placeholder")]
    wanted = module(*(copies := [each.clone() for each in inputs]))
    assert ChunkActivations(2**16)(module)[-1].applied and not ChunkActivations(2**16)(module)
    torch.testing.assert_close([*module(*inputs), *inputs], [*wanted, *copies], rtol=2e-3, atol=2e-3, check_stride=True)
    assert len(chunks) > 2


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x, up, down: F.dropout(x @ up) @ down, "random numbers"),
        (lambda x, up, down: (x @ up).sin(), "no stretch"),
        (lambda x, up, down: (x @ up).flatten().cumsum(0).sum(), "no stretch"),
        (lambda x, up, down: mlp(x, up, down).cpu(), "copies"),
    ],
)
def test_what_it_cannot_help_is_declined(program, reason):
    module = capture(program, *inputs_for(1), stage="post_grad")
    (remark,) = ChunkActivations(2**16)(module)
    assert not remark.applied and reason in remark.message


def test_a_graph_that_fits_is_left_alone():
    before = op_names(module := capture(mlp, *inputs_for(1), stage="post_grad"))
    assert not ChunkActivations()(module) and op_names(module) == before


@pytest.mark.parametrize("name", ["mlp", "causal", "masked"])
def test_one_compile_serves_every_length_forward_and_backward(name, chunks):
    torch.compiler.reset()
    options = {"fxpasses.max_activation_bytes": 2**17, "fxpasses.pipeline": ChunkActivations()}
    program = functools.partial(checkpoint, PROGRAMS[name], use_reentrant=False) if name != "mlp" else mlp
    compiled = torch.compile(program, backend="fxpasses", dynamic=True, options=options)
    for rows in (9, ROWS + 1, 11):
        inputs, stance = inputs_for(2, rows, requires_grad=True), "default" if rows == 9 else "fail_on_recompile"
        chunks.clear()
        with torch.compiler.set_stance(stance):
            results = [each(*inputs) for each in (compiled, PROGRAMS[name])]
        gradients = [torch.autograd.grad(each.square().mean(), inputs) for each in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-2, atol=2e-3)
        assert bool(chunks) == (rows > ROWS)


def test_it_runs_alone_in_inductors_hook_and_from_the_cache(chunks):
    inputs = inputs_for(1, 4096)
    for _ in range(2):
        torch.compiler.reset(), chunks.clear()
        with torch._inductor.config.patch(post_grad_custom_post_pass=ChunkActivations(2**20)):  # noqa: TID251
            compiled, wanted = torch.compile(mlp), mlp(*inputs)
            compiled(*inputs)
            before, _ = allocated(), torch.cuda.reset_peak_memory_stats()
            result = compiled(*inputs)
        peak, _ = torch.cuda.max_memory_allocated() - before - result.nbytes, torch.cuda.reset_peak_memory_stats()
        # cuBLAS takes its workspace anew for each matmul.
        inputs[1] @ inputs[2]
        assert chunks and peak <= 2**20 + torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.testing.assert_close(result, wanted)


@torch.no_grad()
def test_an_offloaded_weight_is_uploaded_once_for_all_the_chunks(chunks):
    torch.compiler.reset()
    model = llama(hidden_size=64, intermediate_size=256, num_key_value_heads=1).half()
    ids, size = torch.randint(128, (1, 400), device="cuda"), sum(each.nbytes for each in model.parameters())
    wanted = model.cuda()(ids).logits
    for layer in fxpasses.offload(model.cpu(), size * 2 // 3).model.layers:
        layer.compile(backend="fxpasses", options={"fxpasses.max_activation_bytes": 2**18})
    torch.testing.assert_close(model(ids).logits, wanted, rtol=0.05, atol=0.05)
    assert uploaded_by(lambda: model(ids)) <= 1.2 * size and len(chunks) > 32
    assert all(isinstance(loop, Loop) for loop, *_ in chunks)
