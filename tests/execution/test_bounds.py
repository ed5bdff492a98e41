"""Labels and ids are checked before the kernel that would fail on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.analysis.trace import trace
from workbench.execution.bounds import BoundsGuard, OutOfRange

SCORES = torch.rand(3, 5, generator=torch.Generator().manual_seed(0))
CALLS = {
    "ce": lambda y: F.cross_entropy(SCORES, y),
    "by keyword": lambda y: F.cross_entropy(input=SCORES, target=y, ignore_index=5),
    "by position": lambda y: F.nll_loss(SCORES, y, None, None, -1),
    "pixels": lambda y: nn.CrossEntropyLoss()(SCORES.T[None], y[None]),
    "one sample": lambda y: F.cross_entropy(SCORES[0], y[0]),
    "margin": lambda y: F.multi_margin_loss(SCORES, y),
    "bce": lambda y: F.binary_cross_entropy(SCORES[:, 0], y / 4),
    "bce of logits": lambda y: F.binary_cross_entropy(y / 4, SCORES[:, 0]),
    "one hot": lambda y: F.one_hot(y, 5),
    "embedding": lambda y: nn.Embedding(5, 2)(y),
    "bag": lambda y: nn.EmbeddingBag(5, 2)(y[None]),
    "gather": lambda y: SCORES.gather(-1, index=y[:, None]),
    "scatter": lambda y: torch.zeros(3, 5).scatter_(1, y[:, None], 1.0),
    "subscript": lambda y: SCORES[torch.arange(3), y],
    "after an ellipsis": lambda y: SCORES[None, ..., y],
    "after a mask": lambda y: SCORES[None][torch.ones(1, 3).bool(), y],
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 4, 4, 2, 3, 5, -1, -6, -100]), min_size=3, max_size=3))
def test_the_guard_refuses_just_what_the_cpu_refuses(name, labels):
    call, labels = CALLS[name], torch.tensor(labels)
    try:
        wanted = call(labels)
    except (IndexError, RuntimeError):
        with pytest.raises(OutOfRange), BoundsGuard(indexing=True):
            call(labels)
    else:
        with BoundsGuard(indexing=True):
            assert call(labels).shape == wanted.shape


@pytest.mark.parametrize(
    "loss", [None, "nll", nn.CrossEntropyLoss(), lambda output, y: F.cross_entropy(output, y)]
)
@pytest.mark.parametrize("label", [3, -1])
def test_every_kind_of_loss_is_checked(loss, label):
    model, y = nn.Linear(5, 3), torch.tensor([0, 1, label])
    with pytest.raises(OutOfRange, match=f"label {label} .* from 0 to 2"):
        wb.fit(model, (SCORES, y), loss=loss, progress=False)
    with pytest.raises(OutOfRange, match=f"label {label} "):
        wb.capture(model, SCORES, target=y, loss=loss)


class OwnLoss(nn.Embedding):
    def forward(self, ids, labels):
        return F.cross_entropy(super().forward(ids).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(("bad", "message"), [("ids", "id 7 "), ("labels", "label 7 ")])
def test_the_forward_pass_is_checked_on_a_device_that_needs_it(monkeypatch, bad, message):
    monkeypatch.setattr("workbench.execution.bounds._SAFE_DEVICES", ())
    good = torch.tensor([[0, 1], [1, 2]])
    data = {"ids": good, "labels": good} | {bad: good.masked_fill(good == 2, 7)}
    with pytest.raises(OutOfRange, match=message):
        wb.fit(OwnLoss(4, 3), data, progress=False, batch_size=1)


class Lookup(nn.Module):
    """Its table is a buffer, so even a pass for shapes looks the ids up for real."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Buffer(SCORES), nn.Linear(5, 3)

    def forward(self, ids):
        return self.head(self.table[ids])


def test_every_way_of_running_a_model_is_checked(monkeypatch):
    model, good, bad = Lookup(), torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3])
    unguarded = wb.shapes(model, good), len(trace(model, good).ops)
    monkeypatch.setattr("workbench.execution.bounds._SAFE_DEVICES", ())
    message = "index 3 is out of range for a dimension of size 3"

    assert wb.shapes(model, good).equals(unguarded[0])
    assert len(trace(model, good).ops) == unguarded[1]
    assert message in wb.shapes(model, bad).at["", "problem"]
    for analysis in (wb.capture, wb.gradcheck):
        with pytest.raises(wb.TableError, match=message):
            analysis(model, bad)
    for work in (wb.diagnose, wb.fit):
        with pytest.raises(wb.TableError, match=message):
            work(model, (bad, good))


def test_tensors_without_values_pass():
    labels = torch.tensor([0, 1, 2])
    with BoundsGuard(indexing=True):
        assert F.cross_entropy(SCORES.to("meta"), labels.to("meta")).is_meta
        losses = torch.vmap(F.cross_entropy)(SCORES, labels)
    torch.testing.assert_close(losses, F.cross_entropy(SCORES, labels, reduction="none"))
