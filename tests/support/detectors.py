"""Tiny detectors with six classes: torchvision's, two in the style of YOLO, and DETR."""

import torch
import transformers as hf
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

CLASSES = 6
SIDES = {"min_size": 16, "max_size": 16}


def backbone(width=8):
    layers = nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(3, width, 1))
    layers.out_channels = width
    return layers


def images():
    return {"images": [torch.rand(3, 16, 16)]}


def anchors(ratios=(0.5, 1.0, 2.0)):
    return AnchorGenerator(((8,),), (ratios,))


def retinanet():
    return detection.RetinaNet(backbone(), CLASSES, anchor_generator=anchors(), **SIDES), images()


def fcos():
    return detection.FCOS(
        backbone(32), CLASSES, anchor_generator=anchors((1.0,)), **SIDES
    ), images()


class TwoScales(nn.Module):
    out_channels = (8, 4)

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 4, 2, 2)

    def forward(self, x):
        fine = self.fine(x)
        return {"0": fine, "1": self.coarse(fine)}


def ssd():
    return detection.ssd.SSD(
        TwoScales(), DefaultBoxGenerator([[2], [2, 3]]), (16, 16), CLASSES
    ), images()


def faster_rcnn():
    parts = {
        "rpn_anchor_generator": anchors(),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 1),
        "box_head": TwoMLPHead(32, 8),
        "box_predictor": FastRCNNPredictor(8, CLASSES),
    }
    return detection.FasterRCNN(backbone(), **parts, **SIDES), images()


class AnchorDetect(nn.Module):
    """For each of `na` anchors: a box, an objectness and the classes, as in YOLOv5."""

    def __init__(self, nc=CLASSES, na=3):
        super().__init__()
        self.nc, self.no, self.na = nc, nc + 5, na
        self.m = nn.ModuleList(nn.Conv2d(width, self.no * na, 1) for width in (8, 4))
        self.register_buffer("anchors", torch.rand(2, na, 1, 1, 2))

    def forward(self, levels):
        found = []
        for layer, level, sides in zip(self.m, levels, self.anchors, strict=True):
            batch, _, height, width = level.shape
            y = layer(level).view(batch, self.na, self.no, height, width).permute(0, 1, 3, 4, 2)
            xy, wh, scores = y.sigmoid().split((2, 2, self.nc + 1), 4)
            found.append(torch.cat((xy, wh * sides, scores), 4).reshape(batch, -1, self.no))
        return torch.cat(found, 1)


class AnchorFreeDetect(nn.Module):
    """One branch for the bins of a box's sides and one for the classes, as in YOLOv8."""

    def __init__(self, nc=CLASSES, reg_max=4):
        super().__init__()
        self.nc, self.reg_max, self.no = nc, reg_max, nc + 4 * reg_max
        self.cv2, self.cv3 = (
            nn.ModuleList(nn.Sequential(nn.Conv2d(w, 7, 1), nn.Conv2d(7, size, 1)) for w in (8, 4))
            for size in (4 * reg_max, nc)
        )
        self.dfl = nn.Conv2d(reg_max, 1, 1, bias=False)

    def forward(self, levels):
        branches = zip(self.cv2, self.cv3, levels, strict=True)
        both = [torch.cat((box(x), scores(x)), 1) for box, scores, x in branches]
        flat = torch.cat([x.view(len(x), self.no, -1) for x in both], 2)
        box, scores = flat.split((self.reg_max * 4, self.nc), 1)
        bins = box.view(len(box), 4, self.reg_max, -1).transpose(2, 1).softmax(1)
        return torch.cat((self.dfl(bins)[:, 0], scores.sigmoid()), 1).mT


class Yolo(nn.Module):
    def __init__(self, detect):
        super().__init__()
        self.backbone, self.detect = TwoScales(), detect

    def forward(self, x):
        return self.detect(self.backbone(x).values())


def yolo(head):
    return Yolo(head()), {"x": torch.rand(2, 3, 16, 16)}


def detr():
    stem = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    config = hf.DetrConfig(
        backbone_config=stem, d_model=16, num_queries=5, num_labels=CLASSES, **sizes
    )
    return hf.DetrForObjectDetection(config), {"pixel_values": torch.rand(1, 3, 16, 16)}
