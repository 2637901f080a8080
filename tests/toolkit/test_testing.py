"""The testing kit, with passes that are broken on purpose."""

import dataclasses
import runpy

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fxpasses
from fxpasses.analysis.graph.nodes import is_backward
from fxpasses.passes import LowerTransfers, OverlapTransfers, PropagateStrides
from fxpasses.testing import (
    assert_equivalent,
    assert_op_counts,
    assert_order,
    assert_unchanged,
    capture,
    format_graph,
    shrink,
)

pytestmark = pytest.mark.inductor
aten = torch.ops.aten


def calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def bypass(graph, target):
    for node in calls(graph, target):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def sin_to_cos(graph):
    for node in calls(graph, aten.sin.default):
        node.target = aten.cos.default


def cos_to_sin_in_backward(graph):
    for node in calls(graph, aten.cos.default) * is_backward(graph):
        node.target = aten.sin.default


def drop_clones(graph):
    bypass(graph, aten.clone.default)


def drop_writes(graph):
    bypass(graph, aten.copy_.default)


def drop_waits(graph):
    bypass(graph, torch.ops.fxpasses.wait_transfer.default)


def never_block(graph):
    for node in calls(graph, torch.ops.prims.device_put.default):
        node.args = (*node.args[:2], True)


def ask_a_size(graph):
    bool(calls(graph, aten.sin.default)[0].meta["val"].shape[0] > 3)


def add_a_zero(graph):
    source = calls(graph, aten.sin.default)[0].args[0]
    with graph.inserting_after(source):
        added = graph.call_function(aten.add.Tensor, (source, 0))
    added.meta = dict(source.meta)
    calls(graph, aten.sin.default)[0].args = (added,)


def trust_the_example(graph):
    for node in calls(graph, aten.mul.Tensor):
        node.args = (node.args[0], 4)


def crash(graph):
    raise KeyError("lost")


BROKEN = [
    (sin_to_cos, lambda x: x.sin(), "values: output 0"),
    (cos_to_sin_in_backward, lambda x: x.sin(), "gradients: input"),
    (drop_clones, lambda x: x.t().contiguous().sin(), r"strides: output 0: \[1, 3\], and not \[4, 1\]"),
    (drop_clones, lambda x: x.clone(), "aliasing: output 0: ..input"),
    (drop_writes, lambda x: x.add_(1).sin(), "input mutation"),
    (ask_a_size, lambda x: x.sin(), "guards: .* > 3"),
    (add_a_zero, lambda x: x.sin(), "idempotence"),
    (never_block, lambda x: x.cuda().sin().cpu(), "hazards: reading output 0 .* host-race"),
    (never_block, lambda x: x.cuda().sin().cpu().cos(), "hazards: .*host-race"),
    (trust_the_example, lambda x: x * x.shape[0], r"values(.|\n)*Input shapes: \[\(5, 4\)\]"),
    (crash, lambda x: x.sin(), "running without an error: KeyError"),
]


@pytest.mark.parametrize(("broken", "function", "message"), BROKEN)
def test_each_check_can_fail(broken, function, message):
    x = torch.randn(4, 3, requires_grad=broken is cos_to_sin_in_backward)
    name, dynamic = broken.__name__.replace("_", "-"), broken in (ask_a_size, trust_the_example)
    with pytest.raises(AssertionError, match=f"^{name} fails the check of {message}"):
        assert_equivalent(broken, function, x, dynamic=dynamic)


def test_a_failure_blames_one_pass_of_a_pipeline_and_shows_its_diff(gpu):
    pipeline = fxpasses.Pipeline([LowerTransfers(), OverlapTransfers(always_overlap=True), drop_waits, crash])
    x, w = torch.randn(4, 4).cuda(), torch.randn(4, 4).pin_memory()
    with pytest.raises(
        AssertionError, match=r"^drop-waits fails the check of hazards(.|\n)*\n- wait_transfer"
    ):
        assert_equivalent(pipeline, lambda x, w: x @ x @ w.to("cuda", non_blocking=True), x, w)
    assert gpu.hazards == []


def test_a_sound_pass_passes_and_leaves_the_model_and_the_generator_alone(gpu):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).cuda()
    x, state = torch.randn(4, 3).pin_memory(), torch.get_rng_state()
    assert_equivalent(fxpasses.default_pipeline(), lambda x: model(x.cuda()).cpu(), x, dynamic=True)
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_inputs_keep_their_shared_storage():
    def function(a, b):
        return a.add_(1) * b

    base = torch.randn(8)
    assert_equivalent(PropagateStrides(), function, base[:6], base[2:])


