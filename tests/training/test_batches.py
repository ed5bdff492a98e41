"""Batches as real loaders give them, against the loop that one would write by hand."""

import copy
from collections import namedtuple
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

import workbench as wb
from tests.support.models import assert_same_state
from workbench.training.inputs import is_data

fit = partial(wb.fit, optimizer="sgd", lr=0.1, progress=False)
random = partial(torch.randn, generator=torch.Generator().manual_seed(0))


def by_hand(model, loader, loss_of):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 5)

    def forward(self, images, targets=None):
        found = self.head(self.norm(torch.stack([image.mean((1, 2)) for image in images])))
        if not self.training:
            return [{"boxes": each[None, :4]} for each in found]
        boxes = torch.stack([target["boxes"].mean(0) for target in targets])
        return {"boxes": F.l1_loss(found[:, :4], boxes), "objects": found[:, 4].exp().mean()}


PICTURES = [random(3, 4 + at, 5) for at in range(6)]
BOXES = [{"boxes": random(1 + at, 4), "image_id": at} for at in range(6)]
SCENES = list(zip(PICTURES, BOXES, strict=True))
ZIPPED = DataLoader(SCENES, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


def detection_loss(model, batch):
    return sum(model(*map(list, batch)).values())


def test_a_detector_gets_its_targets_from_the_usual_loader():
    model = Detector()
    bench = wb.Workbench(model, data=ZIPPED)
    first = detection_loss(copy.deepcopy(model), next(iter(ZIPPED)))
    assert bench.problems.empty
    assert bench.run_batch().loss == pytest.approx(first.item())
    assert "no_gradient" not in bench.diagnose(steps=2)["rule"].tolist()

    plain = by_hand(model, ZIPPED, detection_loss)
    fit(model, ZIPPED)
    assert_same_state(model, plain)


@pytest.mark.parametrize("data", [(PICTURES, BOXES), Subset(SCENES, range(6))])
def test_boxes_need_no_collate_function(data):
    model = Detector()
    loss = detection_loss(copy.deepcopy(model), (PICTURES, BOXES)).item()
    assert wb.capture(model, PICTURES, target=BOXES).loss == pytest.approx(loss)
    assert wb.Workbench(model, PICTURES, target=BOXES).problems.empty
    assert fit(model, data).metrics["loss"].tolist() == pytest.approx([loss])


def test_a_detector_is_validated_without_moving_its_norms():
    model = Detector()
    plain = by_hand(model, ZIPPED, detection_loss)
    run = fit(model, ZIPPED, validation=ZIPPED)
    assert_same_state(model, plain)
    assert all(module.training for module in model.modules())
    plain.norm.eval()
    losses = [detection_loss(plain, batch).item() for batch in ZIPPED]
    assert run.metrics["val_loss"].iloc[-1] == pytest.approx(sum(losses) / 2)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, a, b):
        return self.fc(a * b)


class Whole(Pair):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


class Masked(Pair):
    def forward(self, a, mask=1):
        return super().forward(a, mask)


def records(target):
    return [
        {"a": random(4), "b": random(4), target: at % 3, "name": f"item {at}", "index": at}
        for at in range(6)
    ]


@pytest.mark.parametrize(
    ("cls", "key", "column"),
    [(Pair, "label", None), (Pair, "species", "species"), (Whole, "species", "species")],
)
def test_a_dict_gives_the_model_what_it_takes_and_the_loss_its_target(cls, key, column):
    model, loader = cls(), DataLoader(records(key), 3)

    def loss_of(model, batch):
        return F.cross_entropy(model.fc(batch["a"] * batch["b"]), batch[key])

    bench = wb.Workbench(model, data=loader, target_column=column)
    assert bench.run_batch().loss == pytest.approx(loss_of(model, next(iter(loader))).item())
    plain = by_hand(model, loader, loss_of)
    fit(model, loader, target_column=column)
    assert_same_state(model, plain)


def test_a_misspelt_key_is_not_passed_over():
    loader = DataLoader(records("label"), 3)
    assert "'b'" in wb.Workbench(Masked(), data=loader).problems.at["", "problem"]
    with pytest.raises(wb.TableError, match=r"no target 'labl'.*label"):
        fit(Pair(), loader, target_column="labl")


def test_a_samples_tuple_of_inputs_stays_several_inputs():
    model = Pair()
    loader = DataLoader([((r["a"], r["b"]), r["y"]) for r in records("y")], 3)
    plain = by_hand(model, loader, lambda m, batch: F.cross_entropy(m(*batch[0]), batch[1]))
    fit(model, loader)
    assert_same_state(model, plain)


