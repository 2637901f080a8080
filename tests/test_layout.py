"""Which folder may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ALLOWED = {"analysis": ("fxpasses.analysis",), "passes": ("fxpasses.analysis", "fxpasses.passes")}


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
