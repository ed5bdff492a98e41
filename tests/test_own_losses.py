"""Models that work out their own losses, as detectors do."""

import copy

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
