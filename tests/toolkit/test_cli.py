import textwrap

import pytest

from fxpasses.cli import main

pytest_plugins = ["pytester"]

MODELS = """
    import torch
    def only_a_model(): return abs
    def failing(): return 1 / 0
    def tiny(): return lambda x: x.cuda() + 1, torch.ones(2)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: (tmp_path / name).write_text(textwrap.dedent(text))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "absent.py"], "no such script: absent.py"),
        (["check", "--devices", "0", "models.py"], "--devices must be from 1"),
        (["check", "--max-seconds", "0", "models.py"], "--max-seconds must be above 0"),
        (["check", "--card", "h1000", "models.py"], "The cards are"),
        (["explain", "models:failing"], "the factory models:failing raised ZeroDivisionError"),
        (["emit", "models:failing", "--option", "fast"], "expected --option NAME=VALUE"),
        (["emit", "models:failing", "--option", "always_overlap=perhaps"], "must be True or False"),
        (["explain", "models:failing", "--option", "speed=1"], "speed"),
        (["explain", "models:tiny", "--out", "/dev/full"], "cannot write /dev/full: No space left"),
        (["emit", "models"], "expected module:factory"),
        (["emit", "models:absent"], "has no attribute 'absent'"),
        (["emit", "models:only_a_model"], "must return (model, example inputs)"),
        (["demo", "--arch", "sm_70"], "sm_80, sm_90, sm_100"),
        (["demo", "--out", "models.py"], "File exists"),
    ],
)
def test_bad_input_gets_one_line(write, capsys, words, message):
    write("models.py", MODELS)
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_card_and_options_as_people_type_them(write, capsys):
    write("models.py", MODELS)
    assert main(["explain", "models:tiny", "--card", " L4", "--option", " Always-Overlap = TRUE"]) == 0
    printed = capsys.readouterr().out
    assert "NVIDIA L4" in printed and "upload stream" in printed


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
