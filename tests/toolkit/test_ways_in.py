import dataclasses
import json
import logging
import os
import subprocess
import sys
import textwrap
from typing import ClassVar

import pytest
import torch
import transfer_programs as programs
from torch._inductor import config as inductor_config
from transfer_programs import arguments, assert_matches_eager
from wrappers import steps

import fxpasses
from fxpasses.passes import LowerTransfers, Pass, PassFailedWarning, PropagateStrides, RecordStreams

pytestmark = pytest.mark.inductor
STOCK = fxpasses.Pipeline([])
HOOKS = ("pre_grad_custom_pass", "joint_custom_post_pass", "post_grad_custom_post_pass")


@pytest.fixture(autouse=True)
def no_caches():
    torch.compiler.reset()
    with (
        inductor_config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class SwapOperands(Pass):
    """Wrong on purpose, so that a result shows whether it ran."""

    stages: ClassVar = ("post_grad",)

    def rewrite(self, graph, stage):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            node.args = node.args[::-1]
            node.meta.pop("eager_input_vals", None)
        return ()


SWAPPING = {"fxpasses.pipeline": fxpasses.Pipeline([SwapOperands()])}


def product(a, b):
    return a @ b


@pytest.fixture
def a_b():
    return torch.randn(4, 4), torch.randn(4, 4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dynamic": True},
        {"mode": "reduce-overhead"},
        {"options": {"fxpasses.max_prefetch_bytes": 1e6, "epilogue_fusion": False}},
    ],
)
def test_the_backend_trains(a_b, settings):
    a, b = a_b
    b.requires_grad_()
    torch.compile(product, backend="fxpasses", **settings)(a, b).backward(torch.eye(4))
    torch.testing.assert_close(b.grad, a.t())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"fxpasses.max_prefetch": 1},
            r"unknown option 'fxpasses.max_prefetch'.*fxpasses.max_prefetch_bytes",
        ),
        ({"fxpasses.insert_waits": "no"}, "insert_waits must be True or False"),
        ({"no_such_option": 1}, "Unexpected optimization option no_such_option"),
    ],
)
def test_a_bad_option_is_an_error_that_names_it(a_b, options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(product, backend="fxpasses", options=options)(*a_b)


def test_the_switch_acts_on_the_next_call(a_b):
    a, b = a_b
    compiled = torch.compile(product, backend="fxpasses", options=SWAPPING)
    for switch, expected in [(False, b @ a), (True, a @ b), (False, b @ a), ("swap-operands", a @ b)]:
        fxpasses.config.disable = switch
        torch.testing.assert_close(compiled(a, b), expected)


def test_torchs_own_switches_keep_working(a_b):
    a, b = a_b
    torch.testing.assert_close(
        torch.compile(product, backend="fxpasses", options=SWAPPING, disable=True)(a, b), a @ b
    )
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(torch.compile(product, backend="fxpasses", options=SWAPPING)(a, b), a @ b)


def test_off_gives_stocks_code(gpu):
    function = programs.upload_transposed

    def source(**settings):
        return fxpasses.emit(function, *arguments(function), **settings).wrapper.partition("\n")[2]

    stock, on = source(pipeline=STOCK), source()
    fxpasses.config.disable = True
    assert source() == stock != on


def test_a_graph_with_no_copy_gives_stocks_code(gpu):
    def function(d_g):
        return (d_g @ d_g).softmax(0)

    ours, stock = (fxpasses.emit(function, *arguments(function), pipeline=p) for p in (None, STOCK))
    for part in ("wrapper", "backward"):
        assert getattr(ours, part).partition("\n")[2] == getattr(stock, part).partition("\n")[2]


def test_a_compile_goes_on_after_a_failed_pass(a_b):
    def fails_halfway(graph):
        SwapOperands().rewrite(graph, "post_grad")
        raise ValueError("oops")

    options = {"fxpasses.pipeline": fxpasses.Pipeline([fails_halfway])}
    with fxpasses.config.patch(strict=False), pytest.warns(PassFailedWarning, match="fails-halfway"):
        torch.testing.assert_close(
            torch.compile(product, backend="fxpasses", options=options)(*a_b), product(*a_b)
        )


def test_register_runs_after_the_passes_in_place_and_restores_them(a_b):
    a, b = a_b
    seen = []

    def earlier(graph):
        seen.append(
            [node.args for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)]
        )

    with inductor_config.patch(post_grad_custom_post_pass=earlier):
        before = [getattr(inductor_config, hook) for hook in HOOKS]
        with fxpasses.register(fxpasses.Pipeline([PropagateStrides(), SwapOperands()])):
            torch.testing.assert_close(torch.compile(product)(a, b), b @ a)
        assert [getattr(inductor_config, hook) for hook in HOOKS] == before
    assert [[str(arg) for arg in args] for args in seen[0]] == [["arg0_1", "arg1_1"]]


