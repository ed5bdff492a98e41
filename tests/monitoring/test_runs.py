"""A run's history stays small, keeps what matters, and comes back from its folder."""

import json
import math
import os
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch import nn

import workbench as wb
from tests.support.models import mlp
from tests.support.paths import DATA
from tests.support.view import until
from workbench.execution.statistics import FIGURES
from workbench.monitoring import follow, heartbeat, timeline
from workbench.monitoring.record import LEVELS, StepRecord

SAMPLE = DATA / "run_format_1"
KEYS = (("a", 0, "gradient"), ("b", 0, "gradient"))


def record(step, norm=1.0, nonfinite=0):
    figures = np.ones((2, len(FIGURES)))
    figures[:, FIGURES.index("nonfinite")] = 0, nonfinite
    figures[1, FIGURES.index("norm")] = norm
    return StepRecord(step, KEYS, figures, np.zeros((2, len(LEVELS)), np.float32), {})


def short_run(model=None, steps=3):
    model = mlp() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with wb.watch(model, optimizer, every=1) as run:
        for step in range(steps):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss, **{"=odd, name": math.nan if step else math.inf})
    return run


def test_a_long_run_keeps_its_spike_its_first_fault_and_an_even_spread():
    model = nn.Linear(4, 1)
    with wb.watch(model, every=1) as run:
        for step in range(1000):
            factor = {217: 100, **dict.fromkeys(range(611, 900), math.nan)}.get(step, 1)
            model.zero_grad()
            (factor * model(torch.randn(32, 4)).square().mean()).backward()
    steps = run.frame()["step"].unique()
    assert len(steps) <= 400
    assert {0, 217, 610, 611, 999} <= set(steps)
    assert np.diff(steps).max() < 30
    assert "NaN or inf from step 611, first in the gradient of the root" in repr(run)


def test_a_million_steps_stay_bounded():
    history, noise = timeline.Timeline(), np.random.default_rng(0).lognormal(0, 0.2, 10**6).tolist()
    noise[123_500], noise[654_320], noise[700_000] = 50.0, math.nan, math.nan
    for step, value in enumerate(noise):
        history.log(step, "loss", value)
        if step % 250 == 0:
            history.add(record(step, value, math.isnan(value)))
    steps, points = [r.step for r in history.records], dict(history.metrics["loss"].points)
    assert len(steps) == len(history._scores) <= 400
    assert {0, 123_500, 700_000, 999_750} <= set(steps)
    assert np.diff(steps).max() < 20_000
    assert len(points) <= 4000
    assert {0, 123_500, 654_320, 999_999} <= points.keys()
    assert np.diff(list(points)).max() < 5000


def test_large_records_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_BYTES", 40 * record(0).nbytes)
    history = timeline.Timeline()
    for step in range(500):
        history.add(record(step))
        assert len(history.records) <= 40


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 12_000))
def test_a_thinned_metric_keeps_real_points_and_its_extremes(seed, count):
    values, series = np.random.default_rng(seed).normal(size=count).tolist(), timeline.Series()
    for step, value in enumerate(values):
        series.add(step, value)
    assert all(values[step] == value for step, value in series.points)
    assert {min(values), max(values), values[0], values[-1]} <= {v for _, v in series.points}


def assert_same_run(one, other):
    for table in (lambda run: run.frame(), lambda run: run.metrics, lambda run: run.units()):
        pd.testing.assert_frame_equal(table(one), table(other), check_exact=True)
    assert (one.steps, one.notes) == (other.steps, other.notes)
    assert one.histograms("0").to_json() == other.histograms("0").to_json()
    assert one.curves().to_json() == other.curves().to_json()


