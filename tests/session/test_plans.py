"""Planning an edit changes nothing, and committing the plan is the edit."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.diagnostics.finding import Fix
from workbench.editing.edits.options import SetOptions
from workbench.editing.edits.structure import Duplicate, Insert, Move, Remove, Rename, Replace, Wrap
from workbench.editing.edits.training import Initialise, SetLR, SetTrainable
from workbench.session import events

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
EDITS = {
    "width": SetOptions(["0"], {"out_features": 9}),
    "option": SetOptions(["1"], {"affine": False}),
    "replace": Replace(["3"], "linear", "out_features=3"),
    "insert": Insert("linear", "out_features=6", place={"after": "0"}),
    "duplicate": Duplicate("1"),
    "wrap the root": Wrap(""),
    "remove": Remove(["1"]),
    "move": Move("2", {"before": "1"}),
    "rename": Rename("3", "head"),
    "freeze": SetTrainable(["0"], trainable=False),
    "init": Initialise([""]),
    "lr": SetLR(0.5),
    "several": Fix("", (Initialise(["0"]), SetOptions(["0"], {"out_features": 3}), Remove(["2"]))),
}


def trained(optimizer_class=torch.optim.Adam):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    optimizer = optimizer_class(model.parameters())

    def loss():
        (value := model(X).square().sum()).backward()
        return value

    optimizer.step(loss)
    return wb.Workbench(model, X, optimizer=optimizer)


def values(bench):
    state = bench.optimizer.state_dict()
    state["state"] = sorted(state["state"].items())
    grads = [(p.requires_grad, p.grad) for p in bench.model.parameters()]
    parts = bench.model, bench.model.state_dict(), grads, state, bench.script()
    return repr(parts), torch.get_rng_state().tolist()


def identities(bench):
    return [*map(id, bench.model.modules()), *map(id, bench.model.parameters())]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_plan_changes_nothing_until_it_is_committed(edit):
    bench, received = trained(), []
    session, before = bench._session, (values(bench), identities(bench))
    session.events.subscribe(received.append)

    plan = session.plan(edit)
    assert ((values(bench), identities(bench)), received) == (before, [])

    report = session.commit(plan)
    assert received == [events.ModelChanged(report)]
    after = values(bench)
    assert after != before[0]
    exec(bench.script(), {"bench": (replayed := trained())})
    assert values(replayed) == after

    bench.undo()
    assert (values(bench)[0], identities(bench)) == (before[0][0], before[1])


def test_a_plan_leaves_the_history_of_lbfgs():
    before = values(bench := trained(torch.optim.LBFGS))
    bench._session.plan(EDITS["width"])
    assert values(bench) == before


def test_a_plan_for_an_earlier_state_is_refused():
    session = (bench := trained())._session
    plan = session.plan(EDITS["width"])
    bench.remove("1")
    before = values(bench)
    with pytest.raises(wb.TableError, match="since this edit was planned"):
        session.commit(plan)
    assert values(bench) == before


@pytest.mark.parametrize("way", ["extend", "load"])
def test_an_optimiser_follows_an_edit_without_a_bench(way, tmp_path):
    model = nn.Sequential(nn.Linear(4, 6))
    optimizer = torch.optim.SGD(model.parameters())
    if way == "extend":
        wb.extend(model, ("linear", "head", 6, 2))
    else:
        wb.save(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), tmp_path / "net.safetensors")
        wb.load(tmp_path / "net.safetensors", into=model)
    assert len(model) == 2
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, model.parameters())]


def test_widgets_use_no_private_member_of_the_session_and_assign_to_none():
    def is_session(node):
        return "session" in ast.unparse(node)

    found = [
        f"{file.name}: {ast.unparse(node)}"
        for file in Path(wb.__file__).parent.glob("widgets/**/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and is_session(node.value)
        if node.attr.startswith("_") or not isinstance(node.ctx, ast.Load)
    ]
    assert found == []
