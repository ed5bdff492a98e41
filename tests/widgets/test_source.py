"""The code and the calls on a screen use the notebook's own names, and run there."""

import html
import re

import pytest
import torch

import workbench as wb
from tests.support.models import Block
from tests.support.notebook import Notebook
from workbench.widgets.namespace import name_of, value_of

MAKE = """
def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
class Holder: pass
x, holder = torch.ones(2, 4), Holder()
"""


@pytest.fixture
def notebook(monkeypatch):
    (notebook := Notebook(monkeypatch)).run(MAKE)
    return notebook


def edit(bench):
    bench.set("0", out_features=5)
    bench.rename("1", "bench")
    table = bench.table
    table.at["bench", "module"] = "tanh"
    bench.table = table
    bench.insert("dropout", name="é bench", after="bench")


def listings(view):
    return view.screen.panels.code.widget.listings


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("b = wb.Workbench(make(), x)", "b"),
        ("table = wb.Workbench(make(), x)", "table"),
        ("bench = wb.Workbench(make()); mine = wb.Workbench(make(), x)", "mine"),
        ("many = {'a \"b': [0, wb.Workbench(make(), x)]}", "many['a \"b'][1]"),
        ("holder.größe = wb.Workbench(make(), x)", "holder.größe"),
    ],
)
def test_the_code_is_for_the_benchs_own_name(notebook, show, cell, name):
    notebook.run(cell)
    view = show(notebook.value(name))
    view.control("Code").click()
    edit(view.bench)

    edits, model = listings(view)
    assert notebook.value(edits["call"]) == view.bench.script()
    assert notebook.value(model["call"]) == model["code"]
    assert view.bench.script().startswith('bench.set("0"')
    assert view.screen.source.cell().endswith(edits["code"])
    notebook.run(f"{cell}\n{edits['code']}")
    assert notebook.value(name) is not view.bench
    assert repr(notebook.value(name)) == repr(view.bench)


@pytest.mark.parametrize(
    ("cell", "name", "example"),
    [
        ("net = make()", "net", "x"),
        ("bench, wb = 'mine', 'mine too'; net = make()", "net", "torch.ones(2, 4)"),
        ("nets = {1: make()}", "nets[1]", "{'input': torch.ones(2, 4)}"),
        ("holder.parts = [make()]", "holder.parts[0]", "(x,)"),
        ("outer = nn.Sequential(nn.ReLU(), make())", "outer[1]", "x"),
    ],
)
def test_the_code_opens_a_model_that_has_no_bench(notebook, show, cell, name, example):
    notebook.run(cell)
    view = show(notebook.value(name), notebook.value(example))
    edit(view.bench)

    code = view.screen.source.cell()
    notebook.run(cell)
    before = dict(notebook.variables)
    notebook.run(code)

    assert notebook.value(name) is not view.bench.model
    assert repr(notebook.value(name)) == repr(view.bench.model)
    assert all(notebook.variables[each] is value for each, value in before.items())


def test_the_code_follows_the_name_that_a_later_cell_gives(notebook, show):
    view = show(notebook.value("make()"))
    view.bench.remove("1")
    view.control("Code").click()
    assert listings(view)[0]["code"].startswith("# First name the bench")
    notebook.variables["Out"] = {3: view.bench}
    notebook.run("")
    assert listings(view)[0]["call"] == "Out[3].script()"
    notebook.run("late = Out[3]")
    assert listings(view)[0]["code"] == 'late.remove("1")\n'


def test_a_call_in_a_message_is_on_the_real_bench(notebook, show):
    notebook.variables["b"] = wb.Workbench(Block(), data=(torch.ones(4, 4), torch.ones(4, 4)))
    view = show(notebook.value("b"))
    refusal = view.perform("remove", keys=view.keys(["inner"]))["message"]
    assert refusal in html.unescape(view.status)
    notebook.run(re.search(r"\w+\.replace\(.*?\)", refusal)[0])
    assert type(view.bench.model.inner).__name__ == "Identity"

    notebook.run("b.fit(loss='mse', progress=False); gain = b.model.gain.clone(); b.undo()")
    notebook.run(re.search(r"\w+\.restore\(\d+\)", view.status)[0])
    assert torch.equal(view.bench.model.gain, notebook.value("gain"))
    assert view.screen.source.named('Row "bench.fc(": bench.set()') == 'Row "bench.fc(": b.set()'


def test_the_search_runs_none_of_the_objects_code(notebook):
    class Lazy(list):
        def __getattribute__(self, name):
            raise AssertionError(name)

        def __iter__(self):
            raise AssertionError

    wanted = object()
    notebook.variables |= {"long": [[]] * 10**6, "lazy": Lazy([{"k": wanted}])}
    notebook.run("loop = []; loop.append(loop)")
    assert name_of(wanted) == 'lazy[0]["k"]'
    assert value_of('lazy[0]["k"]') is wanted
    assert name_of(object()) is None
