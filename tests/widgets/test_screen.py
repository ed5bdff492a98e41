"""What the screen does with gestures, and what it shows."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from IPython.core.events import EventManager, available_events
from torch import nn

import workbench as wb
from tests.support.models import cnn, fingerprint, images, mlp
from tests.support.view import View
from workbench.session import loops


@pytest.fixture
def events(monkeypatch):
    """IPython's own dispatcher. Having no shell to print to, it raises if a callback does."""
    events = EventManager(None, available_events)
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(events=events))
    return events


def test_a_row_shows_its_shapes_and_costs(show):
    view = show(cnn(), images())
    columns = ("input", "output", "parms", "flops", "memory")
    texts = {path: [row[column]["text"] for column in columns] for path, row in view.rows.items()}
    assert texts["head"] == ["5×144", "5×10", "1,450", "14.4 k", "200 B"]
    assert texts["features"][:3] == ["5×1×8×8", "5×4×6×6", "48"]
    assert "real pass" not in view.screen.panels.status._totals.value
    view.control("Run batch").click()
    assert view.screen.panels.grid.group == "Gradients"


@pytest.mark.parametrize(
    ("count", "text"), [(999_999, "999,999"), (11_689_512, "11.7 M"), (999_885_952, "1 G")]
)
def test_a_count_that_rounds_up_takes_the_next_prefix(show, count, text):
    view = show(nn.Linear(count, 1, bias=False, device="meta"))
    assert view.rows[""]["parms"]["text"] == text


def test_shapes_from_a_real_pass_say_why(show):
    view = show(nn.Sequential(nn.LazyLinear(3)), torch.ones(2, 4))
    assert "real pass, as row &quot;0&quot; is lazy" in view.screen.panels.status._totals.value


def test_one_fix_corrects_a_norm_and_the_next_layer_but_no_other_mismatch(show):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(6), nn.Linear(6, 5), nn.Linear(3, 2))
    view, before = show(model, torch.ones(2, 4)), fingerprint(model)
    assert [row["fix"] for row in view.rows.values()] == [
        None,
        None,
        "Set num_features=8",
        None,
        None,
    ]

    view.perform("fix")

    assert (model[1].num_features, model[2].in_features) == (8, 8)
    assert view.rows["3"]["fix"] == "Set in_features=5"
    view.perform("undo")
    assert fingerprint(model) == before


def test_a_fix_may_be_on_another_row_than_the_mismatch(show):
    view = show([(0, "residual"), (1, "linear", "fc", "4, 6")], torch.ones(2, 4))
    assert view.rows[""]["fix"] == "Set out_features=4 on fc"
    assert view.perform("fix") is None
    assert view.bench.problems.empty
    assert "no mismatch" in view.perform("fix")["message"]


@pytest.mark.parametrize("path", ["3", "4"])
@pytest.mark.parametrize(
    "cells",
    [{"module": "linear out_features=10"}, {"module": "linear", "options": "out_features=10"}],
)
def test_typing_over_a_row_needs_no_input_size(show, path, cells):
    view = show(mlp(), torch.ones(2, 4))
    assert view.type(path, **cells) is None
    assert view.rows[path]["options"] == "6, 10"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("out_channels=6", {"out_channels": 6, "stride": 2, "bias": False}),
        ("stride=1", {"out_channels": 4, "bias": False}),
        ("1, 4, 3, stride=2", {"out_channels": 4, "stride": 2}),
    ],
)
def test_an_option_typed_over_a_cell_leaves_the_others(show, text, options):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, stride=2, bias=False))
    assert show(model, torch.ones(2, 1, 8, 8)).type("0", options=text) is None
    assert repr(model[0]) == repr(torch.nn.Conv2d(1, kernel_size=3, **options))


def test_a_prompt_leaves_the_input_size_out(show):
    refusal = show(mlp(), torch.ones(2, 4)).type("1", module="linear")
    assert refusal["message"] == "linear needs out_features. For example: out_features=3"


def test_marks_show_the_last_edit_and_outlast_a_batch(show):
    view = show(mlp(), torch.ones(2, 4))
    assert view.changed == {}
    widened = {
        "0": ["options", "output", "parms"],
        "1": ["input", "output"],
        "2": ["input", "options", "parms"],
    }
    view.bench.set("0", out_features=8)
    view.bench.run_batch()
    assert view.changed == widened
    view.bench.replace("3", "gelu")
    assert view.changed == {"3": ["module"]}
    view.bench.undo()
    view.bench.undo()
    assert view.changed == widened
    view.bench.init("4", "zeros")
    assert view.changed == {"4": ["parms"]}


def test_the_ancestors_of_a_removed_row_and_a_moved_row_are_marked(show):
    view = show(cnn(), images())
    view.bench.remove("features.2")
    assert [path for path, row in view.rows.items() if row["changedInside"]] == ["", "features"]
    view.bench.move("head", before="features")
    assert "module" in view.changed["head"]


