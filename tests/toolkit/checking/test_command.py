"""`fxpasses check` from the outside: on the card, and on the virtual GPU where there can be no card."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from fxpasses.cli import main

RACY = """
    import subprocess, sys, time, torch
    print("arguments", sys.argv[1:])
    subprocess.run(["echo", "a child"])
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = torch.ones(4, device="cuda")
    if "--wait" in sys.argv:
        torch.cuda.current_stream().wait_stream(side)
    y = x * 2
    y.to("cpu", non_blocking=True).sum()  #FXPasses : ignore [race, Host-Race]
    if "--fail" in sys.argv:
        raise KeyError("oops")
    while "--forever" in sys.argv:
        print("looping", flush=True)
        time.sleep(0.2)
"""
SLOW = """
    import torch
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(10))).cuda()
    large, small, pinned = torch.ones(20000), torch.ones(4), torch.ones(20000).pin_memory()
    for step in range(4):
        x = large.cuda()
        x += large.to("cuda", non_blocking=True)
        x += pinned.to("cuda", non_blocking=True)
        x.sum().item()
    [pinned[:4].to("cuda", non_blocking=True) for _ in range(50)]
    x.sum().item()
"""


@pytest.fixture(params=["card", "virtual"])
def check(request, tmp_path, monkeypatch, capfd):
    if request.param == "virtual":
        monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.chdir(tmp_path)

    def run(text, *words):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return main(["check", *words]), *capfd.readouterr()

    return run


def test_json_is_alone_on_stdout_and_a_silenced_hazard_is_counted_apart(check):
    status, out, err = check(RACY, "script.py", "--json", "--", "--json")
    report = json.loads(out)
    (hazard,), (silenced,) = report["hazards"], report["silenced"]
    assert (status, hazard["kind"], silenced["kind"]) == (1, "race", "host-race")
    assert hazard["second"] == {"filename": "script.py", "lineno": 9, "code": "y = x * 2"}
    assert "arguments ['--json']" in err and "a child" in err


def test_a_script_that_fails_is_never_a_pass(check):
    status, out, _ = check(RACY, "script.py", "--wait", "--fail")
    assert status == 2 and "arguments ['--wait', '--fail']" in out
    assert out.endswith("no hazards (1 silenced) before the script raised KeyError: 'oops'\n")


def test_slow_lines_are_named_and_do_not_fail(check):
    status, out, _ = check(SLOW, "--json", "script.py")
    found = {(each["kind"], each["line"]["lineno"], each["count"]) for each in json.loads(out)["slowdowns"]}
    assert found == {
        ("blocking-copy", 6, 4),
        ("pageable-copy", 7, 4),
        ("host-wait", 9, 4),
        ("small-copies", 10, 50),
    }
    assert status == 0


def test_a_script_that_never_touches_the_gpu_is_unchecked(check):
    assert check("pass", "script.py")[:2] == (0, "unchecked: the script did not use the GPU\n")


def test_a_long_run_is_stopped_even_as_a_background_job(check, request):
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, on_interrupt))
    status, out, _ = check("import time\nwhile True: time.sleep(0.1)", "--max-seconds", "0.5", "script.py")
    assert (status, out) == (
        0,
        "unchecked: the script did not use the GPU before it was stopped after 0.5 s\n",
    )


def test_ctrl_c_keeps_the_findings_so_far(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(RACY))
    command = [sys.executable, "-m", "fxpasses", "check", "script.py", "--forever"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert "looping\n" in process.stdout
        process.send_signal(signal.SIGINT)
        out = process.stdout.read()
    assert process.returncode == 1 and "script.py:6: x = torch.ones" in out
    assert out.endswith("1 hazard (1 silenced) before it was stopped by Ctrl-C\n")
