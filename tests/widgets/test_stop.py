"""Long gestures show their progress, and an interrupt at any moment leaves everything whole."""

import os
import random
import signal
import threading
import time
from contextlib import suppress

import ipywidgets
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.interrupts import interrupted
from tests.support.view import until
from tests.widgets.lab.page import Page
from workbench.execution.isolation import is_isolated
from workbench.model import interrupts, progress
from workbench.widgets import busy

# For a longer search: STOP_POINTS=200 pytest tests/widgets/test_stop.py
POINTS = int(os.environ.get("STOP_POINTS", "4"))


def receive(widget, **data):
    """As the kernel passes on a message from the browser."""
    widget._handle_msg({"content": {"data": data}, "buffers": []})


def gesture(view, name, **arguments):
    grid = view.screen.panels.grid
    message = {"type": "gesture", "id": "1", "view": "v", "seen": grid.revision}
    receive(grid, method="custom", content=message | {"name": name, "arguments": arguments})
    return view.sent[-1]["refusal"]


def click(button):
    receive(button, method="custom", content={"event": "click"})


def type_in(view, path, **cells):
    return gesture(view, "edit", key=view.keys([path])[0], cells=cells, others=[], follow=True)


def open_tab(view, name):
    tabs = view.screen.panels.overview.tabs
    receive(tabs._bar, method="update", state={"index": tabs._names.index(name)})


def select(view, path):
    message = {"type": "select", "keys": view.keys([path]), "view": "v"}
    receive(view.screen.panels.grid, method="custom", content=message)


def trained(show):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(16, 4)
    model(x).square().sum().backward()
    optimizer.step()
    view = show(model, x, data=(x, torch.arange(16) % 2), optimizer=optimizer)
    view.bench.set("0", out_features=8)
    return view, optimizer


def state_of(view, optimizer):
    model = view.bench.model
    own = {*optimizer.param_groups[0]["params"]} == {*model.parameters()}
    moments = [optimizer.state[p]["exp_avg"] for p in model.parameters() if p in optimizer.state]
    values = [tensor.tolist() for tensor in (*model.state_dict().values(), *moments)]
    return repr(model), model.training, own, values, view.bench.script()


def require_whole(view):
    """The screen shows the model, and nothing is left switched on."""
    table = view.bench.table
    assert [(path, row["module"]) for path, row in view.rows.items()] == [*table["module"].items()]
    assert f"4, {view.bench.model[0].out_features}" == view.rows["0"]["options"]
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    assert (is_isolated(), modes, progress._ticker.works) == (False, 0, [])
    assert torch.is_grad_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (interrupts._state.pending, interrupts._state.is_shielded) == (None, False)
    assert not view.bench._session.view.checks.running


def command(name, **arguments):
    def perform(view):
        with busy.on_page("Working", keeps_interrupt=False):
            view.screen.commands.run(name, arguments)

    return perform


def prune(view):
    command("prune")(view)
    command("apply-pruning")(view)


GESTURES = {
    "narrow": lambda view: type_in(view, "0", options="4, 5"),
    "replace": lambda view: type_in(view, "2", module="tanh"),
    "remove": lambda view: gesture(view, "remove", keys=view.keys(["2"])),
    "undo": lambda view: gesture(view, "undo"),
    "restore": command("restore", version=0),
    "run": lambda view: click(view.control("Run batch")),
    "select": lambda view: select(view, "3"),
    "graph": lambda view: open_tab(view, "Graph"),
    "versions": lambda view: open_tab(view, "Versions"),
    "evaluate": command("evaluate"),
    "prune": prune,
    **{name: command(name) for name in ("profile", "gradcheck", "sensitivity", "compare_with")},
    **{name: command(name) for name in ("diagnose", "parity", "drift") if POINTS > 4},
}


