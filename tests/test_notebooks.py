"""The notebooks run, and their models learn."""

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from tests.support.paths import ROOT


@pytest.fixture(scope="module")
def execute():
    """Runs a notebook in an empty namespace. They share a kernel, since imports take seconds."""
    kernel = KernelManager(kernel_name="python3")
    kernel.client_class = "jupyter_client.asynchronous.AsyncKernelClient"

    def execute(name):
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
        notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
        client = NotebookClient(notebook, km=kernel)
        try:
            return client.execute()
        finally:
            client.kc.stop_channels()

    yield execute
    kernel.shutdown_kernel(now=True)


def printed_by(notebook):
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
def test_the_model_learns(execute, name, label, low, high):
    assert low <= figures(printed_by(execute(name)), label)[0] <= high


def test_two_edits_cure_the_vanishing_gradients(execute):
    printed = printed_by(execute("vanishing"))
    before, after = figures(printed, "Held-out accuracy")
    assert before < 0.2 < 0.9 < after
    before, after = figures(printed, "First gradient over last")
    assert before < 1e-9 < 0.1 < after < 10


def test_the_three_broken_models_are_cured(execute):
    printed = printed_by(execute("debugging"))
    dead, revived, mixed, apart, last = figures(printed, "Held-out accuracy")
    assert max(dead, mixed) < 0.6 < 0.85 < min(revived, apart, last)
    assert figures(printed, "Rows that fail") == [1, 0]


def test_minilm_loses_a_layer_and_still_runs(execute):
    printed = printed_by(execute("onnx"))
    assert 7 < figures(printed, "Megabytes saved")[0] < 7.5  # A layer has 1.77 million weights.
    assert figures(printed, "Largest difference")[0] < 1e-4


def test_patching_gpt2_agrees_with_hooks(execute):
    printed = printed_by(execute("patching"))
    clean, corrupt = figures(printed, "Mary over John")
    assert corrupt < 0 < clean
    assert figures(printed, "from hooks")[0] < 1e-4
    assert figures(printed, "first layer") + figures(printed, "last layer") == pytest.approx(
        [1, 1], abs=0.05
    )


def test_minilm_is_pruned_fine_tuned_and_saved(execute):
    printed = printed_by(execute("pruning"))
    pruned, tuned = (figures(printed, f"after {step}")[0] for step in ("pruning", "fine-tuning"))
    assert tuned < pruned < 0.15
    assert 80 <= figures(printed, "Megabytes")[0] <= 83  # It had 90.


def test_the_tour_runs_learns_and_exports_as_readable_tables(execute):
    tour = execute("tour")
    html, _ = HTMLExporter().from_notebook_node(tour)

    parts = printed_by(tour).split("Accuracy: ")[1:]
    before, after = (float(part.split("%")[0]) for part in parts)
    assert 60 < before < after
    assert after >= 97
    assert html.count("BasicBlock</td>") == 8
    assert "widget-view" not in html
