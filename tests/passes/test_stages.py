"""A pass that cannot run says so."""

import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch
from torch._inductor import config as inductor_config

import fxpasses
from fxpasses.passes import LowerTransfers, OffloadActivations, OverlapTransfers, Pass, WrongStageWarning
from fxpasses.passes.infra.remarks import collected_remarks
from fxpasses.testing import assert_equivalent, capture, op_names

pytestmark = pytest.mark.inductor


def pass_at(*declared):
    @dataclasses.dataclass(frozen=True)
    class SineToCosine(Pass):
        stages = declared

        def rewrite(self, graph, stage):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
                with graph.inserting_before(node):
                    cosine = fxpasses.passes.insert_call(torch.ops.aten.cos.default, *node.args, before=node)
                node.replace_all_uses_with(cosine)
                graph.erase_node(node)
                yield self.applied(cosine, "replaced")

    return SineToCosine()


@pytest.mark.parametrize("stages", [("pregrad",), "pre_grad", (), ("joint", "post-grad")])
def test_a_misspelt_stage_is_refused(stages):
    with pytest.raises((TypeError, ValueError), match="'pre_grad', 'joint', 'post_grad'"):
        type("Never", (Pass,), {"stages": stages})


@pytest.mark.parametrize("taker", [LowerTransfers(), fxpasses.default_pipeline()])
def test_so_is_a_call_at_one(taker):
    with pytest.raises(ValueError, match="unknown stage 'pregrad'"):
        taker(capture(torch.sin, torch.ones(2)), "pregrad")


def compiled_with(**hooks):
    torch.compiler.reset()
    with inductor_config.patch(force_disable_caches=True, **hooks):
        return torch.compile(lambda x: x.sin())(torch.zeros(2))


@pytest.mark.parametrize(
    "wrap", [lambda each: each, lambda each: fxpasses.Pipeline([LowerTransfers(), each])]
)
def test_a_pass_in_another_stages_hook_says_so(wrap):
    with pytest.warns(WrongStageWarning, match="overlap-transfers does nothing.*post_grad_custom_post_pass"):
        compiled_with(pre_grad_custom_pass=wrap(OverlapTransfers()))


def test_a_joint_pass_runs_in_its_hook_without_gradients_too():
    with warnings.catch_warnings(action="error", category=WrongStageWarning):
        assert compiled_with(joint_custom_post_pass=pass_at("joint")).tolist() == [1, 1]


def test_assert_equivalent_tells_whether_the_pass_fired():
    assert_equivalent(LowerTransfers(), lambda x: x.cuda(), torch.ones(2), fires=True)
    with pytest.raises(AssertionError, match="never fired"):
        assert_equivalent(LowerTransfers(), torch.sin, torch.ones(2), fires=True)
    with pytest.raises(AssertionError, match="should not have"):
        assert_equivalent(LowerTransfers(), lambda x: x.cuda(), torch.ones(2), fires=False)


def test_assert_equivalent_fails_if_the_pass_never_ran(gpu):
    def step(x):
        return (x @ x).sin() @ x

    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(AssertionError, match="offload-activations never ran"):
        assert_equivalent(OffloadActivations(16), step, x)
    with warnings.catch_warnings(action="ignore"):
        assert_equivalent(OffloadActivations(16), step, x.requires_grad_(), fires=True)


class Sine(torch.nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: fxpasses.Pipeline([each])])
def test_a_pass_rewrites_an_exported_program(stage, wrap):
    program = torch.export.export(Sine(), (torch.zeros(2),))
    assert [remark.applied for remark in wrap(pass_at(stage))(program)] == [True]
    program.validate()
    assert op_names(program.graph) == ["aten::cos"] and program.module()(torch.zeros(2)).tolist() == [1, 1]


def test_explain_takes_an_exported_program():
    report = fxpasses.explain(torch.export.export(Sine(), (torch.zeros(2),)), pipeline=[pass_at("post_grad")])
    assert [remark.message for remark in report.remarks] == ["replaced"]


@pytest.mark.slow
def test_a_package_gets_no_op_of_ours_and_runs_without_fxpasses(tmp_path):
    class Asserts(torch.nn.Module):
        def forward(self, x):
            torch._assert_async(x.sum() > 0)
            return x + 1

    program, path = torch.export.export(Asserts(), (torch.ones(2),)), str(tmp_path / "asserts.pt2")
    with fxpasses.register(), collected_remarks() as remarks:
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert any("an AOTInductor package cannot hold fxpasses::raise_if" in each.message for each in remarks)
    package = f"torch._inductor.aoti_load_package({path!r})"
    code = f"import torch._inductor.codecache; print({package}(torch.ones(2)))"
    assert "tensor([2., 2.])" in subprocess.check_output([sys.executable, "-c", code], text=True)
