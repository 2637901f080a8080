import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses.testing import capture
from fxpasses.tracing.torch_tracing import Traced

pytestmark = pytest.mark.inductor


def gated(x, w):
    return (x.cuda() @ w.cuda()).sigmoid()


def host_inputs(rows=4, **settings):
    return torch.randn(rows, 8, **settings), torch.randn(8, 8, **settings)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", " SM_100 "])
def test_kernels_compile_for_each_card_with_no_gpu_open(arch, tmp_path):
    program = fxpasses.emit(gated, *host_inputs(requires_grad=True), arch=arch)
    assert len(program.kernels) == 2
    for kernel, source in zip(program.kernels, (program.wrapper, program.backward), strict=True):
        assert f"{kernel.name}.run(" in source and f"def {kernel.name}(" in kernel.triton
        assert re.search(rf"\.target {arch.strip().lower()}a?\b", kernel.ptx)
        assert kernel.cubin.startswith(b"\x7fELF")
    saved = program.save(tmp_path / "new")
    assert sorted(path.suffix for path in saved) == [".cubin"] * 2 + [".ptx"] * 2 + [".py"] * 4
    assert (tmp_path / "new" / "backward.py").read_text() == program.backward


def test_inference_has_no_backward_and_nothing_runs(gpu):
    counter = torch.zeros(2, device="cuda")
    program = fxpasses.emit(lambda x: x.add_(1), counter)
    assert program.backward is None
    assert counter.tolist() == [0, 0]
    program(counter)
    assert counter.tolist() == [1, 1]


def test_other_inputs_get_an_error_that_says_why(gpu):
    program = fxpasses.emit(gated, *host_inputs())
    with pytest.raises(ValueError, match="size mismatch"):
        program(*host_inputs(rows=5))
    with pytest.raises(ValueError, match="other devices"):
        program(*(tensor.cuda() for tensor in host_inputs()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_running_with_no_gpu_says_what_to_do():
    with pytest.raises(RuntimeError, match="virtual_gpu"):
        fxpasses.emit(gated, *host_inputs())(*host_inputs())


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"arch": "sm_75"}, "sm_80, sm_90, sm_100"), ({"options": {"max_autotune": True}}, "max_autotune")],
)
def test_what_cannot_be_emitted_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fxpasses.emit(gated, *host_inputs(), **settings)


def test_a_torch_that_cannot_trace_cuda_code_says_what_to_install(monkeypatch):
    def fail_as_a_cpu_build_does(*args):
        raise RuntimeError("PyTorch is not linked with support for cuda devices")

    monkeypatch.setattr(Traced, "compile", fail_as_a_cpu_build_does)
    with pytest.raises(RuntimeError, match=r"tracing CUDA code.*CUDA build of torch.*pip install"):
        capture(gated, *host_inputs())


def test_without_a_cuda_build_or_triton_it_says_what_to_install(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", None)
        with pytest.raises(RuntimeError, match=r"CUDA build of torch.*pip install"):
            fxpasses.emit(gated, *host_inputs())
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="pip install triton"):
        fxpasses.emit(gated, *host_inputs())


def test_cpp_host_code_is_an_option():
    if torch.__version__ < "2.14":
        with pytest.raises(ValueError, match=r"2\.14"):
            fxpasses.emit(gated, *host_inputs(), options={"cpp_wrapper": True})
        return
    program = fxpasses.emit(
        gated, *host_inputs(), options={"cpp_wrapper": True, "fxpasses.always_overlap": True}
    )
    assert "launchKernel(" in program.wrapper and "start_transfer" in program.wrapper
    assert program.kernels[0].cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "dtype", "width", "is_masked", "call"),
    [
        ("sm_90", torch.half, 16, True, "cudnn"),
        ("sm_90", torch.half, 12, False, "flash"),
        ("sm_90", torch.float, 16, True, "efficient"),
        ("rtx4090", torch.bfloat16, 16, False, "flash"),
    ],
)
def test_attention_is_the_fused_call_that_the_card_would_get(gpu, arch, dtype, width, is_masked, call):
    q = torch.randn(1, 2, 5, width, device="cuda", dtype=dtype, requires_grad=True)
    mask = torch.ones(5, 5, dtype=torch.bool, device="cuda").tril() if is_masked else None

    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, mask)

    program = fxpasses.emit(attend, q, arch=arch)
    assert f"_scaled_dot_product_{call}_attention" in program.wrapper
    actual, expected = ((y, *torch.autograd.grad(y.sum(), q)) for y in (program(q), attend(q)))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


