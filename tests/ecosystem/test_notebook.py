import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

pytestmark = pytest.mark.ecosystem


def test_the_example_notebook_shows_a_bar_a_summary_a_plot_and_tables(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    text = "".join(each.get("text", "") for each in outputs)
    pages = [each.data["text/html"] for each in outputs if "text/html" in each.get("data", {})]
    assert "100%|" in text
    assert "epoch 8/8, loss" in text
    assert "<b>MLPClassifier" in pages[0]
    assert "val_accuracy" in pages[1]
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 1
    assert (tmp_path / "digits-report.html").exists()
