"""The Findings tab and the grid's marks, in the kernel."""

import torch
from torch import nn

from tests.diagnostics.test_gradcheck import around, scale
from tests.support.setups.parts import Net, filled, mlp, table
from tests.support.view import until


def opened(show, *args, **settings):
    view = show(*args, **settings)
    view.screen.panels.overview.tabs.value = "Findings"
    return view


def marks(view, sort):
    return {path: row[sort] for path, row in view.rows.items() if row.get(sort)}


def test_a_badge_follows_its_row_and_goes_stale_with_an_edit(show):
    view = opened(show, mlp(last=[nn.Softmax(1)]), data=table())
    view.bench.diagnose()
    assert [b["tone"] for b in marks(view, "badges")["5"]] == ["error"]
    assert view.screen.panels.overview.tabs.label == "Findings (1)"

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
    entry = view.screen.panels.checks._list._entries[0]
    assert all("&lt;img" in part.value for part in (entry._message, entry._fix))

    view = opened(show, mlp())
    view.control("Check gradients").click()
    assert "Give the Workbench an example" in view.status
