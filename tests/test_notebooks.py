"""The notebooks other than the tour run, and their models learn."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.paths import ROOT

NOTEBOOKS = ROOT / "notebooks"


def printed_by(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, kernel_name="python3").execute()
    return "".join(o.get("text", "") for c in notebook.cells for o in c.get("outputs", []))


def figures(printed, label):
    return [float(part.split()[0]) for part in printed.split(f"{label}: ")[1:]]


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
    assert low <= figures(printed_by(name), label)[0] <= high


def test_two_edits_cure_the_vanishing_gradients():
    printed = printed_by("vanishing")
    before, after = figures(printed, "Held-out accuracy")
    assert before < 0.2 < 0.9 < after
    before, after = figures(printed, "First gradient over last")
    assert before < 1e-9 < 0.1 < after < 10


def test_the_three_broken_models_are_cured():
    printed = printed_by("debugging")
    dead, revived, mixed, apart, last = figures(printed, "Held-out accuracy")
    assert max(dead, mixed) < 0.6 < 0.85 < min(revived, apart, last)
    assert figures(printed, "Rows that fail") == [1, 0]


def test_minilm_loses_a_layer_and_still_runs():
    printed = printed_by("onnx")
    assert 7 < figures(printed, "Megabytes saved")[0] < 7.5  # A layer has 1.77 million weights.
    assert figures(printed, "Largest difference")[0] < 1e-4