def test_registrations_can_be_removed_in_any_order(a_b):
    first, second = fxpasses.register(fxpasses.Pipeline([SwapOperands()])), fxpasses.register()
    first.remove()
    torch.testing.assert_close(torch.compile(product)(*a_b), product(*a_b))
    second.remove()
    second.remove()
    assert [getattr(inductor_config, hook) for hook in HOOKS] == [None] * 3


def test_register_gives_the_backends_code(gpu):
    function = programs.upload_in_place
    with fxpasses.register():
        assert steps(fxpasses.emit(function, *arguments(function), pipeline=STOCK).wrapper) == ["transfer_"]


@pytest.mark.parametrize(
    "alone", [PropagateStrides(), LowerTransfers(), RecordStreams()], ids=lambda each: each.name
)
@pytest.mark.parametrize("name", ["streamed_layers", "trained_host_weights"])
def test_a_pass_works_alone_before_autograd(gpu, alone, name):
    function = programs.PROGRAMS[name]
    with inductor_config.patch(pre_grad_custom_pass=alone):
        program = fxpasses.emit(function, *arguments(function), pipeline=STOCK)
    assert_matches_eager(program, function)
    assert gpu.hazards == []


@pytest.mark.parametrize("hook", ["pre_grad_custom_pass", "post_grad_custom_post_pass"])
@pytest.mark.parametrize(
    "name",
    [
        "pin_then_upload",
        "upload_in_place",
        "in_place_download_then_host_read",
        "download_between_matmuls",
        "async_copies_then_an_unrelated_blocking_one",
    ],
)
def test_lowering_in_one_hook_is_correct(gpu, hook, name):
    function = programs.PROGRAMS[name]
    with inductor_config.patch({hook: LowerTransfers()}):
        program = fxpasses.emit(function, *arguments(function), pipeline=STOCK)
    assert_matches_eager(program, function)
    assert gpu.hazards == []


def test_each_pass_shows_in_torchs_logs_under_its_name(a_b, caplog):
    torch._logging.set_logs(pre_grad_graphs=True, post_grad_graphs=True)
    log = logging.getLogger("torch._inductor.compile_fx")
    log.addHandler(caplog.handler)
    try:
        torch.compile(product, backend="fxpasses")(*a_b)
    finally:
        log.removeHandler(caplog.handler)
        torch._logging.set_logs()
    for_any_graph = [
        each
        for each in fxpasses.default_pipeline()
        if each.stages
        and each.name not in ("repeat-uploads", "gather-experts", "schedule-weights")
        and each.name not in ("chunk-activations", "stream-attention")
    ]
    assert all(f"AFTER fxpasses.{each.name}" in caplog.text for each in for_any_graph)


def test_torchs_bisector_finds_the_pass_at_fault(a_b):
    from torch._inductor.compiler_bisector import CompilerBisector

    def is_right():
        torch.compiler.reset()
        return torch.allclose(torch.compile(product)(*a_b), product(*a_b))

    with fxpasses.register(fxpasses.Pipeline([PropagateStrides(), SwapOperands(), RecordStreams()])):
        found = CompilerBisector.do_bisect(is_right)
    assert "fxpasses.swap-operands" in found.debug_info


SCRIPT = """
    import json, sys, torch
    from torch._dynamo.utils import counters

    def compile_with(**options):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda a: a @ a, backend="fxpasses", options=options)(torch.ones(2, 2))
        return "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss"

    assert "fxpasses" not in sys.modules
    results = [compile_with()]
    import fxpasses, mine
    results.append(compile_with(**{"fxpasses.pipeline": fxpasses.Pipeline([mine.Mine()])}))
    if sys.argv[1:]:
        results.append(compile_with(**{"fxpasses.max_prefetch_bytes": 1}))
        with fxpasses.config.patch(disable="record-streams"):
            results.append(compile_with())
        fxpasses.passes.infra.fingerprint.package_fingerprint = lambda: "edited"
        results.append(compile_with())
    print(json.dumps(results))
"""
MINE = """
    import dataclasses, fxpasses
    @dataclasses.dataclass(frozen=True)
    class Mine(fxpasses.passes.Pass):
        stages = ("pre_grad",)
        def rewrite(self, graph, stage):
            for node in graph.find_nodes(op="output"):
                with graph.inserting_before(node):
                    node.args = ((graph.call_method("mm", (node.args[0][0], {})),),)
"""


def test_a_second_process_hits_the_cache_and_any_change_misses(tmp_path):
    def run(operand, *args):
        (tmp_path / "mine.py").write_text(textwrap.dedent(MINE.format(operand)))
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
            "TORCH_TRACE": str(tmp_path / "trace"),
        }
        command = [sys.executable, "-c", textwrap.dedent(SCRIPT), *args]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    assert run("node.args[0][0]") == ["miss", "miss"]
    assert run("next(iter(graph.nodes))", "all") == ["hit", "miss", "miss", "miss", "miss"]
    assert any("after_fxpasses.lower-transfers" in log.read_text() for log in (tmp_path / "trace").iterdir())