@pytest.mark.parametrize("name", GESTURES)
def test_an_interrupted_gesture_is_made_whole_or_not_at_all(name, show):
    view, optimizer = trained(show)
    step = view.bench._session.view.step

    def attempt(line):
        with suppress(KeyboardInterrupt):  # It came just before or after the handler.
            return interrupted(lambda: GESTURES[name](view), line)

    def go_back():
        open_tab(view, "Activations")
        select(view, "0")
        if view.bench._session.view.step != step:
            view.bench.redo() if name in ("undo", "restore") else view.bench.undo()

    GESTURES[name](view)
    after = state_of(view, optimizer)
    go_back()
    before = state_of(view, optimizer)
    total = attempt(0)
    for line in random.Random(0).sample(range(1, total), POINTS):
        go_back()
        assert state_of(view, optimizer) == before, line
        attempt(line)
        assert state_of(view, optimizer) in (before, after), line
        require_whole(view)


def test_an_interrupted_edit_of_a_large_model_leaves_its_rows_and_shapes_right(show):
    view = show(nn.Sequential(nn.Linear(4, 4), *(nn.ReLU() for _ in range(310))), torch.ones(2, 4))

    def attempt(line):
        with suppress(KeyboardInterrupt):
            return interrupted(lambda: gesture(view, "duplicate", keys=view.keys(["9"])), line)

    attempt(0)
    for line in random.Random(0).sample(range(1, attempt(0)), POINTS):
        attempt(line)
        require_whole(view)
        assert len(view.bench.model) == 311 + view.bench.script().count("insert")
        assert {row["output"]["text"] for row in view.rows.values()} in ({"2×4"}, {"unknown"})
        gesture(view, "duplicate", keys=view.keys(["9"]))
        assert {row["output"]["text"] for row in view.rows.values()} == {"2×4"}


def test_an_interrupted_opening_or_saving_leaves_the_file_and_its_document_whole(
    tmp_path, monkeypatch
):
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    wb.save(model, file := tmp_path / "net.safetensors")
    page = Page(file, monkeypatch, choice={"input": "2×4"})

    def attempt(work, line):
        def handle():
            with busy.on_page("Working", keeps_interrupt=False):
                work()

        with suppress(KeyboardInterrupt):
            return interrupted(handle, line)

    for line in random.Random(0).sample(range(1, attempt(page.document.load, 0)), POINTS):
        attempt(page.document.load, line)
        if "was stopped" in page.notice:
            page.press_notice()
        assert torch.equal(page.bench.model[0].weight, model[0].weight)

    def save(name, line):
        page.bench.rename(page.bench.table.index[2], name)
        return attempt(lambda: page.document.save(file), line)

    save("first", 0)
    for line in random.Random(0).sample(range(1, save("second", 0)), POINTS):
        save(name := f"act{line}", line)
        assert page.kept["dirty"] == (name not in wb.load(file).index), line
        assert not page.document.check_save()["conflict"]
        assert not list(tmp_path.glob("*.part"))


@pytest.fixture
def _prompt(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(progress, "_INTERVAL", 0.005)


@pytest.fixture
def stopping(_prompt):
    """Presses Stop once the page shows a count. Yields the texts that it was pressed beside."""
    texts, is_over = [], threading.Event()

    def press():
        while not is_over.wait(0.005):
            for name in list(busy._works):
                shown = ipywidgets.widget_serialization["from_json"](f"IPY_MODEL_{name}", None)
                if "4 of 5 rows" in (text := getattr(shown, "text", "")) and text not in texts:
                    texts.append(text)
                    busy.stop({"work": name})

    (thread := threading.Thread(target=press)).start()
    yield texts
    is_over.set()
    thread.join()


class Hanging(nn.Identity):
    hangs = threading.Event()  # A plain flag would count as a change of the model.

    def forward(self, x):
        if self.hangs.is_set() and threading.current_thread() is threading.main_thread():
            time.sleep(600)
        return x


def test_stop_ends_a_pass_and_a_redraw_and_spares_the_training(show, stopping):
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), Hanging(), nn.Identity())
    view = show(model, data=(torch.randn(8, 4), torch.arange(8) % 2))
    view.bench.replace("1", "tanh")
    view.control("epochs").value = 10**6
    click(view.control("Train"))
    until(lambda: view.bench.run.steps)
    Hanging.hangs.set()

    click(view.control("Run batch"))
    assert "Stopped." in view.status
    assert gesture(view, "undo") is None

    assert stopping[0].startswith("Running one batch: ")
    assert stopping[1:] == ["Undoing: finding the shapes… 4 of 5 rows"]
    assert view.rows["1"]["module"] == "relu"
    assert "was stopped" in view.screen.panels.status._totals.value
    assert view.rows["1"]["output"]["text"] == "unknown"
    Hanging.hangs.clear()
    steps = view.bench.run.steps
    until(lambda: view.bench.run.steps > steps)
    view.bench.redo()
    assert "was stopped" not in view.screen.panels.status._totals.value


