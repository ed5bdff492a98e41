"""The Findings tab and the grid's marks, in the kernel."""

import torch
from torch import nn

from tests.diagnostics.test_gradcheck import around, scale
from tests.support.setups.parts import Net, filled, mlp, table
from tests.support.training import train
from tests.support.view import until
from workbench.widgets.screen.screen import Screen
from workbench.widgets.views import Chart


def opened(show, *args, **settings):
    view = show(*args, **settings)
    view.screen.panels.overview.open_tab("Findings")
    return view


def marks(view, sort):
    return {path: row[sort] for path, row in view.rows.items() if row.get(sort)}


def test_a_badge_follows_its_row_and_goes_stale_with_an_edit(show):
    view = opened(show, mlp(last=[nn.Softmax(1)]), data=table())
    view.bench.diagnose()
    assert [b["tone"] for b in marks(view, "badges")["5"]] == ["error"]
    assert "Findings (1)" in view.screen.panels.overview.tabs.labels

    view.bench.insert("drop", before="0")

    assert [b["tone"] for b in marks(view, "badges")["6"]] == ["stale"]
    assert view.control("Apply") is None


def test_applying_a_rate_fills_the_field_and_undo_puts_back_what_was_typed(show):
    view = opened(show, mlp(), data=table())
    view.control("lr").value = "2"
    view.control("Diagnose").click()
    view.control("Apply").click()
    assert float(view.control("lr").value) <= 0.01
    view.bench.undo()
    assert view.control("lr").value == "2"


def test_a_run_brings_its_findings(show):
    view = opened(show, filled(mlp(), lambda bias: bias.fill_(-9), "2.bias"), data=table())
    view.control("epochs").value = 2
    view.control("Train").click()
    until(lambda: "Done" in view.screen.panels.training._progress.value)
    view.screen.updates.catch_up()
    assert [(b["text"], b["tone"]) for b in marks(view, "badges")["3"]] == [("⚠ dead", "warning")]


def test_checks_colour_the_rows_until_the_next_edit(show):
    view = opened(show, around(scale(1.03)), torch.randn(5, 4))
    view.control("Check gradients").click()
    assert [p for p, mark in marks(view, "verdict").items() if mark["tone"] != "pass"] == ["0.2"]
    view.control("Check parity").click()
    assert {mark["tone"] for mark in marks(view, "verdict").values()} == {"pass"}
    view.bench.remove("0.3")
    assert marks(view, "verdict") == {}


def test_names_stay_text_and_refusals_are_shown(show):
    model = Net(lambda m, x: m.net(x), net=mlp(), **{"<img src=x>": nn.Linear(2, 2)})
    view = opened(show, model, data=table())
    view.control("Diagnose").click()
    entry = next(iter(view.screen.panels.checks._list._entries.values()))
    assert all("&lt;img" in part.value for part in (entry._message, entry._fix))

    view = opened(show, mlp())
    view.control("Check gradients").click()
    assert "There is no batch to check with.<" in view.status


def test_training_and_a_click_on_a_row_leave_the_results_on_every_screen(show):
    view = opened(show, mlp(last=[nn.Softmax(1)]), data=table())
    for label in ("Diagnose", "Check gradients", "Try fix"):
        view.control(label).click()
    before = marks(view, "badges"), marks(view, "verdict")
    view.control("epochs").value = 1
    train(view)
    view.select("0")

    assert all(before)
    assert (marks(view, "badges"), marks(view, "verdict")) == before
    (second := Screen(view.bench._session)).show()
    for checks in (view.screen.panels.checks, second.panels.checks):
        assert checks.marks == view.screen.panels.checks.marks
        assert "changed the model since" in checks._about.value
        assert "nothing wrong" not in checks._about.value
        assert isinstance(checks._list.widget.children[0].children[-1], Chart)
    second.close()
    view.screen.panels.overview.open_tab("Findings")
    view.control("Apply").click()
    assert view.bench.script() == 'bench.remove("5")\n'


def test_a_click_applies_only_the_fix_that_it_was_shown_for(show):
    view = opened(show, mlp(last=[nn.Softmax(1), nn.Softmax(1)]), data=table())
    view.control("Diagnose").click()
    apply, try_fix = view.control("Apply"), view.control("Try fix")
    for button in (apply, apply, try_fix):
        button.click()
    assert len(view.bench.versions) == 2
    assert view.bench._session.view.checks.trials == {}

    # The rows may also be moved by code that the screen has not heard of.
    apply = view.control("Apply")
    view.bench.model.insert(0, nn.Identity())
    apply.click()
    assert len(view.bench.versions) == 2
    assert view.control("Apply") is None