@pytest.mark.parametrize("record", [dict, namedtuple("Output", "embedding logits")])
def test_the_loss_is_of_the_logits_wherever_they_stand(record):
    class Both(nn.Linear):
        def forward(self, x):
            return record(embedding=x * self.weight[0], logits=super().forward(x))

    model, x, y = Both(4, 3), random(12, 4), torch.arange(12) % 3
    logits = F.linear(x, model.weight, model.bias)
    loss, accuracy = (
        F.cross_entropy(logits, y).item(),
        (logits.argmax(1) == y).float().mean().item(),
    )
    assert wb.capture(model, x, target=y).loss == pytest.approx(loss)
    metrics = fit(model, (x, y)).metrics
    assert metrics.loc[0, ["loss", "accuracy"]].tolist() == pytest.approx([loss, accuracy])


class Keyed(Pair):
    def forward(self, a, b, *, mask=None):
        return super().forward(a, b if mask is None else b * mask)


A, B, MASK, LABELS = random(6, 4), random(6, 4), random(6, 4) > 0, torch.arange(6) % 3


@pytest.mark.parametrize(
    ("cls", "example"),
    [
        (Keyed, (A, B, {"mask": MASK})),
        (Keyed, (A, {"b": B, "mask": MASK})),
        (Keyed, ((A, B), {"mask": MASK})),
        (Keyed, (A, B, MASK)),
        (Keyed, [A, B, MASK]),
        (Masked, (A, {"mask": B * MASK})),
        (Masked, ((A,), {"mask": B * MASK})),
    ],
)
def test_an_example_may_mix_positional_and_keyword_inputs(cls, example):
    model = cls()
    bench = wb.Workbench(model, example, target=LABELS)
    assert bench.problems.empty
    loss = F.cross_entropy(model.fc(A * B * MASK), LABELS).item()
    assert bench.run_batch().loss == pytest.approx(loss)


def test_a_dict_or_a_list_that_is_an_input_stays_one():
    class Nested(Pair):
        def forward(self, views, extra=None):
            return super().forward(views[0] * views[1], extra["b"] if extra else 1)

    assert wb.Workbench(Nested(), ([A, B], {"b": B})).problems.empty
    assert wb.Workbench(Nested(), data=([A, B], LABELS)).problems.empty


def test_a_samples_optional_mask_is_an_input_of_its_own():
    model = Masked()
    loader = DataLoader(list(zip(zip(A, MASK, strict=True), LABELS, strict=True)), 3)
    plain = by_hand(model, loader, lambda m, batch: F.cross_entropy(m(*batch[0]), batch[1]))
    fit(model, loader)
    assert_same_state(model, plain)


def test_an_example_that_lacks_an_input_is_told_them_all():
    assert "Its inputs are a, b, mask" in wb.Workbench(Keyed(), A).problems.at["", "problem"]


class TwoHeads(Pair):
    def forward(self, a, b):
        scores = super().forward(a, b)
        return scores, scores.sum(1)


def both_losses(output, target):
    return F.cross_entropy(output[0], target[0]) + F.mse_loss(output[1], target[1])


PRICES = random(6)
SAMPLES = list(zip(A, B, LABELS, PRICES, strict=True))


@pytest.mark.parametrize(
    ("samples", "column"),
    [
        (SAMPLES, None),
        ([(sample[:2], sample[2:]) for sample in SAMPLES], None),
        ([dict(zip("abcd", sample, strict=True)) for sample in SAMPLES], ["c", "d"]),
    ],
)
def test_two_heads_get_their_two_targets(samples, column):
    model = TwoHeads()
    plain = by_hand(model, [None], lambda m, _: both_losses(m(A, B), (LABELS, PRICES)))
    fit(model, DataLoader(samples, 6), loss=both_losses, target_column=column)
    assert_same_state(model, plain)


@pytest.mark.parametrize("loss", [None, "ce", nn.CrossEntropyLoss()])
def test_two_targets_ask_for_a_function(loss):
    with pytest.raises(wb.TableError, match=r"needs a function as its loss\. For two heads"):
        wb.capture(TwoHeads(), (A, B), target=(LABELS, PRICES), loss=loss)


def test_a_pair_with_several_inputs_is_offered_as_data():
    assert is_data(((A, B), LABELS))
    assert is_data(({"a": A, "b": B}, LABELS))
    assert not is_data(((), LABELS))
    with pytest.raises(wb.TableError, match=r"as in \(\(a, b\), y\)"):
        fit(Pair(), (A, B, LABELS))
