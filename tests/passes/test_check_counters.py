import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from wrappers import launches, statements

import fxpasses
from benchmarks.lazy_decay import LazyEmbedding
from fxpasses.analysis.graph.nodes import op_name
from fxpasses.passes import CheckCounters, CounterWarning
from fxpasses.testing import capture, op_names

pytestmark = [pytest.mark.inductor, pytest.mark.filterwarnings("ignore::fxpasses.passes.CounterWarning")]
IDS = torch.tensor([1, 3, 3])


@pytest.fixture(autouse=True)
def uncached():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def program(*lines):
    names = {"torch": torch}
    exec("def step(it, prev, ids):\n    " + "\n    ".join([*lines, "return age"]), names)
    return names["step"]


def checked(function, step=5, stamp=0, dtype=torch.int64, **options):
    """Runs the rewritten graph."""
    inputs = {"0": torch.tensor(step), "1": torch.full((6,), stamp, dtype=dtype), "2": IDS}
    module = capture(function, *inputs.values())
    for _ in range(2):
        CheckCounters(**options)(module)
    module(*(inputs[node.name.strip("_")[-1]] for node in module.graph.find_nodes(op="placeholder")))
    return op_names(module).count("fxpasses::checked")


STAMPED = {
    "setitem": ("it += 1", "age = it - prev[ids] - 1", "prev[ids] = it.to(prev.dtype)"),
    "whole": ("it.add_(1)", "age = it - prev", "prev.fill_(it)"),
    "copy": ("age = it.float() - prev.float()", "prev.copy_(it)", "it.copy_(it + 1)"),
    "shifted": ("it += 1", "age = (it - 1) - prev.index_select(0, ids)", "prev.index_fill_(0, ids, it)"),
    "scatter": ("it += 1", "age = torch.sub(it, prev.gather(0, ids))", "prev.scatter_(0, ids, it.expand(3))"),
    "index_put": ("it += 1", "age = it.sub(prev[ids])", "prev.index_put_((ids,), it)"),
    "where": ("it += 1", "age = it - prev", "prev.copy_(torch.where(age > 2, it, prev))"),
    "indexed later": ("it += 1", "age = (0.9 ** (it - prev - 1))[ids]", "prev[ids] = it"),
    "advanced elsewhere": ("age = it - prev[ids]", "prev[ids] = it"),
}


@pytest.mark.parametrize("name", STAMPED)
def test_each_spelling_gets_one_check_that_can_fail(name):
    assert checked(program(*STAMPED[name]), stamp=5) == 1
    with pytest.raises(RuntimeError, match=r"args_1 > args_0: the stamps are ahead"):
        checked(program(*STAMPED[name]), stamp=7)


@pytest.mark.parametrize(
    ("use", "is_handled"),
    [
        ("age.clamp(min=0)", True),
        ("(age - 1).float().relu()", True),
        ("torch.maximum(age, torch.zeros_like(age))", True),
        ("torch.where(age < 0, 0, age)", True),
        ("age.masked_fill(prev[ids] > it, 0)", True),
        ("age * (prev.max() <= it)", True),
        ("(0.9 ** age[:, None]).clamp(max=1)", True),
        ("age % 256", True),
        ("age.clamp(max=100)", False),
        ("age > 100", False),
        ("torch.where(prev[ids] == 0, 1, age)", False),
        ("(0.9**age * ids).relu()", False),
    ],
)
def test_a_program_that_handles_a_reset_itself_gets_no_check(use, is_handled):
    step = program("it += 1", "age = it - prev[ids]", f"age = {use}", "prev[ids] = it")
    assert checked(step, stamp=7 if is_handled else 5) == (not is_handled)


@pytest.mark.parametrize(
    ("decay", "stored"),
    [
        ("0.9 ** age[:, None]", "pow"),
        ("0.9 ** age[:, None].expand(3, 8)", "sub"),
        ("0.9**age + age", "sub"),
        ("age * 1j", "sub"),
    ],
)
def test_the_host_checks_the_last_value_that_has_one_element_for_each_row(decay, stored):
    step = program("it += 1", "age = it - prev[ids]", f"age = {decay}", "prev[ids] = it")
    module = capture(step, torch.tensor(5), torch.zeros(6, dtype=torch.long), IDS)
    CheckCounters()(module)
    (check,) = module.graph.find_nodes(op="call_function", target=torch.ops.fxpasses.checked.default)
    assert op_name(check.args[0]) == stored


