"""Each script gets its verdict on the card. The virtual GPU gives the same one, or refuses by name."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import check_scripts
import pytest
import stream_programs
import torch

import fxpasses
from fxpasses.virtual import NotModelledError

VERDICTS = check_scripts.VERDICTS | {name: kind for name, (_, kind) in stream_programs.PROGRAMS.items()}


@pytest.mark.inductor
def test_each_script_gets_its_verdict_on_the_card(tmp_path):
    files = {
        name: (check_scripts if name in check_scripts.VERDICTS else stream_programs).__file__
        for name in VERDICTS
    }
    script = [Path(__file__).with_name("run_each.py"), tmp_path, json.dumps(files)]
    done = subprocess.run(
        [sys.executable, "-m", "fxpasses", "check", "--json", "--devices", "2", *script],
        capture_output=True,
        text=True,
    )
    report = json.loads(done.stdout)
    assert report["error"] is None, done.stderr
    assert not (errors := json.loads((tmp_path / "errors.json").read_text())), "\n".join(errors.values())
    found = {(Path(hazard["first"]["filename"]).stem, hazard["kind"]) for hazard in report["hazards"]}
    assert found == {(name, kind) for name, kind in VERDICTS.items() if kind}


# Reads through an array that numpy got earlier pass no hook.
UNSEEN = {"download_read_by_numpy_view_racy", "download_read_by_file_write_racy"}


@pytest.mark.parametrize("name", sorted(check_scripts.VERDICTS.keys() - UNSEEN))
def test_the_virtual_gpu_is_right_or_refuses(name):
    threads = set(threading.enumerate())
    try:
        with fxpasses.virtual_gpu(devices=2) as gpu:
            getattr(check_scripts, name)()
            for thread in set(threading.enumerate()) - threads:
                if not thread.daemon:
                    thread.join()
    except NotModelledError as refusal:
        assert "fxpasses check" in str(refusal)
        assert any(
            word in name
            for word in ("graph", "parallel", "ddp", "triton", "statistics", "compiled", "overhead")
        )
    else:
        assert {hazard.kind for hazard in gpu.hazards} == {VERDICTS[name]} - {None}
    finally:
        torch.set_default_device(None)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
