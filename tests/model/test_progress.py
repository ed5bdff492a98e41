import signal
import sys
import threading
import time
from queue import Queue

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.view import until
from workbench.execution.isolation import is_isolated
from workbench.model import interrupts, progress


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(progress, "_INTERVAL", 0.005)


def test_a_listener_hears_the_outermost_count_and_the_end():
    heard = []
    with progress.reported_to(heard.append), progress.task("Working"), progress.task("Saving"):
        until(lambda: heard)
        with progress.task("Outer", 2, "file") as advance, progress.task("Inner", 5):
            advance()
            until(lambda: heard[-1].done)
            assert heard[-1] == ("Saving", "Outer", 1, 2, "file")
    assert (heard[0].counted, heard[-1]) == (None, None)


def test_quick_work_is_not_reported(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 60)
    with progress.reported_to(pytest.fail) as work, progress.task("Quick", 1):
        work.report()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: wb.shapes(model, x),
        lambda model, x: wb.capture(model, x),
        lambda model, x: wb.gradcheck(model, x),
        lambda model, x: wb.Workbench(model, x).set("0", out_features=3),
        lambda model, x: wb.Workbench(model, x).shapes,
    ],
)
def test_a_long_call_has_a_bar_in_a_cell_and_erases_it(call, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_is_notebook", lambda: True)
    model, printed = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []

    def is_counted():
        return "3/3" in "".join(printed) or printed.append(capsys.readouterr().out)

    model[1].register_forward_hook(lambda *_: until(is_counted))
    call(model, torch.ones(1, 2))
    assert capsys.readouterr().out.endswith(" \r")


def test_stop_ends_only_its_own_work_in_whichever_thread():
    works, ended = [], []

    def count():
        try:
            with progress.reported_to(lambda _: None) as work, progress.task("Any") as advance:
                works.append(work)
                until(advance)
        except KeyboardInterrupt:
            ended.append(work)

    (thread := threading.Thread(target=count)).start()
    until(lambda: works)
    works[0].stop()
    thread.join()
    assert ended == works

    with progress.reported_to(lambda _: None) as work, progress.task("Sleeping"):
        threading.Timer(0.02, work.stop).start()
        with pytest.raises(KeyboardInterrupt):
            time.sleep(60)
    with interrupts.deferred():
        work.stop()  # It has ended, so nothing is raised.


def test_an_import_is_finished_before_stop_lands(tmp_path, monkeypatch):
    source = "import signal\nsignal.raise_signal(signal.SIGINT)\nIS_WHOLE = True"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), progress.interruptible("Opening"):
        __import__("slow_to_import")
    assert sys.modules.pop("slow_to_import").IS_WHOLE


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_bar_is_drawn_if_it_is_asked_for(is_shown, capsys):
    with progress.bar(is_shown), progress.task("Counting", 1) as advance:
        advance()
    assert ("Counting: 100%" in capsys.readouterr().err) == is_shown


def test_a_deferred_interrupt_stops_a_task_at_its_next_unit():
    done = []

    def count():
        with interrupts.deferred(), progress.task("Counting") as advance:
            for unit in range(3):
                signal.raise_signal(signal.SIGINT)
                done.append(unit)
                advance()

    with pytest.raises(KeyboardInterrupt):
        count()
    assert done == [0]


def test_a_watchs_closer_look_is_reported_and_can_be_stopped():
    model, heard = nn.Sequential(nn.Linear(2, 2)), Queue()  # A look would take back a list's items.

    def wait_for_stop(*_):
        if is_isolated():
            until(heard.qsize)
            work.stop()
            time.sleep(60)

    model[0].register_forward_hook(wait_for_stop)
    weight = model[0].weight
    with pytest.raises(KeyboardInterrupt), progress.reported_to(heard.put) as work, wb.watch(model):
        model(torch.ones(3, 2)).square().mean().backward()

    assert heard.get_nowait().title == "Looking at a step"
    assert model[0].weight is weight
