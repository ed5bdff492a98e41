"""Operations as rows of the grid, and in the inspector."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.editing import trace_cache
from workbench.execution import calls


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.second, self.first, self.act = nn.Linear(4, 4), nn.Linear(4, 4), Swish()

    def forward(self, x):
        y = F.relu(self.first(x))
        return self.act(F.relu(self.second(y)) + x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(8, 3)

    def forward(self, x):
        größe = "<b>" and self.block(x).view(-1, 8)  # The marked text is counted in bytes.
        return self.head(größe).tanh()


TABLE = ["", "block", "block.second", "block.first", "block.act", "head"]
BLOCK = ["block.first", "block:relu", "block.second", "block:relu_2", "block:add", "block.act"]


@pytest.fixture
def view(show):
    torch.manual_seed(0)
    return show(Net(), torch.randn(5, 2, 4))


def unfold(view, *paths, show=True):
    return view.perform("operations", owners=view.keys(paths) or None, show=show)


def feeders(view):
    buttons = view.screen.panels.inspector.origin._feeders._buttons
    return [each.description for each in buttons if "wb-hidden" not in each._dom_classes]


def test_a_row_unfolds_into_its_operations_in_order_of_execution(view):
    assert [path for path, row in view.rows.items() if row["operations"]] == ["", *TABLE[1:5:3]]

    unfold(view, "block")
    assert list(view.rows) == ["", "block", *BLOCK, "head"]
    add = view.rows["block:add"]
    assert (add["depth"], add["output"]["text"]) == (2, "5×2×4")
    assert add["expression"]["text"] == "F.relu(self.second(y)) + x"
    assert view.rows["block.second"]["slot"] < view.rows["block.first"]["slot"]

    unfold(view)
    assert list(view.rows)[-4:] == ["block.act:sigmoid", "block.act:mul", "head", ":tanh"]
    assert "the 1 that only reshapes" in view.status
    view.perform("reshapes", show=True)
    assert list(view.rows)[-3:] == [":view", "head", ":tanh"]
    assert list(view.bench.table.index) == TABLE

    unfold(view, show=False)
    assert list(view.rows) == TABLE


@pytest.mark.parametrize("is_run_first", [False, True])
def test_one_batch_gives_the_figures_of_operations(view, is_run_first):
    steps = [lambda: unfold(view, "block"), lambda: view.perform("run")]
    for step in reversed(steps) if is_run_first else steps:
        step()

    hidden = view.bench.model.block.first(view.bench.example).relu()
    rms = view.rows["block:relu"]["activation"]["value"]
    assert rms == pytest.approx(hidden.square().mean().sqrt().item())
    assert view.rows["block:relu"]["gradient"]["value"] > 0
    view.select("block:relu")
    assert "Activations" in view.screen.panels.inspector._chart.figures[0]
    assert "F.relu(self.first(x))" in view.bench._repr_mimebundle_()["text/html"]


def test_training_does_not_say_that_an_operation_was_not_run(view):
    unfold(view, "block")
    view.bench.data = torch.randn(5, 2, 4), torch.randn(5, 3)
    view.bench.fit()

    assert view.rows["block.first"]["gradient"]["value"] > 0
    assert view.rows["block:relu"]["gradient"]["text"] == "no record"


def test_the_inspector_leads_from_feeder_to_feeder_and_marks_the_expression(view):
    view.select("head")
    assert feeders(view) == [":view"]

    view.control(":view").click()

    assert view.screen.selection.keys == view.keys([":view"])
    source = view.screen.panels.inspector.origin._source.value
    assert "größe = &quot;&lt;b&gt;&quot; and <mark>self.block(x).view(-1, 8)</mark>  #" in source
    assert "def forward" in source
    assert "Block()" not in source
    assert feeders(view) == ["block.act"]
    unfold(view, "block.act")
    view.control("block.act:mul").click()
    assert feeders(view) == ["block:add", "block.act:sigmoid"]
    assert view.rows["block.act:sigmoid"]["link"] == "feeds"


def test_an_edit_lists_no_operations_while_none_are_on_show(view, monkeypatch):
    unfold(view)
    unfold(view, show=False)
    view.select("head")
    monkeypatch.setattr(trace_cache, "OperationNames", lambda: pytest.fail("It listed them."))

    assert view.type("head", options="8, 2") is None
    assert view.perform("wrap", keys=view.keys(["block.act"])) is None
    view.perform("undo")

    monkeypatch.undo()
    view.select("head")
    view.perform("undo")
    view.control("Show what feeds it").click()
    assert feeders(view) == [":view"]


def test_a_shape_error_is_marked_on_its_operation_until_that_is_folded(view):
    view.type("block.second", options="4, 3", follow=False)

    assert [path for path, row in view.rows.items() if row["problem"]] == ["block:add"]
    assert "block:add" in view.status
    unfold(view, "block", show=False)
    assert [path for path, row in view.rows.items() if row["problem"]] == ["block"]
    assert list(view.rows) == TABLE


def test_too_many_operations_are_refused_and_the_rows_stay(view, monkeypatch):
    monkeypatch.setattr(calls, "MAX_OPERATIONS", 7)
    assert unfold(view) is None

    view.bench.replace("head", nn.Sequential(Swish(), nn.Linear(8, 3)))

    assert [m["text"] for m in view.sent if m["type"] == "notice"] == [unfold(view)["message"]]
    assert "more than 7 operations" in view.status
    assert not any(":" in path for path in view.rows)


def test_what_cannot_be_done_to_an_operation_says_why(view):
    unfold(view, "block")
    keys = view.keys(["block:add"])
    refusals = [view.perform(name, keys=keys) for name in ("duplicate", "wrap", "indent")]
    refusals += [view.type("block:add", **{column: "1"}) for column in ("name", "options")]
    assert all("part of its row's forward" in refusal["message"] for refusal in refusals)
    assert "bench." not in view.bench.script()


def test_a_measurement_becomes_columns_that_go_stale(view):
    frame = wb.shapes(view.bench.model, view.bench.example, operations=True)[[]]
    frame = frame.assign(other=frame.index, error=0.5, status="same")
    frame.loc["block:add", ["error", "status"]] = 2.0, "differs"
    grid = view.screen.panels.grid

    view.bench._session.measurements.keep("compare", frame)
    unfold(view, "block")

    assert view.rows["head"]["measured"]["error"]["text"] == "5.0e-1"
    assert view.rows["block:add"]["measured"]["status"]["alarm"]
    assert (grid.group, grid.stale_groups) == ("Compare", [])
    assert "≠ differs" in view.bench._repr_mimebundle_()["text/html"]
    nn.init.zeros_(view.bench.model.head.weight)
    view.select("head")
    assert grid.stale_groups == ["Compare"]
    assert not view.rows["block:add"]["measured"]["status"]["alarm"]
    assert "≠ differs" not in view.bench._repr_mimebundle_()["text/html"]


def test_a_finding_reveals_its_operation_and_moves_to_the_owner_when_that_is_folded(show):
    class Logs(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight).log()

    view = show(nn.Sequential(Logs(4, 4)), torch.randn(8, 4))

    def marked():
        badges = {path: row.get("badges") or () for path, row in view.rows.items()}
        return [path for path in badges if any("nonfinite" in b["text"] for b in badges[path])]

    view.perform("diagnose")
    assert marked() == ["0:log"]
    unfold(view, show=False)
    assert marked() == ["0"]


def test_a_patched_batch_says_so_and_is_not_run_again_without_its_patch(view):
    view.bench.run_batch(patch={"block.first": "zero"})
    assert "with a patch on block.first" in view.status

    unfold(view)

    assert view.rows["block.first"]["activation"]["value"] == 0
    assert "with a patch on block.first" in view.bench._repr_mimebundle_()["text/html"]
