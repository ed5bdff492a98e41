"""A run's charts show the figures of its frame."""

import json
import math
from collections import OrderedDict

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.support.models import mlp
from workbench.widgets.charts import chart_sets
from workbench.widgets.charts.ticks import log_ticks, tick_labels

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(2))
Y = (X[:, 0] > 0).long()
CHARTS = ["curves", "gradient_flow", "activation_spread", "gradient_map", "update_ratios"]
CHARTS += ["dead_units"]


def trained(model, epochs=5, **settings):
    return wb.fit(model, (X, Y), epochs=epochs, every=1, progress=False, **settings)


@pytest.fixture
def run():
    return trained(mlp(), validation=(X, Y))


def trace(figure, name):
    (found,) = figure.select_traces({"name": name})
    return found


def norms(run, what):
    return run.frame().query("what == @what").pivot(index="path", columns="step", values="norm")


def test_the_gradient_charts_show_each_rows_root_mean_square(run):
    widths = {"0": 6, "1": 6, "2": 6, "3": 6, "4": 2, "": 2}
    wanted = norms(run, "gradient").loc[list(widths)].to_numpy()
    wanted = wanted / np.sqrt(32 * np.array(list(widths.values())))[:, None]
    assert 10.0 ** run.gradient_map().data[0].z == pytest.approx(wanted, rel=1e-5)
    for step, column in ((None, 4), (1, 1), (-2, 3), (99, 4)):
        assert trace(run.gradient_flow(step), "output gradient").y == pytest.approx(
            wanted[:, column]
        )


def test_update_ratios_stand_against_a_thousandth(run):
    figure, wanted = run.update_ratios(), norms(run, "update") / norms(run, "weight")
    assert trace(figure, "2.weight").y == pytest.approx(wanted.loc["2.weight"].to_numpy())
    assert list(trace(figure, "1e-3").y) == [1e-3, 1e-3]


def test_validation_shares_the_panel_of_its_metric(run):
    figure = run.curves()
    assert list(trace(figure, "val_loss").y) == run.metrics["val_loss"].tolist()
    assert trace(figure, "val_loss").yaxis == trace(figure, "loss").yaxis
    assert trace(figure, "accuracy").yaxis != trace(figure, "loss").yaxis


def contrast(first, second):
    """As WCAG 2 defines it."""
    levels = np.array([list(bytes.fromhex(colour[1:])) for colour in (first, second)]) / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    dark, light = sorted(linear @ [0.2126, 0.7152, 0.0722] + 0.05)
    return light / dark


def test_each_metric_keeps_a_colour_of_its_own_that_both_themes_show():
    names = ["f1", "accuracy", "loss", "val_f1", "val_loss", "val_accuracy", "lr", *"abcde"]
    model, seen = nn.Linear(4, 1), []
    with wb.watch(model) as run:
        for count in range(1, len(names) + 1):
            model(X).sum().backward()
            run.log(**dict.fromkeys(names[:count], 1.0))
            seen.append({each.name: each.line.color for each in run.curves(*names[:count]).data})
    colours = seen[-1]
    assert len(set(colours.values())) == len(names)
    assert all(earlier.items() <= colours.items() for earlier in seen)
    assert min(contrast(c, page) for c in colours.values() for page in ("#ffffff", "#212121")) >= 3


@settings(max_examples=200, derandomize=True)
@given(st.floats(-44, 38), st.floats(0.01, 40))
def test_a_colour_bar_has_a_few_round_ticks_in_its_range(low, span):
    ticks = log_ticks(low, low + span)
    assert 2 <= len(ticks) <= 7
    assert all(low - 1e-9 <= math.log10(tick) <= low + span + 1e-9 for tick in ticks)
    assert [float(label.replace(",", "")) for label in tick_labels(ticks)] == pytest.approx(
        ticks, abs=0, rel=1e-6
    )


