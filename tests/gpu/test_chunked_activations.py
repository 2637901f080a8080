"""A graph that runs in chunks has the values and the gradients of the whole, and a lower peak."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from against_stock import allocated, llama
from offloaded_models import uploaded_by
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses.analysis.chunks.axes import cuts_for
from fxpasses.analysis.chunks.program import Program
from fxpasses.analysis.chunks.schedule import Loop, Schedule
from fxpasses.passes import ChunkActivations
from fxpasses.runtime.chunks import Run
from fxpasses.runtime.device import device_of
from fxpasses.runtime.other_ways import _Chooser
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
    "bits": lambda x, up, down: ((x @ up).view(torch.int32) & 0x7FFFFFFF).view(torch.float32) @ down,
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
    inputs = [
        (torch.randn(node.meta["val"].shape, device="cuda") / 4)
        for node in module.graph.find_nodes(op="placeholder")
    ]
    wanted = module(*(copies := [each.clone() for each in inputs]))
    assert ChunkActivations(2**16)(module)[-1].applied and not ChunkActivations(2**16)(module)
    torch.testing.assert_close(
        [*module(*inputs), *inputs], [*wanted, *copies], rtol=2e-3, atol=2e-3, check_stride=True
    )
    assert len(chunks) > 2


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (
            lambda x, up, down: (x @ up * torch.randint(2, (ROWS, WIDE), device="cuda")) @ down,
            "random numbers",
        ),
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
        inputs, stance = (
            inputs_for(2, rows, requires_grad=True),
            "default" if rows == 9 else "fail_on_recompile",
        )
        chunks.clear()
        with torch.compiler.set_stance(stance):
            results = [each(*inputs) for each in (compiled, PROGRAMS[name])]
        gradients = [torch.autograd.grad(each.square().mean(), inputs) for each in results]
        torch.testing.assert_close(
            (results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-2, atol=2e-3
        )
        assert bool(chunks) == (rows > ROWS)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_and_noise_are_stocks_whichever_direction_runs_in_chunks(
    is_checkpointed, chunks, monkeypatch
):
    def noisy(x, up, down):
        x = x + (x @ up.repeat(1, 8)).detach().amax(2, keepdim=True)  # not saved, so chunks pay in forward
        hidden = F.dropout((x + torch.randn(x.shape, device="cuda")) @ up, 0.3)
        return (F.dropout(hidden.flatten(0, 1).sin(), 0.5) @ down).tanh()

    def step(chunked):
        """Runs only these directions in chunks."""
        inputs, found = inputs_for(2, requires_grad=True), []
        for direction in ("forward", "backward"):
            chunks.clear()
            with monkeypatch.context() as patch:
                direction in chunked or patch.setattr(_Chooser, "_share_of_the_room", lambda *args: 0)
                found += torch.autograd.grad(found[0].sum(), inputs) if found else [compiled(*inputs)]
            assert bool(chunks) == (direction in chunked)
        return found, torch.rand(2, device="cuda")

    program, steps = (
        functools.partial(checkpoint, noisy, use_reentrant=False) if is_checkpointed else noisy,
        [],
    )
    options = {"fxpasses.max_activation_bytes": 2**17, "fxpasses.pipeline": ChunkActivations()}
    for chunked in ([], ["forward"], ["backward"]):
        # A checkpoint's generators belong to its graph, and manual_seed does not reach them.
        torch.compiler.reset()
        compiled = torch.compile(program, backend="fxpasses", options=options)
        steps.append(step(chunked))
        torch.testing.assert_close(steps[-1], steps[0], rtol=1e-3, atol=1e-3)


def test_it_runs_alone_in_inductors_hook_and_from_the_cache(chunks):
    inputs = inputs_for(1, 4096)
    for _ in range(2):
        torch.compiler.reset(), chunks.clear()
        with torch._inductor.config.patch(post_grad_custom_post_pass=ChunkActivations(2**20)):
            compiled, wanted = torch.compile(mlp), mlp(*inputs)
            compiled(*inputs)
            before, _ = allocated(), torch.cuda.reset_peak_memory_stats()
            result = compiled(*inputs)
        peak, _ = (
            torch.cuda.max_memory_allocated() - before - result.nbytes,
            torch.cuda.reset_peak_memory_stats(),
        )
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


def random_program(seed):
    """Mixes ops that keep rows apart with ones that do not, on tensors with two sizes alike."""
    draw = random.Random(seed)
    steps = [
        lambda x, y, w: (x @ w).tanh(),
        lambda x, y, w: x * y.sigmoid(),
        lambda x, y, w: x.mT,
        lambda x, y, w: x @ y.mT / 8,
        lambda x, y, w: x.softmax(dim % 3),
        lambda x, y, w: x - y.sum(dim % 3, keepdim=True) / 32,
        lambda x, y, w: x.cumsum(dim % 3) / 8,
        lambda x, y, w: torch.cat([x, y], dim % 3).narrow(dim % 3, 1, x.shape[dim % 3]),
        lambda x, y, w: x.reshape(4, -1, 4).sin().reshape(x.shape),
        lambda x, y, w: x + y.select(dim % 3, 1).unsqueeze(1).sum(0, keepdim=True)[..., :1],
        lambda x, y, w: x @ (x.flatten(0, 1).T @ y.flatten(0, 1)).tanh() / 8,
        lambda x, y, w: torch.stack(x.unflatten(2, (-1, 2)).unbind(3)[::-1], 3).flatten(2),
        lambda x, y, w: (halves := x.chunk(2, 2))[0].roll(1, 1).repeat(1, 1, 2) + halves[1].repeat(1, 1, 2),
        lambda x, y, w: (moments := torch.var_mean(y, dim % 3, keepdim=True))[0].flip(1) * x + moments[1],
        lambda x, y, w: (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
    ]
    chosen, dim = [(draw.choice(steps), draw.random()) for _ in range(10)], draw.randrange(3)

    def program(x, w):
        values = [x]
        for step, place in chosen:
            values.append(step(values[-1], values[int(place * len(values))], w))
        return values[-1], values[5].sum(1)

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("FXPASSES_FUZZ_CHUNKS", 32))))
def test_each_schedule_of_a_random_program_gives_its_values(seed, monkeypatch):
    def anywhere(schedule, most_weight_bytes):
        return set(random.Random(seed).sample(range(len(schedule.program.calls) - 1), seed % 3 * 3))

    monkeypatch.setattr(Schedule, "_barriers", anywhere)
    torch.manual_seed(seed)
    inputs = [torch.randn(size, device="cuda") / 4 for size in [(2, 24, 24), (24, 24)]]
    module = capture(random_program(seed), *inputs, stage="post_grad")
    inputs = inputs[: len(module.graph.find_nodes(op="placeholder"))]
    for row_count in (2, 24, 48):
        program = Program(module.graph).at({})
        schedule = Schedule(program, cuts_for(program.calls, {row_count}), 0)
        results = Run(schedule, device_of(inputs[0].device), None, is_inference=True)(list(inputs))
        torch.testing.assert_close(results, list(module(*inputs)), rtol=1e-3, atol=1e-3)


def test_the_peak_is_a_formula_that_adds_no_guard_and_explain_draws_it():
    module = capture(mlp, *inputs_for(1), stage="post_grad", dynamic=True)
    rows = next(
        each.meta["val"] for each in module.graph.nodes if getattr(each.meta.get("val"), "ndim", 0) == 3
    ).shape[1]
    guards, peak = len(rows.node.shape_env.guards), fxpasses.analysis.peak_memory(module)
    sizes = {each: rows.node.shape_env.backed_var_to_val[each] for each in peak.nbytes.free_symbols}
    assert peak.nbytes.subs(sizes) == peak.example_bytes == ROWS * (WIDE + WIDTH) * 4
    assert peak.nbytes.subs(sizes | {rows.node.expr: 10 * ROWS}) == 10 * peak.example_bytes
    assert len(rows.node.shape_env.guards) == guards and "@ up" in peak.tensors[0].line.code
    report = fxpasses.explain(mlp, *inputs_for(1), options={"fxpasses.max_activation_bytes": 2**16})
    assert "in chunks" in report.memory.svg and report.memory.inline in report._repr_html_()


def test_the_peak_counts_what_kernels_of_torchs_own_read_and_write():
    def experts(x, weights, ends):
        return torch._grouped_mm(x.sin(), weights, ends).cos().sum()

    x, weights = (torch.ones(size, device="cuda").bfloat16() for size in [(ROWS, WIDTH), (2, WIDE, WIDTH)])
    ends = torch.tensor([100, ROWS], dtype=torch.int32, device="cuda")
    module = capture(experts, x, weights.mT, ends, stage="post_grad")
    assert fxpasses.analysis.peak_memory(module).example_bytes == ROWS * (WIDTH + WIDE) * 2


@pytest.mark.slow
@pytest.mark.download
@torch.no_grad()
def test_a_pretrained_model_takes_a_prompt_that_does_not_fit_whole(chunks):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2, dtype=torch.float32
    ).cuda()
    ids = torch.randint(9999, (64, 48), device="cuda")
    wanted = model(ids, use_cache=False).last_hidden_state.cpu()
    torch.compiler.reset(), allocated(), torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 84 * 2**20) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(torch.OutOfMemoryError):
            model(ids, use_cache=False)
        for layer in model.layers:
            layer.compile(backend="fxpasses")
        torch.testing.assert_close(
            model(ids, use_cache=False).last_hidden_state.cpu(), wanted, rtol=1e-3, atol=1e-3
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert chunks


def test_the_limit_bounds_the_peak_of_a_forward_over_host_tensors():
    def forward(x, weights):
        for weight in weights:
            x = (x @ weight.to("cuda", non_blocking=True)).tanh()
        return x

    torch.compiler.reset()
    x, weights = (
        torch.ones(2, 512, device="cuda", requires_grad=True),
        [torch.randn(512, 512).pin_memory() for _ in range(16)],
    )
    options = {"fxpasses.max_activation_bytes": "2MiB", "fxpasses.always_overlap": True}
    (compiled := torch.compile(forward, backend="fxpasses", options=options))(x, weights)
    peaks = []
    for run in (lambda: x @ x.T, lambda: compiled(x, weights)):
        allocated(), torch.cuda.reset_peak_memory_stats(), run()
        peaks.append(torch.cuda.max_memory_allocated())
    # The weight that is being read comes on top of what is kept.
    assert peaks[1] - peaks[0] <= 4.1 * 2**20
