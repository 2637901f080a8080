"""The package as a user gets it: built, installed, and run from a folder of the user's own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.inductor, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "-q")
FOLDERS = {"toolkit": "", "analysis": "analysis", "runtime": "runtime", "passes": "passes"}
USER_SCRIPT = """
import sys, torch, analysis, passes

x = torch.ones(2, 2)
assert torch.compile(lambda x: x @ x, backend="fxpasses")(x).tolist() == [[2, 2], [2, 2]]
assert not torch.cuda.is_initialized()
assert (analysis.OWNER, passes.OWNER) == ("user", "user")
print(sys.modules["fxpasses.passes"].__file__)
"""
CUDA_SCRIPT = """
import sys, torch
print(torch.ones(4, device="cuda").sum().item(), sys.modules["fxpasses_card"].__file__)
"""


def run(*command, cwd, **settings):
    done = subprocess.run(command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_a_wheel(source):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = (source / "dist").iterdir()
    return wheel


def as_a_git_url(source):
    git = ("git", "-c", "user.name=fxpasses", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_a_wheel, as_a_git_url])
def test_it_works_beside_the_users_own_analysis_and_passes(tmp_path, package):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", site, package(source), cwd=tmp_path)
    for folder in ("analysis", "passes"):
        (project / folder).mkdir(parents=True)
        (project / folder / "__init__.py").write_text("OWNER = 'user'")
    (project / "main.py").write_text(USER_SCRIPT)

    modules = {
        site / "fxpasses" / inner / path.relative_to(ROOT / folder)
        for folder, inner in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(site.rglob("*.py")) == modules
    loaded = run(sys.executable, "main.py", cwd=project, PYTHONPATH=str(site))
    assert Path(loaded.strip()).is_relative_to(site)
    (project / "on_the_card.py").write_text(CUDA_SCRIPT)
    simulate = (sys.executable, "-m", "fxpasses", "simulate", "--card", "l4", "on_the_card.py")
    total, loaded = run(*simulate, cwd=project, PYTHONPATH=str(site)).split()
    assert total == "4.0" and Path(loaded).is_relative_to(site)
