"""An edit of a large model is made on a few rows, and comes out as it does on all of them."""

import copy
import json
import os
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.chains import MODELS, broken, chain, numbered_graph
from tests.support.models import Net, assert_same_state, fingerprint, seed
from tests.support.sample import width_option
from tests.support.zoo import ZOO
from workbench.editing import model_index
from workbench.editing.edits.draft import Draft
from workbench.editing.local import changes, windows
from workbench.editing.report import Report
from workbench.session import events

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(2))
# To search further, give more: SEEDS=50 STEPS=30.
SEEDS = range(int(os.environ.get("SEEDS", 1)))
STEPS = int(os.environ.get("STEPS", 14))


@pytest.fixture(autouse=True)
def _small_submodels(monkeypatch):
    monkeypatch.setattr(model_index, "LARGE", 0)
    monkeypatch.setattr(model_index, "_CHUNK", 4)
    set_sizes(monkeypatch, reach=4, branch=6)


def set_sizes(monkeypatch, reach, branch):
    for module in (windows, changes):
        monkeypatch.setattr(module, "REACH", reach)
        monkeypatch.setattr(module, "BRANCH", branch)


def as_whole(bench):
    bench._session._checked_index = lambda: None
    return bench


def updates_of(bench):
    """A list that gets an item for each change of the model that only a few rows were read for."""
    found = []
    bench._session.events.subscribe(
        lambda event: isinstance(event, events.ModelChanged) and event.update and found.append(1)
    )
    return found


def optimizer_for(model, chance):
    """It has a state, and its weights and its biases are in different groups."""
    parameters = list(model.named_parameters())
    has_names = chance.random() < 0.3
    groups = (
        [(name, p) if has_names else p for name, p in parameters if (p.ndim > 1) == is_matrix]
        for is_matrix in (True, False)
    )
    optimizer = torch.optim.SGD([{"params": group} for group in groups], 0.01, momentum=0.9)
    take_step(optimizer)
    return optimizer