def test_a_pinned_constant_traces(gpu):
    def shifted(x):
        return x + torch.tensor([1.0, 2.0], pin_memory=True).to("cuda", non_blocking=True)

    x = torch.ones(2, device="cuda")
    assert fxpasses.emit(shifted, x)(x).tolist() == [2, 3]


def test_each_graph_is_shown_with_the_reason_for_its_break_and_saving_replaces_the_last_program(
    gpu, tmp_path
):
    def branching(x):
        x = x.cuda().sin()
        return x.cos() if x.sum() > 0 else x.tanh()

    program = fxpasses.emit(branching, x := torch.ones(2))
    first, second = program.graphs
    assert (
        "a branch on a tensor's value" in first.graph_break.message
        and "x.sum()" in first.graph_break.line.code
    )
    assert second.graph_break is None and "cos" in second.wrapper and second.wrapper in program.wrapper
    torch.testing.assert_close(program(x), branching(x))
    with pytest.raises(ValueError, match="emitted for other inputs"):
        program(-x)

    assert tmp_path / "forward_2.py" in program.save(tmp_path)
    mine = {tmp_path / "forward" / "notes.py", tmp_path / "backward.py"}
    for path in mine:
        path.write_text("mine")
    written = fxpasses.emit(lambda x: x.cuda().exp(), x).save(tmp_path)
    assert set(tmp_path.rglob("*")) == {*written, *mine, tmp_path / "forward"}


MODELS = {
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        torch.randn(2, 3, 8, 8),
    ),
    "encoder": lambda: (
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu"),
        torch.randn(5, 2, 16),
    ),
    "embedding": lambda: (
        nn.Sequential(nn.Embedding(9, 2100), nn.LayerNorm(2100), nn.LogSoftmax(-1)),
        torch.tensor([1, 3, 3]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_interpreter_matches_eager_forward_and_backward(gpu, name):
    model, x = (part.cuda() for part in MODELS[name]())
    program = fxpasses.emit(model, x)
    actual, expected = (
        [
            t.cpu()
            for y in [run(x)]
            for t in (y, *torch.autograd.grad(y.sin().mean(), list(model.parameters())))
        ]
        for run in (program, model)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert gpu.hazards == []


def test_scans_sorts_and_random_numbers_run(gpu):
    def various(x):
        return x.cumsum(1), x.sort(1).values, x.argmax(0), x.var(1), nn.functional.dropout(x, 0.5)

    x = torch.randn(16, 16, device="cuda")
    *actual, dropped = fxpasses.emit(various, x)(x)
    torch.testing.assert_close(actual, list(various(x)[:-1]))
    assert 0.3 < (dropped == 0).float().mean().item() < 0.7


def test_torch_compile_under_the_virtual_gpu_runs_emitted_code(gpu):
    model = nn.Linear(4, 4).cuda()
    compiled = torch.compile(model, backend="fxpasses")
    for rows in (2, 3, 5):
        x = torch.randn(rows, 4, device="cuda")
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled.weight is model.weight

    @torch.compile
    def with_a_break(x):
        print(end="")
        return x + 1

    with pytest.raises(NotImplementedError, match="graph break"):
        with_a_break(x)


def test_a_function_compiled_before_the_virtual_gpu_opened_is_refused():
    compiled = torch.compile(lambda x: x + 1)
    with fxpasses.virtual_gpu(), pytest.raises(NotImplementedError, match="before the virtual GPU"):
        compiled(torch.ones(2, device="cuda"))


LEAVES_NO_TRACE = """
import os, torch, triton, fxpasses
from torch._inductor import config
from torch.utils._triton import has_triton

def state():
    return dict(
        cuda=(torch.cuda.is_available(), torch.cuda.is_initialized(), torch.cuda.device_count()),
        triton=has_triton(),
        classes=(torch.Stream, torch.Event, torch.compile, torch.autograd._engine_run_backward),
        backend=torch._C._get_privateuse1_backend_name(),
        driver=triton.runtime.driver._active,
        configs=repr([c.get_config_copy() for c in (config, torch._functorch.config)]),
        random=torch.get_rng_state().tolist(),
        interpreting=os.environ.get("TRITON_INTERPRET"),
        modes=(torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
    )

def f(w): return (w.cuda() @ w.cuda()).sin()
w = torch.ones(4, 4, requires_grad=True)
before = state()
program = fxpasses.emit(f, w)
with fxpasses.virtual_gpu():
    program(w).sum().backward()
assert program.kernels[0].cubin
changed = [key for key, value in state().items() if value != before[key]]
assert not changed, changed
assert torch.compile(lambda w: w @ w)(w).tolist() == [[4] * 4] * 4
"""


def test_emit_leaves_the_process_as_it_found_it():
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", LEAVES_NO_TRACE], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
