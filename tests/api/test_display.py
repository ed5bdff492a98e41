"""A bench where widgets cannot run."""

import json
import subprocess
import sys

import ipywidgets

import workbench as wb
from tests.support.models import cnn, images
from tests.support.paths import ROOT


def test_the_printed_bench():
    assert repr(wb.Workbench(cnn().features)).splitlines() == [
        "depth  module         name  options       parms                   buffers",
        "0      sequential",
        "1        conv2d       0     1, 4, 3       weight 4×1×3×3, bias 4",
        "1        batchnorm2d  1     4             weight 4, bias 4        "
        "running_mean 4, running_var 4, num_batches_tracked scalar",
        "1        relu         2     inplace=True",
    ]


def test_the_widget_comes_with_a_static_table_in_which_names_stay_text():
    bench = wb.Workbench(cnn(), images())
    bench.rename("head", "<img src=x onerror=alert(1)>")
    bundle = bench._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "&lt;img" in bundle["text/html"]
    assert "<img" not in bundle["text/html"]
    assert "5×4×6×6" in bundle["text/html"]


def test_closing_releases_every_widget():
    from ipywidgets.widgets.widget import _instances

    wb.Workbench(cnn(), images())._repr_mimebundle_()  # The libraries of code stay.
    before = set(_instances)
    bench = wb.Workbench(cnn(), images())
    bench._repr_mimebundle_()
    bench.close()
    bench.remove("head")
    assert set(_instances) == before


def test_a_second_screen_adds_little_to_what_a_page_must_load():
    def state_after_a_screen():
        wb.Workbench(cnn(), images())._repr_mimebundle_()
        return len(json.dumps(ipywidgets.Widget.get_manager_state()))

    ipywidgets.Widget.close_all()
    first, both = state_after_a_screen(), state_after_a_screen()
    assert first > 2e6
    assert both - first < 3e5


def test_the_engine_needs_no_widget_library():
    script = """
import sys
sys.modules.update(dict.fromkeys(["plotly", "ipywidgets", "anywidget", "IPython", "traitlets"]))
sys.modules.update(dict.fromkeys(["safetensors", "openpyxl"]))
import torch, workbench as wb
bench = wb.Workbench([(0, "linear", "", "4, 3")], torch.ones(2, 4))
bench.set("", out_features=5)
print(len(bench.run_batch().frame()), sorted(bench._repr_mimebundle_()))
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.stdout == "6 ['text/html', 'text/plain']\n", result.stderr


def test_the_toolbars_device_menu_moves_the_model_or_says_why_not(monkeypatch):
    monkeypatch.setattr(
        "workbench.widgets.panels.toolbar.available_devices", lambda: ["cpu", "meta"]
    )
    bench = wb.Workbench(cnn(), images())
    bench._repr_mimebundle_()
    menu = bench._screen.panels.toolbar._device

    menu.value = "meta"

    assert "holds no values" in bench._screen.panels.status._text.value
    assert menu.value == "cpu"