@pytest.mark.parametrize(
    "lines",
    [
        ("it += 1", "age = it - prev[ids]"),
        ("it -= 1", "age = it - prev[ids]", "prev[ids] = it"),
        ("it *= 2", "age = it - prev[ids]", "prev[ids] = it"),
        ("it += 1", "age = prev[ids] - it", "prev[ids] = it"),
        ("it += 1", "age = it - prev[ids]", "prev[ids] = it * 2"),
        ("it += 1", "age = it - prev[ids]", "prev[ids] = it", "prev[0] = 99"),
        ("it += 1", "age = it - prev[ids]", "prev[ids] += it"),
        ("it += 1", "age = it - prev[ids]", "prev.index_put_((ids,), it, accumulate=True)"),
        ("it += 1", "age = 1 - prev[ids]", "prev[ids] = 1"),
    ],
)
def test_a_difference_that_may_be_negative_is_not_checked(lines):
    assert checked(program(*lines), stamp=50) == 0


def test_equal_stamps_fail_on_request_but_not_where_float32_cannot_tell():
    function, strict = program(*STAMPED["setitem"]), {"reject_equal_stamps": True}
    assert checked(function, stamp=6) == checked(function, stamp=5, **strict) == 1
    with pytest.raises(RuntimeError, match=">="):
        checked(function, stamp=6, **strict)
    for step in range(2**25, 2**25 + 8):
        checked(function, step, stamp=step, dtype=torch.float32, **strict)


@pytest.mark.parametrize("name", ["setitem", "indexed later"])
def test_on_a_gpu_it_adds_no_launch_or_wait_and_reads_only_the_touched_rows(gpu, name):
    function = program(*STAMPED[name])
    args = torch.tensor(5).cuda(), torch.tensor([99, 2, 99, 5, 99, 99]).cuda(), IDS.cuda()
    ours, stock = (fxpasses.emit(function, *args, pipeline=p) for p in (None, fxpasses.Pipeline([])))
    assert len(statements(ours.wrapper)) == len(statements(stock.wrapper))
    waits = len(gpu.host_waits)
    ours(*args), ours(*args)
    assert len(gpu.host_waits) == waits
    args[2][0] = 0
    with pytest.raises(RuntimeError, match="device-side assert triggered: args_1 > args_0"):
        ours(*args)
    ptx = next(kernel.ptx for kernel in ours.kernels if "stamps are ahead" in kernel.triton)
    lines = [line.strip() for line in ptx.splitlines()]
    masked = [at for at, line in enumerate(lines) if line.startswith("@%p") and "ld.global" in line]
    assert "__assertfail" in ptx and masked and all(lines[at - 1].startswith("mov.") for at in masked)


def test_a_lost_counter_stops_the_emitted_training_program(gpu):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.scale = LazyEmbedding(6, 4), nn.Parameter(torch.ones(()))

        def forward(self, *args):
            return self.table(*args) * self.scale

    model, args = Model().cuda(), (IDS.cuda(), torch.ones(3, 4, device="cuda"))
    fxpasses.persist_counters(model, *args)
    ours, stock = (fxpasses.emit(model, *args, pipeline=p) for p in (None, fxpasses.Pipeline([])))
    assert launches(ours.wrapper) == launches(stock.wrapper)
    for _ in range(3):
        ours(*args).backward()
    model.table.iter = 0
    with pytest.raises(RuntimeError, match=r"table\.prev_iter > table\.iter"):
        ours(*args)


class Decayed(nn.Module):
    def __init__(self, kind, rebinds=False):
        super().__init__()
        self.rebinds = rebinds
        self.register_buffer("prev_iter", torch.zeros(() if rebinds else (2**16,)))
        if kind == "int":
            self.iter = 0
        else:
            self.register_buffer("iter", torch.zeros(()), persistent=kind == "saved")

    def forward(self, x):
        self.iter = self.iter + 1
        y = x * 0.9 ** (self.iter - self.prev_iter - 1)
        if self.rebinds:
            self.prev_iter = self.iter.clone()
        else:
            self.prev_iter.fill_(self.iter)
        return y


