import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses.cli import main
from fxpasses.explain.schedules import from_events
from fxpasses.testing import capture

pytestmark = pytest.mark.inductor


def layers(x, weights):
    for weight in weights:
        x = (x @ weight.to("cuda", non_blocking=True)).relu()
    return x.cpu()


@pytest.fixture
def report(gpu):
    weights = [torch.empty(2048, 2048, pin_memory=True) for _ in range(3)]
    return fxpasses.explain(layers, torch.empty(2048, 2048, device="cuda"), weights)


def test_the_summary_and_the_timeline_show_the_overlap(report):
    before, after = report.summary["before"], report.summary["after"]
    assert (after["copies"], after["bytes"], after["host_waits"]) == (4, 4 * 2**24, 1)
    assert after["seconds"] < 0.85 * before["seconds"] and after["peak_bytes"] > before["peak_bytes"]
    assert report.before.lanes == ["host", "compute"] and "upload" in report.after.lanes
    assert {("upload", "compute"), ("download", "host")} <= {
        (a.source, a.target) for a in report.after.arrows
    }
    assert "modelled" in str(report) and "weight.to" in str(report)


def test_a_stage_has_its_diff_and_each_nodes_facts(report):
    diffs = {stage.pass_name: stage.diff for stage in report.stages if stage.stage == "post_grad"}
    assert diffs["propagate-strides"] == ""
    assert re.search(
        r"\+ start_transfer.* float32\[2048, 2048\] \(2048, 1\) cuda:0 on upload", diffs["overlap-transfers"]
    )


def test_it_saves_as_a_page_as_data_and_as_a_trace(report, tmp_path):
    report.save(tmp_path / "report.html")
    assert not re.search(r"<script|href=|src=|url\(|@import", (tmp_path / "report.html").read_text())
    report.save(tmp_path / "report.JSON")
    data = json.loads((tmp_path / "report.JSON").read_text())
    assert (data["format"], data["summary"], len(data["stages"])) == (1, report.summary, len(report.stages))
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(report.before.bars) + len(report.after.bars)


def test_names_and_source_text_stay_text():
    def function(x):
        return x.cuda() + len("<script>alert(1)</script>")

    function.__name__ = "<img src=x>"
    report = fxpasses.explain(function, torch.ones(2))
    page = report._repr_html_()
    assert "<script" not in page and "<img" not in page and "&lt;script&gt;" in page
    assert "<script>" in "".join(ElementTree.fromstring(report.timeline.svg).itertext())


def test_warm_caches_change_nothing():
    def function(x, w):
        return x @ w.t().contiguous()

    args = torch.ones(4, 8), torch.ones(6, 8)
    cold = fxpasses.explain(function, *args)
    torch.compile(function, backend="fxpasses")(*args)
    assert cold.remarks and fxpasses.explain(function, *args).to_json() == cold.to_json()


def test_it_crosses_graph_breaks_forward_and_backward(gpu):
    first, second = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()

    def function(x):
        hidden = first(x.cuda())
        torch._dynamo.graph_break()
        return second(hidden).cpu()

    for _ in range(2):
        report = fxpasses.explain(function, torch.ones(2, 4))
        titles = {stage.graph for stage in report.stages if stage.stage == "post_grad"}
        assert titles == {f"graph {n} {part}" for n in (1, 2) for part in ("forward", "backward")}
        assert report.summary["after"]["copies"] == 3


def test_a_hazard_is_marked_at_both_ends_and_nowhere_else(gpu):
    side = torch.cuda.Stream()

    def racy(x, weight):
        with torch.cuda.stream(side):
            uploaded = weight.to("cuda", non_blocking=True)
        return x @ x @ uploaded

    report = fxpasses.explain(racy, torch.ones(8, 8).cuda(), torch.ones(8, 8).pin_memory())
    assert [hazard.kind for hazard in report.hazards] == ["race"]
    assert sorted((bar.kind, bar.has_hazard) for bar in report.before.bars if bar.kind != "wait") == [
        ("kernel", False),
        ("kernel", True),
        ("upload", True),
    ]
    assert not any(bar.has_hazard for bar in report.after.bars)


def test_measured_times_need_a_gpu_and_come_from_the_profiler(gpu):
    with pytest.raises(ValueError, match="needs a real GPU"):
        fxpasses.explain(torch.sin, torch.ones(2), measure=True)

    def event(name, kind, start, end):
        times = SimpleNamespace(start=start, end=end)
        return SimpleNamespace(name=name, device_type=kind, device_resource_id=7, time_range=times)

    kinds = torch.autograd.DeviceType
    events = [event("Memcpy HtoD (Pinned -> Device)", kinds.CUDA, 10, 30), event("gemm", kinds.CUDA, 30, 60)]
    schedule = from_events([*events, event("cudaStreamSynchronize", kinds.CPU, 20, 61)])
    assert [bar.kind for bar in schedule.bars] == ["upload", "kernel", "wait"]
    assert (schedule.kind, schedule.seconds) == ("measured", pytest.approx(51e-6))


def test_the_command_writes_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "explained.py").write_text(
        "import torch\nbuild = lambda: (lambda x: x.cuda().sin(), torch.ones(2))"
    )
    assert main(["explain", "explained:build", "--trace", "trace.json"]) == 0
    assert "<svg" in (tmp_path / "fxpasses-report.html").read_text() and (tmp_path / "trace.json").exists()
    assert main(["explain", "explained:build", "--out", "nowhere/report.html"]) == 2
    assert "cannot write a file at nowhere" in capsys.readouterr().err


def test_a_picture_shows_a_graph_or_a_neighbourhood():
    def calls(picture):
        return re.findall(r">(\w+) = ", picture.svg)

    module = capture(lambda x: x.sin().cos().exp().tanh().relu(), torch.ones(2), stage="post_grad")
    assert calls(fxpasses.draw(module)) == ["arg0_1", "sin", "cos", "exp", "tanh", "relu"]
    assert calls(fxpasses.draw(module.graph, around="exp", radius=1)) == ["cos", "exp", "tanh"]
    ElementTree.fromstring(
        fxpasses.draw(torch.fx.symbolic_trace(nn.TransformerEncoderLayer(4, 2).linear1)).svg
    )
    with pytest.raises(ValueError, match="no node 'log'"):
        fxpasses.draw(module, around="log")
