import json
import textwrap

import pytest

from fxpasses.cli import main

pytest_plugins = ["pytester"]

RACY = """
    import sys, torch
    print("arguments", sys.argv[1:])
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    if "--wait" in sys.argv:
        torch.cuda.current_stream().wait_stream(side)
    y = x * 2
    if "--fail" in sys.argv:
        raise KeyError("oops")
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: (tmp_path / name).write_text(textwrap.dedent(text))


def test_check_prints_both_lines_and_fails(write, capsys):
    write("racy.py", RACY)
    assert main(["check", "racy.py"]) == 1
    printed = capsys.readouterr().out
    assert "racy.py:6: x = torch.ones" in printed and "racy.py:9: y = x * 2" in printed
    assert main(["check", "racy.py", "--wait"]) == 0
    assert capsys.readouterr().out == "arguments ['--wait']\nno hazards\n"


@pytest.mark.parametrize("words", [["--json", "racy.py"], ["racy.py", "--json"]])
def test_check_gives_json_alone_on_stdout(write, capsys, words):
    write("racy.py", RACY)
    assert main(["check", *words, "--", "--json"]) == 1
    printed = capsys.readouterr()
    (hazard,) = json.loads(printed.out)["hazards"]
    assert (hazard["kind"], hazard["second"]) == (
        "race",
        {"filename": "racy.py", "lineno": 9, "code": "y = x * 2"},
    )
    assert "arguments ['--json']" in printed.err


def test_a_script_that_fails_is_never_a_pass(write, capsys):
    write("racy.py", RACY)
    assert main(["check", "racy.py", "--wait", "--fail"]) == 2
    assert "no hazards before the script raised KeyError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "absent.py"], "no such script: absent.py"),
        (["check", "--devices", "0", "models.py"], "--devices must be from 1"),
        (["emit", "models"], "expected module:factory"),
        (["emit", "models:absent"], "has no attribute 'absent'"),
        (["emit", "models:only_a_model"], "must return (model, example inputs)"),
        (["demo", "--arch", "sm_70"], "sm_80, sm_90, sm_100"),
        (["demo", "--out", "models.py"], "File exists"),
    ],
)
def test_bad_input_gets_one_line(write, capsys, words, message):
    write("models.py", "def only_a_model(): return abs")
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.inductor
def test_emit_takes_a_users_model(write, capsys, tmp_path):
    write(
        "my_model.py",
        """
        import torch
        def build():
            layer = torch.nn.Linear(4, 4).cuda()
            return lambda x: layer(x.cuda()).tanh(), torch.ones(2, 4)
        def random():
            return lambda x: torch.rand_like(x.cuda()), {"x": torch.ones(4)}
        """,
    )
    assert (
        main(["emit", "my_model:build", "--backward", "--dynamic", "--arch", "SM_80", "--out", "code"]) == 0
    )
    assert "match eager" in capsys.readouterr().out
    assert list((tmp_path / "code" / "backward").glob("*.cubin"))
    assert main(["emit", "my_model.py:random"]) == 1
    assert "the results differ" in capsys.readouterr().out


def test_the_demo_shows_overlap_and_checks_it(write, capsys, tmp_path):
    assert main(["demo"]) == 0
    before, after = capsys.readouterr().out.split("after (fxpasses)")
    assert "upload stream" not in before
    assert "upload stream" in after and "match eager" in after and "no stream hazards" in after
    assert "start_transfer" in (tmp_path / "fxpasses-out" / "forward.py").read_text()


def test_the_fixture_fails_a_test_with_a_hazard(pytester):
    pytester.makepyfile(
        """
        import pytest, torch

        def test_racy(virtual_gpu):
            torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum()

        @pytest.mark.virtual_gpu(devices=2)
        def test_safe(virtual_gpu):
            assert torch.ones(4, device="cuda:1").sum().item() == 4
        """
    )
    result = pytester.runpytest_subprocess("-p", "no:xdist")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["host-race:*"])