def test_a_tied_width_is_offered_alone_in_the_grid_and_the_form(show):
    view = show(mlp(), torch.ones(2, 4))
    refusal = view.type("0", options="5, 6")
    assert refusal["alone"] == "Change only this row"
    assert "follow=" not in refusal["message"] + view.status
    assert "alone" not in view.type("0", options="4, 6, bais=False")

    view.select("0")
    assert view.control("Change only this row") is None
    view.control("in_features").value = "5"
    view.control("Change only this row").click()

    assert view.bench.script().strip() == 'bench.set("0", follow=False, in_features=5)'
    assert view.control("Change only this row") is None


def test_drift_is_measured_on_request(show):
    view = show(mlp(), torch.ones(2, 4))
    report = view.bench.init("4", "zeros")
    view.control("Measure drift").click()
    assert report.summary.partition('"')[0] in view.status
    assert "or 100% in norm" in view.status
    view.bench.undo()
    assert view.control("Measure drift") is None


@pytest.mark.parametrize("text", ["4, 6, bias=False", "bias=False"])
def test_several_rows_take_just_the_changed_options_as_one_step(show, text):
    view = show(mlp(), torch.ones(2, 4))
    view.type("0", "4", options=text)
    assert [view.rows[path]["options"] for path in "024"] == [
        "4, 6, bias=False",
        "6, 6",
        "6, 2, bias=False",
    ]
    view.perform("undo")
    assert [view.rows[path]["options"] for path in "04"] == ["4, 6", "6, 2"]


def test_an_edit_of_several_rows_is_all_or_nothing(show):
    view = show(model := mlp(), torch.ones(2, 4))
    before = fingerprint(model)
    refusal = view.type("0", "1", options="4, 6, bias=False")
    assert refusal["message"].startswith("Row \"1\": relu has no option 'bias'")
    assert fingerprint(model) == before


def test_a_module_replaces_a_selected_subtree_once(show):
    view = show(cnn(), images())
    assert view.type("features.2", "features", "head", module="gelu") is None
    assert list(view.bench.table.module) == ["sequential", "gelu", "flatten", "gelu"]


def test_the_inspector_acts_on_all_selected_rows(show):
    view = show(model := mlp(), torch.ones(2, 4))
    view.select("2", "3", "4")
    view.control("Freeze").click()
    assert [model[at].weight.requires_grad for at in (0, 2, 4)] == [True, False, False]
    view.control("Unfreeze").click()
    view.control("The scheme for new weights").value = "ones"
    view.control("Init").click()
    view.select("4", "0")
    view.control("bias").value = False

    assert view.bench.script().splitlines() == [
        'bench.freeze(["2", "4"])',
        'bench.unfreeze(["2", "4"])',
        'bench.init(["2", "4"], "ones")',
        'bench.set(["0", "4"], bias=False)',
    ]


def test_the_grid_follows_a_cell_that_changes_rows_or_values(events, show, monkeypatch):
    view = show(model := cnn(), images())
    model.features[2] = nn.Tanh()
    events.trigger("post_run_cell", None)
    assert view.rows["features.2"]["module"] == "tanh"
    assert list(view.changed) == ["features.2"]

    view.bench.run_batch()
    monkeypatch.setattr(view.bench._session, "shapes", None)  # Neither of these needs a pass.
    wb.capture(model, images())
    view.sent.clear()
    events.trigger("post_run_cell", None)
    assert view.sent == []

    model(images()).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    events.trigger("post_run_cell", None)
    assert view.screen.panels.grid.stale
    assert list(view.changed) == ["features.2"]


def test_a_model_that_can_no_longer_be_read_does_not_fail_the_cell(events, show, monkeypatch):
    view = show(model := mlp(), torch.ones(2, 4))
    model[0].bias = None
    monkeypatch.setattr(view.bench._session, "rows", lambda: 1 / 0)
    events.trigger("post_run_cell", None)
    assert "out of date. ZeroDivisionError" in view.status


def test_closing_lets_go_of_the_shell_and_the_model(events):
    view = View(mlp(), torch.ones(2, 4))
    model = weakref.ref(view.bench.model)
    view.select("0")
    assert len(events.callbacks["post_run_cell"]) == 2
    view.bench.close()
    del view
    gc.collect()
    assert events.callbacks["post_run_cell"] == [loops.gate._cell_ended]
    assert model() is None


def test_the_code_is_written_only_while_it_is_open(show, monkeypatch):
    written = []

    def to_python(model):
        written.append(model)
        return wb.to_python(model)

    monkeypatch.setattr("workbench.widgets.panels.code.to_python", to_python)
    view = show(mlp(), torch.ones(2, 4))
    view.bench.replace("1", "gelu")
    assert written == []
    monkeypatch.setattr("__main__.bench", view.bench, raising=False)

    view.control("Code").click()
    view.bench.replace("3", "silu")

    edits, model = view.screen.panels.code.widget.listings
    assert edits["code"] == view.bench.script()
    assert "nn.SiLU()" in model["code"]


def test_the_code_panel_says_why_a_model_has_no_source(show):
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(wb.TableError) as refusal:
        wb.to_python(model)
    view = show(model, torch.ones(2, 4))
    view.control("Code").click()
    assert view.screen.panels.code.widget.listings[1]["note"] == str(refusal.value)