def test_the_gradient_maps_ticks_name_the_sizes_at_which_they_stand(run):
    bar = run.gradient_map().data[0].colorbar
    assert len(bar.ticktext) >= 2
    assert np.log10([float(label) for label in bar.ticktext]) == pytest.approx(bar.tickvals)


def test_the_slider_reaches_a_last_step_that_was_not_recorded():
    model = mlp()
    with wb.watch(model, every=4) as run:
        for _ in range(7):
            model(X).sum().backward()
    run._repr_mimebundle_()
    slider, chart = run._dashboard._slider, run._dashboard._chart
    assert (slider._slider.max, chart.cursor) == (6, 6)
    assert slider._label.value == "Step 6 <span>statistics of 4</span>"
    slider._slider.value = 4
    assert (slider._label.value, chart.cursor) == ("Step 4", 4)


def test_histograms_follow_a_distribution_that_moves():
    model = nn.Sequential(nn.Identity(), nn.Linear(500, 1))
    with wb.watch(model, every=1) as run:
        for step in range(6):
            model(torch.randn(8, 500) + step).sum().backward()
    heat = run.histograms("0").data[0]
    assert heat.y @ heat.customdata == pytest.approx(range(6), abs=0.15)


def test_histograms_show_every_step_of_values_that_shrink_by_powers_of_ten():
    model = nn.Sequential(nn.Identity(), nn.Linear(500, 1))
    with wb.watch(model, every=1) as run:
        for power in (0, 0, -2, -2, -4, -4):
            model(torch.randn(8, 500) * 10.0**power).sum().backward()
    figure = run.histograms("0")
    heat, axis = figure.data[0], figure.layout.yaxis
    assert heat.customdata.max() < 0.3
    beyond = heat.y > axis.tickvals[axis.ticktext.index("1e-2")]
    assert heat.customdata[beyond].sum(0)[::2] == pytest.approx([0.5, 0.16, 0], abs=0.07)


def test_two_runs_overlay(run):
    other = trained(mlp(), 8)
    assert list(trace(run.curves(against=other), "loss, other run").y) == list(
        other.metrics["loss"]
    )
    behind = trace(run.gradient_flow(against=other), "other run")
    assert behind.y == trace(other.gradient_flow(), "output gradient").y
    assert len(trace(run.update_ratios(against=other), "other run, median").y) == 8
    assert "other run" in run.compare(other)._chart.figures[0]


def test_a_bench_draws_no_more_of_the_previous_run_than_of_this_one(show):
    view = show(mlp(), data=(X, Y))
    for epochs in (12, 3):
        view.bench.fit(epochs=epochs, every=1, progress=False)
    figures = view.screen.panels.overview.figures
    for name in ("Loss", "Updates"):
        assert max(max(each["x"]) for each in figures[name]["data"]) == 2
        assert figures[name]["layout"]["xaxis"]["dtick"] == 1
    legend = [each["name"] for each in figures["Loss"]["data"] if each.get("showlegend", True)]
    assert legend == ["loss", "accuracy", "other run"]


def test_a_loss_gets_a_logarithmic_axis_and_an_accuracy_never():
    model = nn.Linear(4, 1)
    with wb.watch(model) as run:
        for value in (0.001, 1.0):
            model(X).sum().backward()
            run.log(loss=value, accuracy=value)
    layout = run.curves().layout
    assert (layout.yaxis.type, layout.yaxis2.type) == ("log", None)


def test_500_rows_leave_few_lines_and_labels():
    layers = [layer for _ in range(250) for layer in (nn.Linear(4, 4), nn.Tanh())]
    run = trained(nn.Sequential(*layers), 3)
    for name in CHARTS:
        figure = getattr(run, name)()
        assert isinstance(figure, go.Figure)
        assert len(figure.data) <= 12
        assert max(len(figure.layout[axis].tickvals or ()) for axis in ("xaxis", "yaxis")) <= 40
    assert run.gradient_map().data[0].z.shape == (501, 3)


