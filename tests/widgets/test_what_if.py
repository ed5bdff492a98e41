"""The Ablate and Compare tabs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.models import fingerprint
from tests.support.notebook import Notebook


class Net(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.hidden, self.head = scale, nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.hidden(x).tanh() * self.scale)


def text(view, panel):
    parts = getattr(view.screen.panels, panel).widget.children[1].children
    return " ".join(getattr(part, "value", "") for part in parts)


def statuses(view):
    return {path: row["measured"]["status"]["text"] for path, row in view.rows.items()}


@pytest.fixture
def view(show):
    torch.manual_seed(0)
    return show(Net(), data=(torch.randn(8, 4), torch.randint(3, (8,))))


def test_an_ablation_gives_the_loss_of_plain_pytorch_and_edits_nothing(view):
    model, batch = view.bench.model, view.bench._session._setup.batch
    before = fingerprint(model)
    view.perform("operations", owners=None, show=True)
    view.select(":tanh")
    assert view.perform("ablate") is None
    view.control("What to replace").value = "channel"
    field = view.control("Which ones, as in 0, 4-7")
    assert field.placeholder == "0 to 5"

    field.value = "0, 3 - 4"

    hidden = model.hidden(batch.example).tanh()
    kept = torch.tensor([0, 1, 1, 0, 0, 1])
    old, new = (F.cross_entropy(model.head(h), batch.target) for h in (hidden, hidden * kept))
    shown, earlier = text(view, "ablation").split("Earlier")
    assert f"{old:.4g} → {new:.4g}" in shown
    assert f"{model.head(hidden * kept)[0].softmax(0).max():.1%}" in shown
    assert "bench.ablate(&quot;:tanh&quot;, channels=[0, 3, 4])" in shown
    assert f"{F.cross_entropy(model.head(0 * hidden), batch.target) - old:+.3g}" in earlier
    assert fingerprint(model) == before
    view.select("head")
    assert "before the last change" not in text(view, "ablation")
    view.bench.set("head", bias=False)
    assert "before the last change" in text(view, "ablation")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("one", "such as 3"), ("4-2", "such as 3"), ("-1", "such as 3"), ("6", "6")],
)
def test_channels_that_the_row_lacks_are_refused(view, typed, cause):
    view.select("hidden")
    view.perform("ablate")
    view.control("What to replace").value = "channel"
    view.control("Which ones, as in 0, 4-7").value = typed
    assert cause in view.status
    assert "alert" in view.status


def test_an_output_that_is_no_prediction_is_charted(show):
    view = show(nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh()), torch.randn(1, 1, 6, 6))
    assert "Select the rows" in view.perform("ablate")["message"]
    view.select("0")
    view.perform("ablate")
    assert len(view.screen.panels.ablation._chart.figures) == 2


def test_the_last_edit_is_compared_and_its_row_is_the_cause(view):
    view.screen.panels.overview.open_tab("Compare")
    view.control("Compare with").click()
    assert "no edit" in view.status
    view.bench.set("hidden", bias=False)

    view.control("Compare with").click()

    assert statuses(view) == {"": "↳ follows", "hidden": "≠ differs", "head": "↳ follows"}
    view.control("hidden").click()
    assert view.screen.selection.keys == view.keys(["hidden"])
    view.control("Clear").click()
    assert not any(row["measured"] for row in view.rows.values())


def test_a_model_of_the_notebook_is_compared_down_to_its_operation(view, monkeypatch):
    notebook, other = Notebook(monkeypatch), copy.deepcopy(view.bench.model)
    other.scale = 2
    notebook.variables.update(mine=view.bench, ports={"b": other}, loss=nn.MSELoss())
    notebook.variables.update(part=view.bench.model.head)
    view.screen.panels.overview.open_tab("Compare")
    menu = view.control("The other model")
    assert menu.options[1:] == ('ports["b"]',)
    menu.index = 1

    view.control("Compare with").click()

    assert statuses(view)[""] == "≠ differs"
    x = view.bench._session.view.example
    expected = (other(x) - view.bench.model(x)).norm() / view.bench.model(x).norm()
    assert view.rows[""]["measured"]["error"]["value"] == pytest.approx(expected.item(), rel=1e-4)
    assert view.perform("operations", owners=None, show=True) is None
    assert [path for path, status in statuses(view).items() if "≠" in status] == [":mul"]
    assert "mine.compare(ports[&quot;b&quot;], operations=True)" in text(view, "comparison")
