"""What the kernel sends the grid, and what it does with a gesture that had to wait."""

import threading

import pytest
import torch
from comm import DummyComm, get_comm_manager
from torch import nn

from tests.support.models import cnn, fingerprint, images, mlp
from workbench.model.lock import model_lock


@pytest.mark.parametrize(
    ("gesture", "path", "is_refused"),
    [
        ("remove", "features.2", True),
        ("remove", "features", True),
        ("undo", None, True),
        ("duplicate", "flatten", False),
    ],
)
def test_a_gesture_is_refused_if_a_cell_has_changed_its_rows(show, gesture, path, is_refused):
    view = show(model := cnn(), images())
    seen, arguments = view.screen.panels.grid.revision, {"keys": view.keys([path])} if path else {}
    view.bench.replace("features.2", "tanh")
    before = fingerprint(model)

    refusal = view.perform(gesture, seen, **arguments)

    assert (refusal is not None) == is_refused == (fingerprint(model) == before)


def test_a_views_own_edits_and_new_figures_do_not_outdate_its_later_gestures(show):
    view = show(model := mlp(), torch.ones(2, 4))
    seen = view.screen.panels.grid.revision
    view.type("1", module="gelu")
    view.bench.run_batch()
    assert view.perform("remove", seen, keys=view.keys(["1"])) is None
    assert len(model) == 4


def test_the_gradients_to_rank_by_are_autograds_and_the_largest_is_marked(show):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), torch.randn(3, 4)
    nn.init.constant_(model[1].weight[0], 50.0)
    view = show(model, x, loss=lambda output: output.sum())
    view.bench.run_batch()

    hidden = model[0](x)
    [gradient] = torch.autograd.grad(model[1](hidden).sum(), hidden)
    cells = {path: row["gradient"] for path, row in view.rows.items()}
    assert cells["0"]["value"] == pytest.approx(gradient.square().mean().sqrt().item())
    assert [path for path, cell in cells.items() if cell.get("largest")] == ["0"]


def test_a_rank_is_that_of_the_first_tensor_or_else_the_kinds_usual_one(show):
    lstm = show(nn.LSTM(4, 2), torch.ones(5, 3, 4)).rows[""]
    assert (lstm["rank"], lstm["outputRank"]) == (3, 3)
    unreached = show(nn.Sequential(nn.Conv3d(1, 2, 3), nn.ReLU())).rows
    assert [row["rank"] for row in unreached.values()] == [0, 5, 0]


def test_a_page_that_loads_gets_the_widgets_between_two_training_steps(show):
    show(mlp())
    comm, sent = DummyComm(), []
    comm.send = lambda data, **_: sent.append(data["method"])
    get_comm_manager().targets["jupyter.widget.control"](comm, {"metadata": {"version": "1.0.0"}})
    request = {"content": {"data": {"method": "request_states"}}}
    page = threading.Thread(target=comm.handle_msg, args=[request])
    with model_lock():
        page.start()
        page.join(0.2)
        assert sent == []
    page.join()
    assert sent == ["update_states"]


def test_one_kind_typed_over_all_rows_does_not_replace_the_model(show):
    view = show(model := nn.Sequential(nn.Linear(4, 3), nn.ReLU()))
    assert "whole model" in view.type("1", "", "0", module="gelu")["message"]
    assert view.bench.model is model
    assert isinstance(model[1], nn.ReLU)


def test_a_missing_row_gets_a_name_among_named_rows(show):
    rows = [(0, "sequential"), (1, "conv2d", "conv", "1, 2, 3"), (1, "linear", "head", "8, 2")]
    view = show(rows, torch.ones(1, 1, 4, 4))
    view.perform("fix")
    assert list(view.rows) == ["", "conv", "flatten", "head"]
