"""What users stored with a released version still opens. released/ holds a file of each format."""

import json
import pickle
from pathlib import Path

import pytest
import released_model
import torch

import fxpasses
from fxpasses.analysis import DeviceProfile
from fxpasses.cli import main

RELEASED = Path(__file__).with_name("released")


def test_a_pickled_module_goes_on_counting():
    with torch.serialization.safe_globals([released_model.Warmup]):
        assert torch.load(RELEASED / "module.pt")(torch.ones(1)) == 4


def test_a_checkpoint_goes_on_counting():
    fxpasses.persist_counters(model := released_model.Warmup(), torch.ones(1))
    model.load_state_dict(torch.load(RELEASED / "state_dict.pt"))
    assert model(torch.ones(1)) == 4


@pytest.mark.parametrize("name", ["offloaded_model.pt", "offloaded_model_2.pt", "offloaded_model_3.pt"])
def test_a_pickled_offloaded_model_opens_and_can_be_offloaded_again(gpu, name):
    model = torch.load(RELEASED / name, map_location="cpu", weights_only=False)
    trained = released_model.stack()
    released_model.train(trained, torch.optim.AdamW(trained.parameters(), lr=0.01), 2)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())
    x = torch.ones(2, 8)
    torch.testing.assert_close(fxpasses.offload(model, 700)(x.cuda()).cpu(), trained(x))


@pytest.mark.parametrize("name", ["offloaded_run.pt", "offloaded_run_2.pt"])
def test_an_offloaded_run_resumes(gpu, name):
    saved = torch.load(RELEASED / name, map_location="cpu")
    resumed, unbroken = fxpasses.offload(released_model.stack(), 700), released_model.stack()
    optimizer = torch.optim.AdamW(resumed.parameters(), lr=0.01)
    resumed.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    released_model.train(resumed, optimizer, 2)
    released_model.train(unbroken, torch.optim.AdamW(unbroken.parameters(), lr=0.01), 4)
    torch.testing.assert_close(resumed.cpu().state_dict(), unbroken.state_dict())


def test_a_pickled_pipeline_has_the_same_passes():
    pipeline = pickle.loads((RELEASED / "pipeline.pickle").read_bytes())
    added = ("repeat-uploads", "offload-activations", "gather-experts", "schedule-weights")
    added += ("chunk-activations", "stream-attention")
    assert [*map(type, pipeline)] == [
        type(each) for each in fxpasses.default_pipeline() if each.name not in added
    ]
    assert pipeline.uuid()


def test_a_profile_opens_whole(tmp_path):
    DeviceProfile.load(RELEASED / "profile.json").save(tmp_path / "again.json")
    again, released = (
        json.loads(path.read_text()) for path in (tmp_path / "again.json", RELEASED / "profile.json")
    )
    assert again.items() >= released.items()


def keys_in(data, path=""):
    if isinstance(data, dict):
        return {f"{path}.{key}" for key in data}.union(*(keys_in(v, f"{path}.{k}") for k, v in data.items()))
    return set().union(*(keys_in(item, path) for item in data)) if isinstance(data, list) else set()


@pytest.mark.parametrize("command", ["check", "explain"])
def test_a_report_has_every_field_that_it_had(command, tmp_path, capsys):
    if command == "check":
        (tmp_path / "racy.py").write_text(released_model.RACY)
        main(["check", "--json", str(tmp_path / "racy.py")])
        text = capsys.readouterr().out
    else:
        text = fxpasses.explain(released_model.layers, torch.ones(2, 2), torch.ones(2, 2)).to_json()
    now, then = json.loads(text), json.loads((RELEASED / f"{command}.json").read_text())
    assert now["format"] == then["format"] and keys_in(now) >= keys_in(then)
