import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
}
FIRST_EXAMPLE = EXAMPLES.pop("README-0")


@pytest.mark.download
@pytest.mark.slow
def test_the_readmes_first_example_runs_on_the_card(tmp_path):
    (script := tmp_path / "example.py").write_text(FIRST_EXAMPLE)
    done = subprocess.run(
        [sys.executable, "-m", "fxpasses", "simulate", script], capture_output=True, text=True
    )
    assert "Paris" in done.stdout and "A step sends" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    assert "fxpasses" in runpy.run_path(str(script), run_name="__main__")


REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))


def test_every_exported_name_has_a_docstring_of_its_own():
    for _, name, value in REFERENCE["exported"]():
        # A dataclass with none gets its signature for one.
        assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name


def test_the_reference_is_up_to_date():
    assert REFERENCE["PAGE"].read_text() == REFERENCE["page"](), "run `make docs`"