@pytest.mark.parametrize(("kind", "rebinds"), [("int", False), ("buffer", False), ("buffer", True)])
def test_a_lost_counter_is_warned_of_and_raises_in_a_threaded_host_kernel(kind, rebinds):
    model = Decayed(kind, rebinds)
    model.prev_iter.fill_(50)
    compiled = torch.compile(model, backend="fxpasses", options={"cpp.threads": 2})
    with (
        pytest.warns(CounterWarning, match="iter is not in state_dict"),
        pytest.raises(RuntimeError, match="prev_iter > iter"),
    ):
        compiled(torch.ones(2**16))
    assert model.prev_iter.min() == 50


def test_a_saved_counter_or_one_that_only_counts_calls_gets_no_warning():
    class Counted(Decayed):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.tally += 1
            return super().forward(x)

    model = Counted("saved")
    model.calls, model.tally = 0, torch.zeros(())
    with warnings.catch_warnings(action="error", category=CounterWarning):
        assert torch.compile(model, backend="fxpasses")(torch.ones(2**16)).max() == 1


def positive(x):
    torch._assert_async((x > 0).all())
    return x.sqrt()


@pytest.mark.parametrize("trains", [False, True])
def test_an_assertion_with_no_message_fires(trains):
    compiled, x = torch.compile(positive, backend="fxpasses"), torch.ones(4, requires_grad=trains)
    result = compiled(x)
    assert not trains or torch.autograd.grad(result.sum(), x)[0][0] == 0.5
    with pytest.raises(RuntimeError, match=r"assertion failed at .*_assert_async"):
        compiled((-x).detach().requires_grad_(trains))


def test_an_assertion_with_no_message_fires_on_a_gpu(gpu):
    x = torch.ones(4, device="cuda")
    emitted = fxpasses.emit(positive, x)
    emitted(x)
    with pytest.raises(RuntimeError, match="device-side assert triggered: assertion failed"):
        emitted(-x)


RESUME = """
import sys, torch, fxpasses, torch.distributed.checkpoint as dcp
from benchmarks.lazy_decay import LazyEmbedding
from test_check_counters import run_steps
folder = sys.argv[1]
for way in ("save", "dcp"):
    model = LazyEmbedding(64, 8)
    fxpasses.persist_counters(model, torch.arange(2), torch.ones(2, 8))
    state = torch.load(f"{folder}/50.pt") if way == "save" else model.state_dict()
    if way == "dcp":
        dcp.load(state, checkpoint_id=f"{folder}/50")
    model.load_state_dict(state)
    torch.save(run_steps(model, range(50, 70)), f"{folder}/{way}.pt")
"""


def run_steps(model, steps):
    compiled = torch.compile(model, backend="fxpasses", fullgraph=True)
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        compiled(torch.randperm(64, generator=generator)[:8], torch.randn(8, 8, generator=generator))
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_resumed_in_a_new_process_matches_bit_for_bit(tmp_path):
    import torch.distributed.checkpoint as dcp

    model = LazyEmbedding(64, 8)
    fxpasses.persist_counters(model, torch.arange(2), torch.ones(2, 8))
    with torch._dynamo.config.patch(error_on_recompile=True):
        state = run_steps(model, range(50))
    torch.save(state, tmp_path / "50.pt")
    dcp.save(state, checkpoint_id=tmp_path / "50")
    expected = run_steps(model, range(50, 70))
    paths = f"import sys; sys.path[:0] = {[*sys.path[:2], __file__.rpartition('/')[0]]!r}"
    subprocess.run([sys.executable, "-c", paths + RESUME, tmp_path], check=True)
    for way in ("save", "dcp"):
        torch.testing.assert_close(torch.load(tmp_path / f"{way}.pt"), expected, rtol=0, atol=0)

    forgetful = LazyEmbedding(64, 8)
    forgetful.load_state_dict(torch.load(tmp_path / "50.pt"), strict=False)
    with pytest.raises(RuntimeError, match="prev_iter > iter"):
        run_steps(forgetful, [50])
