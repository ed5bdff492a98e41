"""The notebooks other than the tour run, and their models learn."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.mark.parametrize(
    ("name", "label", "low", "high"),
    [
        ("residual_cnn", "Held-out accuracy", 0.9, 1),
        ("surgery", "Held-out accuracy", 0.85, 1),
        ("lstm", "the last value", 0, 0.2),
        ("gpt", "that are right", 0.95, 1),
        ("nbeats", "the last value", 0, 0.1),
    ],
)
def test_the_model_learns(name, label, low, high):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, kernel_name="python3").execute()
    printed = "".join(o.get("text", "") for c in notebook.cells for o in c.get("outputs", []))
    assert low <= float(printed.partition(f"{label}: ")[2].split()[0]) <= high
