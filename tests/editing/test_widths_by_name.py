"""Sizes that a pass does not show follow by their names: records, vocabularies and classes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.handwritten import (
    Net,
    rows,
    steps,
    tokens,
)


class Recording(nn.Module):
    """Its forward reads none of the sizes that it stores."""

    def __init__(self, inner=12, classes=5):
        super().__init__()
        self.intermediate_size, self.num_classes = inner, classes
        self.gate, self.up = nn.Linear(8, inner), nn.Linear(8, inner)
        self.down = nn.Linear(inner, classes)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def test_a_size_that_a_row_only_records_sets_the_width_that_it_names():
    model, x = Recording(), torch.randn(2, 8)
    bench, before = wb.Workbench(model, x), model(x)

    bench.set("", intermediate_size=20, num_classes=3)

    assert repr(model) == repr(Recording(20, 3))
    assert (model.intermediate_size, model.num_classes) == (20, 3)
    torch.testing.assert_close(model(x), before[:, :3])


def test_a_count_of_classes_means_the_output_among_equal_widths():
    bench = wb.Workbench(Recording(5, 5), torch.randn(2, 8))
    bench.set("", num_classes=3)
    assert repr(bench.model) == repr(Recording(5, 3))


def detect(m, x):
    """As Faster R-CNN does. Only the index says that scores and boxes go together."""
    scores, boxes = m.scores(x).reshape(-1), m.boxes(x).view(len(x), -1, 4).reshape(-1, 4)
    kept = torch.where(scores > 0)[0]
    return scores[kept], boxes[kept]


@pytest.mark.parametrize("classes", [3, 9])
def test_a_detectors_boxes_follow_its_classes(classes):
    model = Net(detect, scores=nn.Linear(6, 7), boxes=nn.Linear(6, 28))
    plain, kept = copy.deepcopy(model), min(classes, 7)

    wb.Workbench(model, rows()).set("scores", out_features=classes)

    assert model.boxes.out_features == 4 * classes
    assert torch.equal(model.scores.weight[:kept], plain.scores.weight[:kept])
    assert torch.equal(model.boxes.weight[: 4 * kept], plain.boxes.weight[: 4 * kept])


def test_classes_that_labels_index_change_as_long_as_the_labels_fit():
    def forward(m, x, y):
        return m.a(x).view(len(x), -1, m.num_classes)[torch.arange(len(x)).to(y), :, y]

    model = Net(lambda m, x, y: forward(m, x, y) if x.any() else None, a=nn.Linear(6, 16))
    model.num_classes, example = 8, (rows(), torch.arange(5))
    bench, before = wb.Workbench(model, example), model(*example)

    with pytest.raises(wb.TableError, match="out of bounds"):
        bench.set("", num_classes=4)
    bench.set("", num_classes=6)

    assert model.a.out_features == 12
    torch.testing.assert_close(model(*example), before)


def test_a_customary_size_that_the_pass_never_reads_follows_unless_it_is_a_scale():
    parts = {"a": nn.GRU(6, 8), "b": nn.Linear(8, 2), "hidden_size": 8, "d_model": 8, "window": 8}
    model = Net(lambda m, x: m.b(m.a(x)[0] * m.d_model**0.5), **parts)
    wb.Workbench(model, steps()).set("a", hidden_size=12)
    assert (model.hidden_size, model.d_model, model.window) == (12, 8, 8)


@pytest.mark.parametrize(("path", "option"), [("a", "num_embeddings"), ("b", "out_features")])
def test_a_vocabulary_changes_at_both_ends(path, option):
    parts = {"a": nn.Embedding(7, 4), "pos": nn.Embedding(7, 4), "b": nn.Linear(4, 7)}
    model = Net(lambda m, x: m.b(m.a(x) + m.pos(x)), **parts, vocab_size=7)
    wb.Workbench(model, tokens()).set(path, **{option: 9})
    assert (model.a.num_embeddings, model.b.out_features, model.pos.num_embeddings) == (9, 9, 7)


def test_a_mask_head_follows_a_detectors_classes():
    heads = {"cls_score": nn.Linear(6, 5), "mask_fcn_logits": nn.Linear(6, 5)}
    model = Net(lambda m, x: (m.cls_score(x), m.mask_fcn_logits(x)), **heads)
    expected = model(x := rows())
    wb.Workbench(model, x).set("cls_score", out_features=3)
    torch.testing.assert_close(model(x), [scores[:, :3] for scores in expected])


@pytest.mark.parametrize(
    "loss",
    [
        lambda one, other: F.cross_entropy(one + other, torch.arange(5)),
        F.mse_loss,
        F.cosine_similarity,
        F.pairwise_distance,
        torch.cdist,
    ],
)
def test_a_forward_that_computes_a_loss(loss):
    model = Net(lambda m, x: loss(m.a(x), m.b(x)), a=nn.Linear(6, 8), b=nn.Linear(6, 8))
    assert wb.Workbench(model, rows()).set("a", out_features=5).followed == {
        "b": {"out_features": 5}
    }
    assert model(rows()).isfinite().all()


def test_a_class_that_the_example_has_cannot_go():
    model = Net(lambda m, x, y: F.cross_entropy(m.a(x), y), a=nn.Linear(6, 8))
    with pytest.raises(wb.TableError, match="index 4 is out of range"):
        wb.Workbench(model, (rows(), torch.arange(5))).set("a", out_features=4)
