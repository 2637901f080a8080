import importlib

import pytest
import torch

from fxpasses.analysis import dialect, layout_of
from fxpasses.analysis.dialect import Start, Wait, handles
from fxpasses.passes import LowerTransfers, PropagateStrides, VerificationError, insert_call
from fxpasses.pipeline import Pipeline
from fxpasses.testing import capture

aten = torch.ops.aten


def lowered():
    module = capture(lambda a, b: a.cuda() @ b.cuda(), torch.ones(2, 2), torch.ones(2, 2), stage="post_grad")
    LowerTransfers()(module)
    return module.graph


def test_a_view_reads_and_changes_its_node_by_name():
    start = Start.all_in(graph := lowered())[0]
    assert start.source.op == "placeholder" and start.is_upload and not start.non_blocking
    start.update(non_blocking=True)
    assert start.non_blocking and Start.of(start.node).non_blocking
    assert Wait.match(start.node) is None
    with pytest.raises(TypeError, match="no call of fxpasses::start_transfer"):
        Start.of(graph.output_node())


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda start, wait: start.update(budget="all"), "budget cannot be 'all'"),
        (lambda start, wait: start.update(run_ahead="always"), "only an upload on a copy stream"),
        (lambda start, wait: wait.update(source=wait.target), "it holds start_transfer"),
    ],
)
def test_a_pass_that_leaves_a_bad_op_fails_its_verification(change, fault):
    def spoil(graph):
        change(Start.all_in(graph)[0], Wait.all_in(graph)[0])

    with pytest.raises(VerificationError, match=fault):
        Pipeline([spoil])(lowered())


def test_every_op_has_a_kernel():
    ops = [view.op for view in dialect.Op.__subclasses__()]
    importlib.import_module("fxpasses.offloading")
    keys = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    assert len(ops) > 15 and all(any(map(op.has_kernel_for_dispatch_key, keys)) for op in ops)


def test_a_handle_survives_its_text():
    device = torch.device("cuda", 1)
    for text in (handles.user(0), handles.event("e"), handles.current(device), handles.own(device, "upload")):
        assert str(handles.parse(text)) == text
    with pytest.raises(ValueError, match="names no stream"):
        handles.parse("side")


def test_a_wait_for_a_copy_that_never_started_is_an_error():
    with pytest.raises(RuntimeError, match="no copy is filling"):
        Wait.op(torch.ones(2), torch.ones(2), False)


@pytest.mark.parametrize("only_if_pinned", [False, True])
@pytest.mark.parametrize("pin", [False, True])
def test_a_download_into_an_input_returns_no_alias_of_it(gpu, pin, only_if_pinned):
    source, host = torch.ones(4).cuda(), torch.zeros(4, pin_memory=pin)
    plan = {"copy_stream": True, "budget": 64, "into": host, "only_if_pinned": only_if_pinned}
    started = Start.op(source, host.device, True, False, **plan)
    Wait.op(started, source, True)
    assert not started.is_set_to(host) and host.tolist() == [1] * 4


def test_the_start_of_a_buffer_that_is_uploaded_already_returns_no_alias_of_it(gpu):
    packed = torch.ones(4).cuda()
    uploaded = Wait.op(Start.op(packed, packed.device, True, False), packed, False)
    assert not uploaded.is_set_to(packed) and uploaded.tolist() == [1] * 4


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
def test_an_inserted_call_gets_its_fake_value(stage):
    graph = capture(torch.sin, torch.ones(2, 3), stage=stage).graph
    x, sine, _ = graph.nodes
    key = "example_value" if stage == "pre_grad" else "val"
    assert insert_call(torch.sum, x, dim=0, before=sine).meta[key].shape == (3,)
    assert insert_call(aten.zeros.default, [5], before=sine).meta[key].shape == (5,)


def test_layout_of_follows_a_pass_that_changes_a_layout():
    module = capture(lambda x: x.t().sin().cos(), torch.ones(4, 6), stage="post_grad")
    PropagateStrides()(module)
    (node,) = module.graph.find_nodes(op="call_function", target=aten.sin.default)
    assert layout_of(node).strides == (1, 6)
    node.meta["val"] = node.meta["val"].contiguous()
    assert layout_of(node).strides == (4, 1)
