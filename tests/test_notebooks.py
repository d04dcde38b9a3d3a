"""Each notebook runs as it is stored, in its own kernel, without external data."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
for_each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@for_each_notebook
def test_a_notebook_is_stored_without_outputs_and_starts_with_its_parameters(path):
    cells = get_code_cells(nbformat.read(path, 4))
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert cells[0].metadata.tags == ["parameters"]


@for_each_notebook
def test_a_notebook_runs_and_shows_tables_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in get_code_cells(notebook) for output in cell.outputs]
    assert {"image/png", "text/html"} <= {kind for o in outputs for kind in o.get("data", ())}
