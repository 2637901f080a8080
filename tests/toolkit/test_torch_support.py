"""What importing fxpasses does on this torch, on an untested one, and on one that lacks a hook."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

from fxpasses.passes import TorchSupportWarning
from fxpasses.passes.inductor import patches
from fxpasses.passes.infra import torch_support

pytestmark = pytest.mark.inductor
SCRIPT = """
import json, sys, warnings, torch, torch._inductor.compile_fx
{change}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import fxpasses

    report = {{"cuda": torch.cuda.is_initialized(), "loaded": list(sys.modules), "ran": []}}
    pipeline = fxpasses.Pipeline([fxpasses.default_pipeline(), lambda graph: report["ran"].append(1)])
    x, options = torch.ones(2, 2), {{"fxpasses.pipeline": pipeline}}
    results = [torch.compile(lambda x: x @ x, backend="fxpasses", options=options)(x)]
    with fxpasses.register(pipeline):
        results.append(torch.compile(lambda x: x @ x.t())(x))
assert [result.tolist() for result in results] == [[[2, 2], [2, 2]]] * 2
report["warnings"] = [str(w.message) for w in caught if w.category is fxpasses.passes.TorchSupportWarning]
print(json.dumps(report))
"""


def in_a_new_process(change):
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT.format(change=change)]))


def test_an_untested_torch_gets_one_warning_and_the_passes():
    report = in_a_new_process("torch.__version__ = torch.torch_version.TorchVersion('2.99.0')")
    (warning,) = report["warnings"]
    assert "2.99.0" in warning and "FXPASSES_DISABLE" in warning
    assert len(report["ran"]) == 2
    assert not report["cuda"]
    assert not {"fxpasses.virtual", "fxpasses.emit", "fxpasses.explain"} & set(report["loaded"])


def test_a_missing_hook_gets_one_warning_and_stock_inductor():
    report = in_a_new_process("del torch._inductor.graph.GraphLowering.mark_buffer_mutated")
    (warning,) = report["warnings"]
    assert "lacks torch._inductor.graph.GraphLowering.mark_buffer_mutated" in warning
    assert report["ran"] == []


@pytest.mark.parametrize(
    ("version", "count"),
    [("2.10.0", 1), ("2.11.0+cpu", 0), ("2.16.1", 0), ("2.16.0a0+git1", 0), ("3.0.0", 1)],
)
def test_patch_releases_and_local_builds_count_as_their_release(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch_support.missing_hook.__wrapped__() is None
    assert sum(w.category is TorchSupportWarning for w in caught) == count


def test_only_a_method_that_is_checked_for_can_be_wrapped():
    from torch._inductor.graph import GraphLowering

    graph = object.__new__(GraphLowering)
    patches.wrap_method(graph, "finalize", lambda graph, finalize: "wrapped")
    assert (
        graph.finalize() == "wrapped"
        and "finalize" in torch_support.HOOKS["torch._inductor.graph:GraphLowering"]
    )
    with pytest.raises(ValueError, match="WRAPPED_METHODS"):
        patches.wrap_method(graph, "run_node", print)
