"""Each notebook runs from top to bottom, asserting its own claims, and is committed ready to read."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_it_runs_and_its_claims_hold(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # The kernel then draws inline.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # With no installed kernel to choose from, "python3" is this interpreter's.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    assert kernel.kernel_spec.argv[0] == sys.executable

    notebook = nbformat.read(path, as_version=4)
    committed = pictures(notebook)
    client = NotebookClient(notebook, km=kernel, timeout=240)
    client.execute(cwd=tmp_path, cleanup_kc=True)
    assert pictures(notebook) == committed


@each_notebook
def test_it_is_committed_run_small_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(re.search(r"^assert ", cell.source, re.MULTILINE) for cell in cells)
    assert pictures(notebook) > 0
    assert path.stat().st_size < 250_000
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.metadata for cell in cells)
    assert not any(
        output.output_type == "error" or output.get("name") == "stderr" for output in outputs(notebook)
    )


def test_the_manual_lists_every_notebook():
    listed = re.findall(r"`notebooks/(\w+\.ipynb)`", (ROOT / "docs" / "examples.md").read_text("utf-8"))
    assert NOTEBOOKS
    assert set(listed) == {path.name for path in NOTEBOOKS}
