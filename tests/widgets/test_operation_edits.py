"""Editing operations in the grid."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.act, self.a = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)

    def forward(self, x):
        y = F.relu(self.a(x))
        return self.act(F.relu(self.b(y)) - x)


X = torch.linspace(-2, 2, 12).view(3, 4)


@pytest.fixture
def view(show):
    torch.manual_seed(0)
    view = show(Net(), X)
    view.original = copy.deepcopy(view.bench.model)
    view.perform("operations", owners=None, show=True)
    return view


def expect(view, first, second, last=F.relu):
    """The model computes this, its script makes it again, and one undo takes it all back."""
    model = view.original
    expected = last(second(model.b(first(model.a(X)))) - X)
    again = wb.Workbench(copy.deepcopy(model), X)
    exec(view.bench.script(), {"bench": again})
    for edited in (view.bench.model, again.model):
        torch.testing.assert_close(edited(X), expected)
    view.perform("undo")
    assert list(view.rows) == ["", "a", ":relu", "b", ":relu_2", ":sub", "act"]


def test_a_typed_kind_replaces_operations_and_rows_alike(view):
    assert view.type(":relu_2", "act", ":relu", module="leakyrelu 0.5") is None
    assert list(view.rows) == ["", "a", "relu", "b", "relu_2", ":sub", "act"]
    assert view.rows["relu"]["changed"]
    assert view.rows[""]["options"] == ""
    expect(view, *[nn.LeakyReLU(0.5)] * 3)


def test_a_second_delete_spares_the_operation_that_has_taken_over_the_path(view):
    keys = view.keys([":relu"])
    assert view.perform("remove", keys=keys) is None
    assert view.rows[":relu"]["expression"]["text"] == "F.relu(self.b(y))"
    assert "not in the model" in view.perform("remove", keys=keys)["message"]
    expect(view, nn.Identity(), F.relu)


def test_a_row_is_added_after_each_selected_operation_in_one_call(view):
    anchor, other = view.keys([":relu", ":relu_2"])
    typed = {"cells": {"module": "sigmoid"}, "others": [other], "follow": True}

    assert (
        view.perform("edit", key="new", place={"where": "after", "anchor": anchor}, **typed) is None
    )

    assert [row["key"] for row in view.rows.values()][3] == "new"
    assert view.bench.script().count("bench.insert") == 1
    expect(view, *[lambda x: x.relu().sigmoid()] * 2)


@pytest.mark.parametrize("anchor", [":relu", "a"])
def test_pasted_rows_run_in_their_order_and_are_selected(view, anchor):
    place = {"where": "after", "anchor": view.keys([anchor])[0], "onto_root": False}

    assert view.perform("paste", text="1\ttanh\n1\tsigmoid", **place) is None

    assert view.screen.selection.keys == view.keys(["tanh", "sigmoid"])
    before = F.relu if anchor == ":relu" else nn.Identity()
    expect(view, lambda x: before(x).tanh().sigmoid(), F.relu)


def test_a_refusal_at_one_operation_changes_no_row(view):
    refusal = view.type(":relu", "act", module="linear")
    assert refusal["column"] == "options"
    assert view.type(":relu", ":sub", "act", module="linear 3, 3")
    assert not view.bench._session.view.can_undo