def test_a_saved_run_opens_whole_and_pandas_reads_it(tmp_path):
    run, folder = short_run(), tmp_path / "new" / "run"
    short_run(steps=5).save(folder)
    run.save(folder)

    assert_same_run(wb.Run.open(folder), run)
    frame = pd.read_csv(folder / "frame.csv", dtype={"path": str}).fillna({"path": ""})
    pd.testing.assert_frame_equal(frame, run.frame())
    assert list(pd.read_csv(folder / "metrics.csv")) == ["step", "loss", "'=odd, name"]
    with pytest.raises(wb.TableError, match="takes no more metrics"):
        wb.Run.open(folder).log(loss=1)


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_writer_is_live_while_it_beats_whatever_its_clock_says(tmp_path, monkeypatch, skew):
    now = 10**6
    monkeypatch.setattr(follow, "time", SimpleNamespace(time=lambda: now, monotonic=lambda: now))
    model = mlp()
    with wb.watch(model) as run, monkeypatch.context() as patch:
        patch.setattr(heartbeat, "_beat", lambda _: None)
        run.save(tmp_path)
    os.utime(tmp_path / "run.safetensors", (0, 0))
    tail, states = follow.RunTail(tmp_path), ""
    for beat in "+++......++":
        now += 1
        if beat == "+":
            os.utime(tmp_path / heartbeat.FILE, (now + skew, now + skew))
        tail.refresh()
        states += "+" if tail.timeline.is_live else "."
    assert re.fullmatch(r"\+{6,7}\.{2,3}\+\+", states)


def test_a_saved_run_beats_without_a_step_until_it_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "_INTERVAL", 0.001)
    file, threads, model = tmp_path / heartbeat.FILE, set(threading.enumerate()), mlp()
    with wb.watch(model) as run:
        run.save(tmp_path)
        os.utime(file, (0, 0))
        until(lambda: file.stat().st_mtime)
    until(lambda: set(threading.enumerate()) <= threads)


def test_a_run_without_steps_saves_and_draws(tmp_path):
    short_run(steps=0).save(tmp_path)
    run = wb.Run.open(tmp_path)
    assert run.frame().empty
    assert run.metrics.empty
    assert "No step" in run.gradient_map().layout.annotations[0].text


def opened_sample(folder):
    run = wb.Run.open(folder)
    frame = pd.read_csv(folder / "frame.csv", dtype={"path": str}).fillna({"path": ""})
    pd.testing.assert_frame_equal(run.frame(), frame)
    pd.testing.assert_frame_equal(run.metrics, pd.read_csv(folder / "metrics.csv"))
    return run


def test_format_2_still_opens():
    found = opened_sample(SAMPLE.with_name("run_format_2")).findings()
    assert found[["rule", "path"]].to_numpy().tolist() == [["not_optimised", "2"]]


def test_a_changed_figure_fails_the_checksum(tmp_path):
    content = bytearray((SAMPLE.with_name("run_format_2") / "run.safetensors").read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    (tmp_path / "run.safetensors").write_bytes(content)
    with pytest.raises(wb.TableError, match="checksum"):
        wb.Run.open(tmp_path)


def test_format_1_still_opens():
    run = opened_sample(SAMPLE)
    assert run.units()["path"].value_counts().to_dict() == {"1": 6, "3": 6}
    assert run.curves().layout.annotations[0].hovertext == 'Replaced row "1" with gelu.'
    assert run.histograms("0.weight", "update").data[0].z.shape == (48, 3)


def test_a_failed_save_leaves_the_last_one(tmp_path, monkeypatch):
    (run := short_run()).save(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(pd.DataFrame, "to_csv", lambda *_, **__: open("/", "w"))  # noqa: SIM115
    with pytest.raises(OSError, match="directory"):
        short_run(steps=1).save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert run.steps == wb.Run.open(tmp_path).steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "format 3.*Upgrade"),
        ({"records": [[0, 0]]}, "no whole run"),
        ({"records": [[0, 9]]}, "no whole run"),
        ({"layouts": None}, "no whole run"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(tmp_path, change, message):
    file = SAMPLE / "run.safetensors"
    with safe_open(file, "np") as stored:
        about = json.loads(stored.metadata()["workbench.run"]) | change
    save_file(load_file(file), tmp_path / file.name, {"workbench.run": json.dumps(about)})
    with pytest.raises(wb.TableError, match=message):
        wb.Run.open(tmp_path)


def test_other_files_and_folders_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors"):
        wb.Run.open(tmp_path)
    with pytest.raises(wb.TableError, match="typo: There is no such folder"):
        wb.Run.open(tmp_path / "typo")
    wb.save(mlp(), tmp_path / "model.safetensors")
    with pytest.raises(wb.TableError, match="holds no run"):
        wb.Run.open(tmp_path / "model.safetensors")
    file = Path(shutil.copy(SAMPLE / "run.safetensors", tmp_path))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(wb.TableError, match="no whole run"):
        wb.Run.open(tmp_path)
