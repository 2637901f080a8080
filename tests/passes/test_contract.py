"""What every pass keeps, ours and the user's."""

import dataclasses
import pickle

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

import fxpasses
from fxpasses.analysis import layout_of, statically_known
from fxpasses.passes import (
    LowerTransfers,
    OverlapTransfers,
    Pass,
    PassFailedWarning,
    PropagateStrides,
    VerificationError,
)
from fxpasses.testing import capture


@dataclasses.dataclass(frozen=True)
class Breaks(Pass):
    how: str

    def rewrite(self, graph, stage):
        first, *_, last = (node for node in graph.nodes if node.op == "call_function")
        if self.how == "raise":
            last.replace_all_uses_with(first)
            graph.erase_node(last)
            raise KeyError("oops")
        if self.how == "order":
            first.prepend(last)
        if self.how == "guard":
            bool(last.meta["val"].shape[0] > 3)
        if self.how == "race":
            wait = graph.find_nodes(op="call_function", target=torch.ops.fxpasses.wait_transfer.default)[0]
            wait.replace_all_uses_with(wait.args[0])
            graph.erase_node(wait)
        return ()


def captured():
    return capture(lambda x: x.sin().cos(), torch.ones(5), stage="post_grad", dynamic=True)


@pytest.mark.parametrize("each", list(fxpasses.default_pipeline()), ids=lambda each: each.name)
def test_a_pass_is_a_frozen_picklable_custom_graph_pass(each):
    assert isinstance(each, CustomGraphPass)
    assert pickle.loads(pickle.dumps(each)) == each
    with pytest.raises(dataclasses.FrozenInstanceError):
        each.anything = 1
    with pytest.raises(TypeError, match=r"takes an fx\.Graph or GraphModule, .* not a function"):
        each(captured)


def test_the_uuid_follows_options_and_switches():
    plain = OverlapTransfers().uuid()
    assert plain == OverlapTransfers().uuid() != OverlapTransfers(max_prefetch_bytes=1).uuid()
    with fxpasses.config.patch(disable="overlap-transfers"):
        assert OverlapTransfers().uuid() != plain


@pytest.mark.parametrize("how", ["raise", "order", "guard"])
def test_a_failed_pass_is_rolled_back_with_one_warning_and_the_next_one_runs(how):
    module = captured()
    before = module.code
    with fxpasses.config.patch(strict=False), pytest.warns(PassFailedWarning) as caught:
        fxpasses.Pipeline([Breaks(how), PropagateStrides()])(module)
    assert len(caught) == 1 and "FXPASSES_DISABLE=breaks" in str(caught[0].message)
    assert module.code == before
    assert "fxpasses_layout" in module.graph.output_node().all_input_nodes[0].meta


@pytest.mark.parametrize(
    ("how", "error"), [("raise", KeyError), ("order", RuntimeError), ("guard", VerificationError)]
)
def test_in_strict_mode_it_raises(how, error):
    with pytest.raises(error) as caught:
        Breaks(how)(captured())
    assert "breaks" in caught.value.__notes__[0]


def test_a_pass_that_reorders_the_inputs_fails_verification():
    def swap(graph):
        first, second = graph.find_nodes(op="placeholder")
        first.prepend(second)

    module = capture(lambda a, b: a - b, torch.ones(4), torch.ones(4), stage="post_grad")
    with pytest.raises(VerificationError, match="order of the graph's inputs"):
        fxpasses.Pipeline([swap])(module)


def test_a_pass_that_adds_a_race_fails_verification():
    module = capture(lambda h: h.to("cuda", non_blocking=True) * 2, torch.ones(4), stage="post_grad")
    with pytest.raises(VerificationError, match="added a race"):
        fxpasses.Pipeline([LowerTransfers(), OverlapTransfers(always_overlap=True), Breaks("race")])(module)


def test_a_pass_on_a_stage_it_does_not_declare_says_so():
    (remark,) = OverlapTransfers()(capture(torch.sin, torch.ones(2)))
    assert not remark.applied and "post_grad" in remark.message


LAYOUTS = {
    "contiguous": (lambda x: x + 1, (True, False, True)),
    "channels last": (lambda x: x.permute(0, 3, 1, 2), (False, True, True)),
    "transposed": (lambda x: x.transpose(0, 1), (False, False, True)),
    "expanded": (lambda x: x[:1].expand(x.shape), (False, False, False)),
}


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_facts_are_eagers_or_unknown(name, dynamic):
    function, expected = LAYOUTS[name]
    module = capture(function, torch.ones(2, 3, 4, 5), dynamic=dynamic)
    PropagateStrides()(module)
    layout = layout_of(module.graph.output_node().all_input_nodes[0])
    facts = (layout.contiguous, layout.channels_last, layout.dense)
    assert all(
        fact == wanted or (dynamic and fact is None and not wanted)
        for fact, wanted in zip(facts, expected, strict=True)
    )
    assert any(size.free_symbols for size in layout.sizes) == bool(dynamic)


@pytest.mark.inductor
def test_data_dependent_sizes_give_unknown_and_do_not_raise():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        module = capture(lambda x: x[x[:, 0] > 0][:, :2], torch.ones(4, 3))
    PropagateStrides()(module)
    result = module.graph.output_node().all_input_nodes[0]
    rows = result.meta["example_value"].shape[0]
    assert layout_of(result).contiguous is None
    assert (statically_known(rows >= 0), statically_known(rows < 0), statically_known(rows > 1)) == (
        True,
        False,
        None,
    )
