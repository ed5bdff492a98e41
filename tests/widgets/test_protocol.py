"""The kernel and the browser share one definition of their messages."""

import runpy
from pathlib import Path

import anywidget
import pytest

from workbench.widgets import views
from workbench.widgets.protocol.grid import GridTraits
from workbench.widgets.protocol.panels import ChartTraits, CodeTraits

GENERATOR = Path(__file__).parents[2] / "extension/generate_protocol.py"


def test_the_typescript_is_current():
    generator = runpy.run_path(str(GENERATOR))
    stored = generator["TARGET"].read_text(encoding="utf-8")
    assert stored == generator["typescript"](), "Run `make protocol`."


@pytest.mark.parametrize(
    ("widget", "traits"),
    [(views.Grid, GridTraits), (views.Chart, ChartTraits), (views.CodeListings, CodeTraits)],
)
def test_a_widget_has_the_traits_that_its_view_expects(widget, traits):
    own = widget.class_traits(sync=True).keys() - anywidget.AnyWidget.class_traits().keys()
    declared = {name: widget.__annotations__[name] for name in own if not name.startswith("_")}
    assert declared == traits.__annotations__
