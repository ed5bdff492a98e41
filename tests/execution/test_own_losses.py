"""Models that work out their own losses, as detectors do."""

import copy
from collections import UserDict

import pytest
import torch
from torch import nn

import workbench as wb

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Terms(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names, self.fc = names, nn.Linear(4, 3)

    def forward(self, x):
        return dict(zip(self.names, self.fc(x).square().mean(0), strict=True))


@pytest.mark.parametrize(
    ("names", "counted"),
    [
        (["boxes", "classes", "centres"], ["boxes", "classes", "centres"]),
        (["loss_box", "accuracy", "class_loss"], ["loss_box", "class_loss"]),
        (["loss_box", "loss_class", "total_loss"], ["total_loss"]),
    ],
)
def test_a_dict_of_losses_is_summed(names, counted):
    model = Terms(names)
    plain = copy.deepcopy(model)
    (loss := sum(plain(X)[name] for name in counted)).backward()

    capture = wb.capture(model, X)

    assert capture.loss == pytest.approx(loss.item())
    torch.testing.assert_close(capture.weight_gradients["fc.weight"], plain.fc.weight.grad)


def test_a_side_term_beside_a_prediction_is_not_trained_on_alone():
    class Routed(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x), "aux_loss": self.weight.norm()}

    with pytest.raises(wb.TableError, match="no loss of its own"):
        wb.fit(Routed(4, 2), torch.utils.data.TensorDataset(X), progress=False)


class Labelled(nn.Linear):
    def forward(self, x, labels, scale=1.0):
        if isinstance(labels, list):
            labels = torch.stack([each["boxes"].sum().long() for each in labels])
        return {"loss": nn.functional.cross_entropy(super().forward(x) * scale, labels)}


@pytest.mark.parametrize("way", ["data", "example"])
@pytest.mark.parametrize(
    "labels", [torch.arange(6) % 3, [{"boxes": torch.ones(at % 3)} for at in range(6)]]
)
def test_one_dict_with_its_labels_is_enough_to_train_on(way, labels):
    model, batch = Labelled(4, 3), UserDict(labels=labels, x=X, scale=2.0)
    plain = copy.deepcopy(model)
    plain(**batch)["loss"].backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    bench = wb.Workbench(model, **{way: batch})

    bench.fit(optimizer="sgd", lr=0.1, progress=False)

    torch.testing.assert_close(model.weight, plain.weight)
    metrics = bench.fit(batch_size=2, validation=0.34, progress=False).metrics
    assert len(metrics) == 2
    assert metrics["val_loss"].notna().any()


def test_a_dicts_entries_must_be_equally_long():
    with pytest.raises(wb.TableError, match="same number of samples"):
        wb.fit(Labelled(4, 3), {"x": X, "labels": torch.zeros(5).long()})


@pytest.mark.parametrize("as_dicts", [False, True])
@pytest.mark.parametrize("fits", [False, True])
def test_a_model_with_its_own_loss_can_count_as_trained(as_dicts, fits):
    class Squashed(Labelled):
        def __init__(self):
            super().__init__(3, 3, bias=False)
            self.first = nn.Linear(3, 3, bias=False)
            self.weight.data, self.first.weight.data = 3 * torch.eye(3), 50 * torch.eye(3)

        def forward(self, x, labels):
            return super().forward(self.first(x).tanh(), labels)

    classes = torch.arange(30) % 3
    x = 2 * torch.eye(3)[classes if fits else (classes + 1) % 3] - 1
    labels = [{"boxes": torch.ones(at)} for at in classes] if as_dicts else classes
    found = wb.diagnose(Squashed(), {"x": x, "labels": labels}, steps=3)
    assert ("saturated" in set(found["rule"])) != fits