def test_a_pass_that_would_not_run_is_refused():
    with pytest.raises(ValueError, match="overlap-transfers does not run at pre_grad"):
        assert_equivalent(OverlapTransfers(), torch.sin, torch.ones(2), stage=" Pre-Grad ")
    with fxpasses.config.patch(disable=True), pytest.raises(AssertionError, match="values"):
        assert_equivalent(sin_to_cos, torch.sin, torch.ones(2), stage="joint")


def test_assertions_on_a_graph():
    module = capture(lambda x: (x @ x).sin() @ x, torch.ones(2, 2), stage="post_grad")
    assert_op_counts(module, {aten.mm: 2, aten.sin.default: 1, " aten.mm.default": 2, "clone": 0})
    assert_order(module, "mm", "aten::sin", aten.mm)
    assert_unchanged(fxpasses.default_pipeline(), module)
    with pytest.raises(AssertionError, match="mm: expected 1, found 2"):
        assert_op_counts(module, {"mm": 1})
    with pytest.raises(ValueError, match="no op named 'clnoe'"):
        assert_op_counts(module, {"clnoe": 0})
    with pytest.raises(AssertionError, match="no sin after mm, mm"):
        assert_order(module, "mm", "mm", "sin")
    with pytest.raises(AssertionError, match=r"sin-to-cos changed the graph(.|\n)*\+ sin = aten.cos"):
        assert_unchanged(sin_to_cos, module)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x, *, mask):
        return x[mask] * self.weight


def exported():
    shapes = {"x": {0: (rows := torch.export.Dim("rows"))}, "mask": {0: rows}}
    return torch.export.export(
        Masked(), (torch.ones(5, 3),), {"mask": torch.ones(5) > 0}, dynamic_shapes=shapes
    )


@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad"])
def test_an_exported_program_keeps_its_dynamic_and_unbacked_sizes(stage):
    text = format_graph(capture(exported(), stage=stage))
    assert "float32[s0, 3]" in text and "float32[u1, 3]" in text


def test_an_exported_program_can_be_checked():
    assert_equivalent(fxpasses.default_pipeline(), exported())


def test_the_text_of_a_graph_is_a_golden(gpu):
    for name in ("x", "other_name"):
        function = eval(f"lambda {name}: {name}.t().sin().cpu()")
        assert_expected_inline(
            format_graph(capture(function, torch.ones(2, 3).cuda(), stage="post_grad", dynamic=True)),
            """\
in0 = input
in1 = input
in2 = input  # float32[s0, s1] (s1, 1) cuda:0
permute0 = aten.permute(in2, [1, 0])  # float32[s1, s0] (1, s1) cuda:0 on compute
sin0 = aten.sin(permute0)  # float32[s1, s0] (1, s1) cuda:0 on compute
device_put0 = prims.device_put(sin0, cpu)  # float32[s1, s0] (1, s1) cpu on compute
return [device_put0]""",
        )


@dataclasses.dataclass(frozen=True)
class SinToCos(fxpasses.passes.Pass):
    stages = ("post_grad",)
    option: int = 0

    def rewrite(self, graph, stage):
        sin_to_cos(graph)


def test_a_failure_shrinks_to_a_script_that_fails(tmp_path):
    def function(x, w):
        hidden = (x.cuda() @ w.cuda()).relu().t()
        return (hidden.sin() + 1).tanh().sum(), hidden.exp()

    source = shrink(SinToCos(option=2), function, torch.randn(2, 3), torch.randn(3, 4))
    assert ".sin()" in source and not any(op in source for op in ("relu", "tanh", "exp("))
    (tmp_path / "small.py").write_text(source)
    assert "SinToCos(option=2)" in source
    with pytest.raises(AssertionError, match="sin-to-cos fails the check of values"):
        runpy.run_path(str(tmp_path / "small.py"))["check"](SinToCos())
    with pytest.raises(ValueError, match="nothing to shrink"):
        shrink(SinToCos(), torch.cos, torch.ones(2))


def test_capture_folds_the_properties_of_the_gpu_as_on_a_real_one():
    def by_the_memorys_rate(x):
        properties = torch.cuda.get_device_properties(0)
        rate = 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8
        return x.sin() if 2e12 < rate < 4e12 and not properties.is_integrated else x.cos()

    assert_op_counts(capture(by_the_memorys_rate, torch.ones(2)), {"sin": 1, "cos": 0})
