"""Which folder may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ALLOWED = {
    "analysis": ("fxpasses.analysis",),
    "runtime": ("fxpasses.analysis", "fxpasses.runtime"),
    "passes": ("fxpasses.analysis", "fxpasses.runtime", "fxpasses.passes"),
}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_those_below_it(folder):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= len(path.relative_to(ROOT / folder).parts)
                imported.add(node.module or "")
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert "torch" in imported
    assert [
        name for name in imported if name.startswith("fxpasses") and not name.startswith(ALLOWED[folder])
    ] == []


def test_no_pass_reads_an_argument_by_its_position_alone():
    sources = [*(ROOT / "passes").rglob("*.py")]
    assert len(sources) > 20 and [path.name for path in sources if ".args[" in path.read_text()] == []


def test_every_module_has_a_docstring():
    sources = [path for folder in (*ALLOWED, "toolkit") for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in sources if not ast.get_docstring(ast.parse(path.read_text()))] == []