def stop_at(words, work):
    """Does the work, and presses Stop once the page shows the words."""

    def press():
        until(lambda: any(words in str(each._progress()) for each in list(busy._works.values())))
        for name in list(busy._works):
            busy.stop({"work": name})

    (thread := threading.Thread(target=press)).start()
    result = work()
    thread.join()
    return result


@pytest.mark.usefixtures("_prompt")
def test_stop_ends_the_wait_for_a_training_step_and_changes_nothing(show):
    entered, may_end = threading.Event(), threading.Event()

    def loss(output, target):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            assert may_end.wait(60)
        return (output - target).square().mean()

    view = show(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), data=(torch.ones(8, 4),) * 2, loss=loss)
    select(view, "0")
    keys, run = view.keys(["1"]), view.control("Run batch")
    click(view.control("Train"))
    assert entered.wait(60)
    try:
        stop_at("Waiting", lambda: click(run))
        stop_at("Waiting", lambda: select(view, "1"))
        refusal = stop_at("Waiting", lambda: gesture(view, "remove", keys=keys))
    finally:
        may_end.set()
    assert (refusal["message"], view.screen.selection.keys) == ("Stopped.", [])
    assert len(view.bench.model) == 2
    command("findings")(view)
    assert "Stopped." not in view.status


@pytest.mark.usefixtures("_prompt")
def test_stop_ends_the_writing_of_code_also_after_an_edit(show, monkeypatch):
    view = show(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    click(view.control("Code"))
    monkeypatch.setattr("workbench.files.model_files.source", lambda model: time.sleep(30))
    assert stop_at("Writing the code", lambda: type_in(view, "1", module="tanh")) is None
    edits, model = view.screen.panels.code.widget.listings
    assert ("tanh" in edits["code"], "was stopped" in model["note"]) == (True, True)
    assert view.rows["1"]["module"] == "tanh"


class Endless(nn.Identity):
    has_ended = threading.Event()

    def forward(self, x):
        if len(x) > 2:
            progress._current.get().stop()
            time.sleep(5)
            self.has_ended.set()
        return x


@pytest.mark.usefixtures("_prompt")
def test_stop_ends_a_forward_that_a_tab_has_started(show):
    """Its handler is an observer, which traitlets calls as it leaves a context."""
    x = torch.ones(8, 4)
    view = show(nn.Sequential(nn.Linear(4, 2), Endless()), x[:2], data=(x, torch.arange(8) % 2))
    open_tab(view, "Results")
    assert ("Stopped." in view.status, Endless.has_ended.is_set()) == (True, False)


def test_every_widget_handles_its_messages_on_the_page(show):
    def below(widget):
        return [widget, *(w for child in getattr(widget, "children", ()) for w in below(child))]

    widgets = below(trained(show)[0].screen.widget)
    assert {type(w) for w in widgets if not isinstance(w, busy.BusyWidget)} == set()
