from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def kinds_of_output(notebook):
    return [
        {kind for output in cell.get("outputs", ()) for kind in output.get("data", [output.get("name")])}
        - {"stderr"}
        for cell in notebook.cells
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs_and_has_its_outputs_committed(path):
    notebook = nbformat.read(path, as_version=4)
    committed = kinds_of_output(notebook)
    NotebookClient(notebook, timeout=600).execute()
    assert any(committed) and kinds_of_output(notebook) == committed