def take_step(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach().cos()
    optimizer.step()
    optimizer.zero_grad()


def trained(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        (
            [
                (names.get(p), [v.tolist() for v in optimizer.state.get(p, {}).values()])
                for p in group["params"]
            ],
            group.get("param_names"),
        )
        for group in optimizer.param_groups
    ]


def some_call(chance, model):
    """A function that edits a bench, or changes its model as the user's own code might."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)][1:]
    path, other = chance.choice(paths), chance.choice(paths)
    linear = chance.choice([p for p in paths if type(model.get_submodule(p)) is nn.Linear])
    side, width = chance.choice(["before", "after"]), chance.randint(2, 7)

    def outside(change):
        return lambda bench: change(bench.model.get_submodule(linear)) and None

    calls = {
        "insert": lambda b: b.insert("tanh", **{side: path}),
        "insert in place": lambda b: b.insert(nn.ReLU(inplace=True), **{side: path}),
        "insert linear": lambda b: b.insert("linear", "out_features=4", **{side: path}),
        "insert named": lambda b: b.insert("linear", f"4, {width}", name="r4", **{side: path}),
        "append": lambda b: b.insert("layernorm", "4", into=path.rpartition(".")[0]),
        "remove": lambda b: b.remove(path),
        "remove two": lambda b: b.remove([path, other]),
        "move": lambda b: b.move(path, **{side: other}),
        "duplicate": lambda b: b.duplicate(path),
        "wrap": lambda b: b.wrap(path),
        "rename": lambda b: b.rename(path, ["", "a", "r4", "7"][width % 4]),
        "replace": lambda b: b.replace(path, "gelu"),
        "width": lambda b: b.set(linear, out_features=width),
        "input": lambda b: b.set(linear, in_features=width),
        "alone": lambda b: b.set(linear, out_features=width, follow=False),
        "bias": lambda b: b.set(linear, bias=width % 2 == 0),
        "freeze": lambda b: (b.freeze if width % 2 else b.unfreeze)(path),
        "init": lambda b: b.init(linear, "xavier_normal"),
        "step": lambda b: b.optimizer and take_step(b.optimizer),
        "write": outside(lambda layer: layer.weight.data.mul_(2).sum().item()),
        "mode": outside(lambda layer: layer.train(not layer.training)),
        "hook": outside(lambda layer: layer.register_forward_hook(lambda m, x, y: y.flip(0))),
        "undo": lambda b: b.undo(),
        "redo": lambda b: b.redo(),
    }
    name = chance.choice([*calls, "undo", "undo", "undo", "width", "move", "insert", "remove"])
    return (name, path, other, linear, side, width), calls[name], calls["undo"]


def outcome(call, bench):
    try:
        report = call(bench)
    except wb.TableError as error:
        return str(error)
    if not isinstance(report, Report):
        return None
    # A submodel knows that a width ends inside it, where the whole model can only warn.
    warnings = ("Sizes followed only", "Unused by the example")
    return vars(
        replace(report, measure=None, notes=[n for n in report.notes if not n.startswith(warnings)])
    )


def definition(model):
    table = wb.table(model, state=False)
    return [(path, row.module, str(row.options)) for path, row in table.iterrows()]


def cells(shapes):
    return shapes.to_dict("index"), dict(shapes.dtypes)


@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_any_calls_come_out_as_on_the_whole_model(name, number):
    seed(number)
    model, chance = MODELS[name](), random.Random(f"{name} {number}")
    example = None if number % 5 == 4 else X
    bench, whole = (
        wb.Workbench(each, example, optimizer=optimizer_for(each, random.Random(number)))
        if number % 3 != 2
        else wb.Workbench(each, example)
        for each in (model, copy.deepcopy(model))
    )
    local, _, was_healthy = updates_of(bench), as_whole(whole), bench.problems.empty
    for at in range(STEPS):
        what, call, undo = some_call(chance, model)
        if was_healthy and len(whole.problems) and chance.random() < 0.7:
            what, call = "undo", undo
        results = []
        for each in (bench, whole):
            seed(at)
            results.append(outcome(call, each))

        assert results[0] == results[1], what
        assert definition(bench.model) == definition(whole.model), what
        assert_same_state(bench.model, whole.model)
        shapes = bench.shapes
        assert cells(shapes) == cells(whole.shapes), what
        assert bench.script() == whole.script()
        steps = [[step.size for step in each._session._history.undoable] for each in (bench, whole)]
        assert steps[0] == steps[1], what
        if bench.optimizer:
            assert trained(bench.model, bench.optimizer) == trained(whole.model, whole.optimizer), (
                what
            )
        if example is not None and shapes["problem"].isna().all():
            assert copy.deepcopy(bench.model)(X).shape == shapes.at["", "output"]
    assert bench.versions.equals(whole.versions)
    assert len(local) >= 2 or number


def some_gesture(chance, view):
    paths = list(view.rows)[1:]
    path, other = chance.choice(paths), chance.choice(paths)
    options = {
        "linear": [f"out_features={chance.randint(2, 7)}", "4, 4, bias=False", "5, 4", "wrong=1"],
        "dropout": [f"p={chance.random():.1f}"],
        "batchnorm1d": ["6", "4, affine=False"],
    }.get(view.rows[path]["module"], [])
    typed = [{"options": text} for text in options] * 2
    typed += [{"module": name} for name in ("gelu", "flatten 0", "linear out_features=4")]
    typed = chance.choice([*typed, *({"name": name} for name in ("a", "", "train"))])
    where, key = chance.choice(["before", "after", "into"]), f"new{chance.random()}"

    def on_row(name, **arguments):
        return lambda view: view.perform(name, keys=view.keys([path]), **arguments)

    def place(view):
        return {"where": where, "anchor": view.keys([other])[0]}

    gestures = {
        "type": lambda view: view.type(path, **typed),
        "add": lambda v: v.perform(
            "edit", key=key, cells={"module": "tanh"}, others=[], place=place(v)
        ),
        "move": lambda view: on_row("move", **place(view))(view),
        "remove": lambda view: view.perform("remove", keys=view.keys([path, other])),
        "shift": on_row("shift", by=chance.choice([-1, 1])),
        **{name: on_row(name) for name in ("duplicate", "wrap", "indent", "outdent", "freeze")},
        **{name: lambda view, name=name: view.perform(name) for name in ("undo", "redo")},
    }
    name = chance.choice([*gestures, "type", "type", "type", "add", "undo"])
    name = "undo" if view.screen.panels.table.problem and chance.random() < 0.6 else name
    return (name, path, other, typed, where), gestures[name]


def seen(view):
    """Of two rows that have swapped places, either may be marked as the one that has moved."""
    rows = [
        {
            **row,
            "key": None,
            "link": None,
            "changedInside": None,
            "changed": {*row["changed"]} - {"module"},
        }
        for row in view.rows.values()
    ]
    summary = view.status.partition('<span class="wb-details">')[0].removesuffix("</span>").strip()
    return rows, summary, view.screen.panels.status._totals.value, view.bench.script()


@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("name", ["flat", "nested", "entangled", "own", "looped", "graph"])
def test_any_gestures_come_out_as_on_the_whole_model(show, name, number):
    model, chance = MODELS[name](), random.Random(f"{name} {number}")
    example = None if number % 5 == 4 else X
    view, whole = show(model, example), show(copy.deepcopy(model), example)
    local, _ = updates_of(view.bench), as_whole(whole.bench)
    for at in range(STEPS):
        what, gesture = some_gesture(chance, view)
        refusals = []
        for each in (view, whole):
            seed(at)
            refusals.append(gesture(each))
        if view.bench._session.view.index.needs_full_pass:
            view.screen.messages.receive({"type": "idle"})
            for each in (view, whole):
                each.screen.panels.status.say("")
            for row in (*view.rows.values(), *whole.rows.values()):
                row["changed"] = []

        assert refusals[0] == refusals[1], what
        assert seen(view) == seen(whole), what
        assert_same_state(view.bench.model, whole.bench.model)
    assert len(local) >= 2 or number


@pytest.mark.parametrize("make", [chain, broken], ids=["healthy", "broken"])
def test_no_edit_reads_or_runs_a_row_far_from_it(monkeypatch, make):
    model, calls = nn.Sequential(nn.Identity(), *chain(), *make()), Mock(return_value=None)
    model[0].register_forward_pre_hook(lambda *_, count=calls.__call__: count())
    bench = wb.Workbench(model, X, optimizer=torch.optim.Adam(model.parameters()))
    bench.set("12", p=0.1)
    start, sizes, rows = fingerprint(model), [], Draft.rows
    monkeypatch.setattr(
        Draft, "rows", lambda draft: sizes.append(len((r := rows(draft)).subtree())) or r
    )
    calls.reset_mock()

    for edit in (
        lambda: bench.insert("linear", "out_features=4", after="12"),
        lambda: bench.remove("11"),
        lambda: bench.move("10", after="30"),
        lambda: bench.set("16", out_features=7),
        lambda: bench.remove("54"),
        lambda: bench.insert("linear", "3, 3", after="15"),
        *[bench.undo] * 6,
    ):
        edit()
        shapes = bench.shapes

    assert not calls.called
    assert max(sizes) < 25
    assert fingerprint(model) == start
    assert shapes.equals(wb.shapes(model, X))


def test_a_graphs_rows_are_renumbered_as_a_sequentials_are():
    bench = wb.Workbench(model := numbered_graph().eval(), X)
    plain, local = nn.Sequential(*model.children()), updates_of(bench)

    bench.remove("4")
    bench.insert("relu", after="9")
    bench.remove("0")
    del plain[4]
    plain.insert(10, nn.ReLU())
    del plain[0]

    assert list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model(X), plain(X))
    assert len(local) == 3


def test_the_grid_is_sent_only_the_rows_nearby(show):
    view = show(model := chain(40), X)
    view.sent.clear()

    assert view.type("8", options="4, 9") is None
    view.bench.insert("gelu", after="10")
    assert view.perform("remove", keys=view.keys(["3"])) is None
    view.bench.undo()

    assert len(json.dumps(view.sent)) < len(json.dumps(view.rows)) / 3
    assert list(view.rows) == [path for path, _ in model.named_modules()]
    assert view.rows[""]["parms"]["text"] == f"{sum(p.numel() for p in model.parameters()):,}"


def test_what_other_code_has_changed_is_seen_first(show):
    view = show(model := chain(), X)
    model[0], model[1] = nn.Linear(4, 5), nn.Identity()

    view.bench.set("27", p=0.1)

    assert view.rows["4"]["problem"]


def test_a_tie_that_other_code_makes_far_from_an_edit_is_followed():
    bench = wb.Workbench(model := chain(), X)
    bench.set("3", p=0.1)
    model[20].bias = model[4].bias

    bench.set("4", out_features=6)
    model[0] = nn.Linear(4, 3)

    assert model[20].out_features == 6
    assert bench.shapes.equals(wb.shapes(model, X))


def test_drift_is_measured_with_weights_that_other_code_wrote_far_from_the_edit(show):
    view = show(model := chain().eval(), X)
    view.bench.set("3", p=0.1)
    model[24].weight.data.mul_(9)
    before = model(X)

    drift = view.bench.replace("2", "tanh").drift()

    assert drift.largest == pytest.approx((model(X) - before).abs().max().item(), rel=1e-3)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.head(m.body(x).new_ones(3, m.body[4].out_features)),
        lambda m, x: m.body(x) + m.head(m.body[4](x)),
    ],
    ids=["reads", "calls"],
)
def test_a_forward_that_reaches_into_a_branch_is_taken_into_account(forward):
    model = Net(forward, body=chain(), head=nn.Linear(4, 4))
    bench, whole = wb.Workbench(model, X), as_whole(wb.Workbench(copy.deepcopy(model), X))

    results = [outcome(lambda b: b.set("body.4", out_features=6), each) for each in (bench, whole)]

    assert results[0] == results[1]
    assert cells(bench.shapes) == cells(whole.shapes)


@pytest.mark.parametrize("name", ["mobilenet_v3", "swin", "llama", "gpt2", "bert"])
def test_width_edits_of_other_peoples_models(monkeypatch, name):
    set_sizes(monkeypatch, reach=8, branch=64)
    (model, inputs, _), chance = ZOO[name](), random.Random(0)
    bench, whole = wb.Workbench(model.eval(), inputs), wb.Workbench(copy.deepcopy(model), inputs)
    local, _ = updates_of(bench), as_whole(whole)
    rows = [(path, module) for path, module in model.named_modules() if width_option(module)]
    in_layer = [row for row in rows if row[0].endswith(("up_proj", "q_proj", "c_fc", "query"))]
    for number, (path, module) in enumerate(chance.sample(rows, 2) + in_layer[:2]):
        change = {width_option(module): getattr(module, width_option(module)) + 8}
        results = []
        for each in (bench, whole):
            seed(number)
            results.append(outcome(lambda b, p=path, c=change: b.set(p, **c), each))

        assert results[0] == results[1], path
        assert definition(model) == definition(whole.model), path
        assert cells(bench.shapes) == cells(whole.shapes), path
        assert_same_state(model, whole.model)
    assert local
