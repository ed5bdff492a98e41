"""The still picture that a saved notebook shows."""

import io
import math
import re
from base64 import b64decode
from collections import OrderedDict
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import workbench as wb
from tests.support.models import mlp
from workbench.widgets.charts.figures import metric_axis, plot, step_axis
from workbench.widgets.charts.over_steps import line
from workbench.widgets.still.svg import panels_as_svg

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(2))
Y = (X[:, 0] > 0).long()


def still(view):
    """What the browser has, and would save."""
    carrier = view.screen.panels.still._carrier
    return carrier.text + carrier.charts


def cells(html):
    rows = re.findall("<tr>(.*?)</tr>", html.partition("<tbody>")[2])
    return [[cell.strip() for cell in re.findall("<td.*?>(.*?)</td>", row)] for row in rows]


def pictures(html):
    """By name, the last picture of each chart. Parsing it proves that it is well-formed."""
    found = re.findall('<img alt="(.*?)" src="data:image/svg.xml;base64,(.*?)"', html)
    return {name: ElementTree.fromstring(b64decode(data)) for name, data in found}


def test_it_follows_edits_a_batch_and_training(show):
    view = show(mlp(), data=(X, Y))
    bench = view.bench
    bench.set("0", out_features=9)
    assert cells(still(view))[1] == ["linear", "0", "4, 9", "45", "32×9"]
    assert not pictures(still(view))

    gradient = bench.run_batch().gradients["0"]
    assert float(cells(still(view))[1][-1]) == pytest.approx(
        gradient.square().mean().sqrt().item(), 0.05
    )
    assert list(pictures(still(view))) == ["Gradient flow", "Activations"]

    bench.replace("1", "gelu")
    assert cells(still(view))[2][0] == "gelu"
    assert "of one batch, from before the last change" in still(view)

    run = bench.fit(epochs=3, every=1, progress=False)
    assert re.search(f"3 steps, 3 recorded .* loss {run.metrics['loss'].iloc[-1]:.3g}", still(view))
    assert "are of step 2." in still(view)
    assert {"Loss", "Gradient map", "Updates"} < pictures(still(view)).keys()


def test_without_widgets_it_is_the_same(show, monkeypatch):
    view = show(mlp(), data=(X, Y))
    run = view.bench.fit(epochs=3, every=1, progress=False)
    live = [each._repr_mimebundle_()["text/html"] for each in (view.bench, run)]
    for module in ("workbench", "run"):
        monkeypatch.setattr(f"workbench.api.{module}.widgets_can_run", lambda: False)
    of_bench, of_run = (each._repr_mimebundle_()["text/html"] for each in (view.bench, run))
    assert cells(of_bench) == cells(live[0])
    assert pictures(of_bench).keys() == pictures(live[0]).keys()
    assert live[1].startswith(of_run.removesuffix("</p>"))


def test_a_large_model_and_a_long_run_keep_it_small(show):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(100)]
    view = show(nn.Sequential(*blocks), X)
    with wb.watch(view.bench.model, every=1) as run:
        for _ in range(3):
            view.bench.model(X).sum().backward()
        for step, loss in enumerate(torch.rand(3000).tolist()):
            run._timeline.log(step, "loss", loss)
    html = still(view)
    assert "Loss" in pictures(html)
    assert len(html.encode()) < 70_000
    assert [row[1] for row in cells(html) if row[0] == "sequential"][1:] == list(
        map(str, range(100))
    )
    assert f"leaves out the deepest {301 - len(cells(html))} rows" in html


@pytest.mark.filterwarnings("ignore:Training stopped")
@pytest.mark.parametrize("scale", [1, 0, 1e30, math.nan])
def test_any_run_is_drawn_and_names_stay_text(show, scale):
    name = '<script>"&\x01'
    model = nn.Sequential(OrderedDict({name: nn.Linear(4, 2), "act": nn.ReLU()}))
    with torch.no_grad():
        model[0].weight *= scale
    view = show(model, data=(X, Y))
    run = view.bench.fit(epochs=3, every=1, progress=False)
    for html in (still(view), run._repr_mimebundle_()["text/html"]):
        assert "<script" not in html
        assert '<script>"&' in "".join(pictures(html)["Gradient flow"].itertext())
        for picture in pictures(html).values():
            assert not re.search("nan|inf", "".join(each.get("d", "") for each in picture))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 3000), st.integers(0, 2**32 - 1))
def test_a_thinned_curve_has_its_extremes_where_the_axis_says(count, seed):
    values = np.random.default_rng(seed).normal(size=count)
    curve = line(np.arange(count, dtype=float), values, "loss", {"color": "red"})
    figure = plot([curve], xaxis=step_axis(), yaxis=metric_axis("loss", values - values.max()))
    picture = ElementTree.fromstring(next(panels_as_svg(figure, "Loss")))

    ticks = [
        (float(t.text), float(t.get("y")) - 3) for t in picture if t.get("text-anchor") == "end"
    ]
    path = next(each.get("d") for each in picture if each.get("stroke") == "red")
    heights = np.array(re.findall(r"\d+", path), float)[1::2]
    read = np.polyval(np.polyfit(*np.array(ticks).T[::-1], 1), heights)
    wanted = [values[0], values[-1], values.min(), values.max()]
    assert [read[0], read[-1], read.min(), read.max()] == pytest.approx(
        wanted, abs=np.ptp(values) / 40
    )


def test_a_heat_map_has_the_first_row_on_top_and_large_gradients_bright():
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4))
    nn.init.constant_(model[1].weight, 1e-4)
    with wb.watch(model, every=1) as run:
        model(X.clone().requires_grad_()).sum().backward()
    picture = pictures(run._repr_mimebundle_()["text/html"])["Gradient map"]
    source = next(each.get("href") for each in picture if each.tag.endswith("image"))
    pixels = np.array(Image.open(io.BytesIO(b64decode(source.partition(",")[2]))).convert("RGB"))
    assert [row[0].tobytes().hex() for row in pixels] == ["440154", "fde725", "fde725"]