@pytest.mark.filterwarnings("ignore:Training stopped")
@pytest.mark.parametrize("scale", [1, 0, 1e30, math.nan])
def test_the_dashboard_draws_any_run_and_keeps_names_as_text(scale):
    name = "<img src=x onerror=alert(1)>$a$"
    model = nn.Sequential(OrderedDict({name: nn.Linear(4, 2), f"{name}2": nn.ReLU()}))
    with torch.no_grad():
        model[0].weight *= scale
    run = trained(model)
    run.log(**{name: 1})
    run._repr_mimebundle_()
    dashboard = run._dashboard
    assert len(dashboard._chart.figures) == 7
    assert "<img src" not in dashboard._summary.value + run._repr_mimebundle_()["text/html"]
    for text in dashboard._chart.figures:
        figure = json.loads(text, parse_constant=pytest.fail)
        figure["layout"].pop("meta", None)
        for each in figure["data"]:
            each.pop("customdata", None)
        assert "<img" not in str(figure)
        assert "$a" not in str(figure)


def test_a_dashboard_redraws_while_the_loop_runs(monkeypatch):
    monkeypatch.setattr("workbench.widgets.live._LEAST_GAP", 0)
    monkeypatch.setattr("workbench.widgets.live._GAP_FACTOR", 0)
    model = mlp()
    with wb.watch(model, every=1) as run:
        run._repr_mimebundle_()
        dashboard = run._dashboard
        for step in range(1, 4):
            model(X * step).sum().backward()
            assert f"<b>Recording</b> · {step} step" in dashboard._summary.value
        dashboard._slider._slider.value = 1
        model(X).sum().backward()
    shown = json.loads(dashboard._chart.figures[1])["data"][0]["y"]
    assert shown == list(run.gradient_flow(1).data[0].y)
    assert "Ended" in dashboard._summary.value


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda run: run.histograms("0.wieght", "weight"), "0.weight"),
        (lambda run: run.histograms("0", "gradients"), "gradient"),
        (lambda run: run.curves("los"), "loss"),
        (lambda run: run.curves(against="folder"), "another Run"),
    ],
)
def test_a_chart_of_what_is_not_there_is_refused(run, draw, message):
    with pytest.raises(wb.TableError, match=message):
        draw(run)


@pytest.mark.parametrize("last", ["fit", "run_batch"])
def test_a_new_screen_shows_what_was_measured_last(show, last):
    bench = wb.Workbench(torch.nn.Linear(4, 2), data=(torch.randn(8, 4), torch.arange(8) % 2))
    for call in (bench.fit, bench.run_batch, getattr(bench, last)):
        call()
    panels = show(bench).screen.panels
    assert panels.grid.group == "Gradients"
    assert (panels.snapshot().result is bench._session.view.snapshot.result) == (last != "fit")


def test_a_chart_over_thousands_of_rows_keeps_few_points_and_every_outlier():
    scales = torch.ones(1500)
    scales[[7, 800, 1499]] = torch.tensor([1e3, 1e-3, 50])
    rows = [nn.Identity() for _ in scales]
    for row, ratio in zip(rows, scales / torch.cat([scales[:1], scales[:-1]]), strict=True):
        row.forward = ratio.mul
    result = wb.capture(nn.Sequential(*rows), torch.ones(2, 1), loss=torch.sum)._pass
    for name, figure in chart_sets.over_rows(result).items():
        whole = chart_sets.OVER_ROWS[name](result, None)
        for few, every in zip(figure["data"], whole["data"], strict=True):
            heights = "y" if "y" in few else "median"
            points, all_points = (set(zip(t["x"], t[heights], strict=True)) for t in (few, every))
            assert len(points) <= 600
            assert points <= all_points
            odd = {(x, y) for x, y in all_points if x.split()[0] in ("7", "800")}
            assert odd <= points
            assert len(odd) == 2 or not all_points
