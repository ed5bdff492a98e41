"""The Profile button, its columns, its tab and its colours in the graph."""

import json

import pytest
import torch
from torch import nn

from tests.support.models import Block
from workbench.analysis.profiling import timing
from workbench.widgets.graph.colourings import COLOURINGS, Sources

X = torch.randn(16, 4)


@pytest.fixture
def view(show, monkeypatch):
    monkeypatch.setattr(timing, "_ENOUGH", ((1, 0.0),))
    return show(nn.Sequential(nn.Linear(4, 4), Block()), X, target=X)


def saved_colours(view):
    session = view.bench._session
    keys = session.keys_of(["1:add"])
    sources = Sources(session.view, None, {key: path for path, key in keys.items()}, {})
    (colouring,) = (each for each in COLOURINGS if each.name == "Saved memory")
    return colouring.values(sources), colouring.is_stale(sources)


def test_the_button_fills_the_grid_the_charts_and_the_graph(view):
    view.control("Measure each row's time and memory").click()
    tab = view.screen.panels.profile
    assert view.screen.panels.overview.tabs.current == "Profile"
    assert "Profiled one step" in view.status
    assert "256 bytes" in json.dumps(view.rows["0"])
    view.control("What the icicle chart divides").value = "saved"
    (bars,) = json.loads(tab.chart.figures[0])["data"]
    values, is_stale = saved_colours(view)
    assert {path: n for path, n in values.items() if n} == dict(
        zip(bars["ids"], bars["x"], strict=True)
    )
    assert (values["1:mul_2"] > 0, is_stale) == (True, False)
    tab.chart._handle_custom_msg({"path": "1.inner"}, [])
    assert view.screen.selection.keys == view.keys(["1.inner"])


@pytest.mark.parametrize(
    "change",
    [
        lambda bench: bench.replace("1.act", "gelu"),
        lambda bench: bench.model.eval(),
        lambda bench: bench.model.double(),
        lambda bench: bench.model[0].requires_grad_(False),
        lambda bench: setattr(bench, "optimizer", "sgd"),
    ],
)
def test_nothing_is_shown_as_current_after_a_change(view, change):
    view.bench.profile()
    tab = view.screen.panels.profile
    view.control("Will it fit?").click()
    assert "Yes: a batch of 16 fits in 24 GB" in tab._forecast.value
    assert "before the last change" not in tab._summary.value
    change(view.bench)
    view.screen.updates.catch_up()
    assert "before the last change" in tab._summary.value
    assert (tab._forecast.value, saved_colours(view)[1]) == ("", True)


def test_a_model_on_the_meta_device_gets_a_prediction(show):
    view = show(nn.Sequential(nn.Linear(4, 10**9, device="meta")), X)
    view.control("Measure each row's time and memory").click()
    assert "Predicted a peak of" in view.status
    view.control("The GPU's memory").value = "lots"
    view.control("Will it fit?").click()
    assert "Memory is a size such as" in view.status
