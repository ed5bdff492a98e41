"""A detector's classes change in heads that pack them with anchors and boxes."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import workbench as wb
from tests.support import detectors
from tests.support.detectors import CLASSES
from tests.support.handwritten import Net, rows
from tests.support.models import fingerprint

HEAD = "head.classification_head"
# Each: the model, a layer that scores classes, its anchors, and the outputs before the classes.
DETECTORS = {
    "retinanet": (detectors.retinanet, f"{HEAD}.cls_logits", 3, 0),
    "fcos": (detectors.fcos, f"{HEAD}.cls_logits", 1, 0),
    "ssd": (detectors.ssd, f"{HEAD}.module_list.1", 6, 0),
    "faster r-cnn": (detectors.faster_rcnn, "roi_heads.box_predictor.cls_score", 1, 0),
    "yolo": (partial(detectors.yolo, detectors.AnchorDetect), "detect.m.0", 3, 5),
    "anchor-free": (partial(detectors.yolo, detectors.AnchorFreeDetect), "detect.cv3.1.1", 1, 0),
}


def by_anchor(layer, anchors):
    return layer.weight.detach().unflatten(0, (anchors, -1))


@pytest.mark.parametrize("name", DETECTORS)
def test_each_anchor_keeps_its_first_classes(name):
    make, path, anchors, extra = DETECTORS[name]
    torch.manual_seed(0)
    model, inputs = make()
    bench, layer = wb.Workbench(model.eval(), inputs), model.get_submodule(path)
    weights, before, chance = by_anchor(layer, anchors), fingerprint(model), random.Random(name)
    option = "out_features" if layer.weight.ndim == 2 else "out_channels"
    # With twice the outputs, twice the anchors would fit as well.
    for classes in (chance.randrange(2, CLASSES), 2 * CLASSES + extra):
        for row, options in ((path, {option: anchors * (classes + extra)}), ("", {"nc": classes})):
            bench.set(row, **options)

            kept = min(classes, CLASSES) + extra
            assert by_anchor(layer, anchors).shape[1] == classes + extra
            assert torch.equal(by_anchor(layer, anchors)[:, :kept], weights[:, :kept])
            model(**inputs)
            bench.undo()
            assert fingerprint(model) == before


@pytest.mark.parametrize("name", ["retinanet", "ssd"])
def test_a_detector_trains_on_a_class_that_it_has_gained(name):
    model, inputs = DETECTORS[name][0]()
    wb.Workbench(model.eval(), inputs).set(HEAD, num_classes=9)
    targets = [{"boxes": torch.tensor([[2.0, 2, 10, 10]]), "labels": torch.tensor([8])}]

    sum(model.train()(**inputs, targets=targets).values()).backward()

    _, path, anchors, _ = DETECTORS[name]
    assert model.get_submodule(path).weight.grad.shape[0] == 9 * anchors


def test_new_classes_start_as_rare_as_the_old_ones():
    model, inputs = detectors.retinanet()
    expected = model.eval()(**inputs)
    wb.Workbench(model, inputs).set(HEAD, num_classes=9)
    assert_close(model(**inputs), expected)


def test_a_width_that_fits_no_number_of_classes_is_refused_with_the_nearest():
    model, inputs = detectors.retinanet()
    with pytest.raises(wb.TableError, match="nearest sizes that work are 9 and 12"):
        wb.Workbench(model.eval(), inputs).set(f"{HEAD}.cls_logits", out_channels=10)


def test_a_head_without_usual_names_changes_its_classes_if_its_anchors_cannot():
    def forward(m, x):
        return m.a(x).view(len(x), -1, m.kinds).split([3], 1)[0]

    model = Net(forward, a=nn.Linear(6, 18), kinds=6)
    assert wb.Workbench(model, rows()).set("a", out_features=12).followed == {"": {"kinds": 4}}


def test_detr_keeps_its_class_for_no_object_last():
    model, inputs = detectors.detr()
    expected = model.eval()(**inputs).logits
    wb.Workbench(model, inputs).set("", num_labels=2)
    assert_close(model(**inputs).logits, expected[..., [0, 1, CLASSES]])
    assert model.config.num_labels == 2
