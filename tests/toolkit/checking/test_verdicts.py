"""Each script gets its verdict on the card. The virtual GPU gives the same one, or refuses by name."""

import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import check_scripts
import library_programs
import pytest
import stream_programs
import torch

import fxpasses
from fxpasses.checking.findings import Ending
from fxpasses.checking.on_the_card import check_on_the_card
from fxpasses.checking.trace_reader import TraceReader
from fxpasses.virtual import NotModelledError

VERDICTS = check_scripts.VERDICTS | {name: kind for name, (_, kind) in stream_programs.PROGRAMS.items()}


def hazards_on_the_card(monkeypatch, names):
    """For each `module:function`."""
    found, errors = {}, []

    def on_finished(reader, name, error):
        found[name.partition(":")[2]] = reader.checker.hazards
        errors.extend(filter(None, [error]))
        reader.checker._hazards.clear()

    monkeypatch.setattr(TraceReader, "on_finished", on_finished, raising=False)
    findings = check_on_the_card(
        [str(Path(__file__).with_name("run_each.py")), *names], "h100", 2, None, sys.stdout
    )
    assert findings.ending.error is None and not errors, "\n".join(errors)
    assert len(found) == len(names)
    return found


@pytest.mark.inductor
def test_each_script_gets_its_verdict_on_the_card(monkeypatch):
    names = [f"check_scripts:{name}" for name in check_scripts.VERDICTS]
    found = hazards_on_the_card(
        monkeypatch, names + [f"stream_programs:{name}" for name in stream_programs.PROGRAMS]
    )
    kinds = {name: {hazard.kind for hazard in hazards} for name, hazards in found.items()}
    assert kinds == {name: {kind} - {None} for name, kind in VERDICTS.items()}


def test_libraries_raise_no_false_alarm_and_a_wait_taken_out_of_each_is_found(monkeypatch):
    programs = library_programs.PROGRAMS | library_programs.BROKEN
    names = [f"library_programs:{name}" for name, package in programs.items() if find_spec(package)]
    found = hazards_on_the_card(monkeypatch, names)
    assert not [str(each) for name in library_programs.PROGRAMS for each in found.get(name, [])]
    assert not [name for name in library_programs.BROKEN if found.get(name) == []]


def test_ranks_get_nccls_values_and_each_of_two_missing_waits_is_found(tmp_path):
    script = [str(Path(__file__).with_name("ranks.py")), str(tmp_path / "store")]
    findings = check_on_the_card(script, "h100", 2, 600, sys.stdout)
    assert findings.ending == Ending()
    marks = {hazard.second.comment for hazard in findings.hazards}
    assert marks == {"# before the wait", "# before the weights are gathered"}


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
