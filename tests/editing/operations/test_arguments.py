"""How a replacement is named by the user, and what it takes over from the operation."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb

X = torch.linspace(-2, 2, 48).reshape(2, 4, 6)


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = 0.2

    def forward(self, x):
        x = F.dropout(x, p=self.rate, training=self.training)
        return F.avg_pool1d(F.softmax(x, dim=-1) + x.softmax(1) + torch.softmax(x, 2), 2)


@pytest.mark.parametrize("kind", ["logsoftmax", "log_softmax", nn.LogSoftmax, F.log_softmax])
def test_a_replacement_without_options_takes_the_operations(kind):
    model, twin = Settings().eval(), Settings().eval()
    bench = wb.Workbench(model, X)
    assert "dim=-1" in str(bench.replace("*:softmax", kind))
    bench.replace(":avg_pool1d", "maxpool1d")
    bench.replace(":dropout", "dropout")
    exec(bench.script(), {"bench": wb.Workbench(twin, X)})
    expected = F.max_pool1d(X.log_softmax(-1) + X.log_softmax(1) + X.log_softmax(2), 2)
    assert torch.equal(model(X), expected)
    assert torch.equal(twin(X), expected)
    assert model.dropout.p == 0.2


def test_the_users_own_options_count():
    wb.Workbench(model := Settings(), X).replace(":softmax", "softmax", {"dim": 0})
    assert model.softmax.dim == 0


@pytest.mark.parametrize(
    ("module", "why"), [("sofmax", "no kind 'sofmax'; did you mean"), (lambda x: x, "callback")]
)
def test_what_is_no_module_is_refused(module, why):
    with pytest.raises(wb.TableError, match=why):
        wb.Workbench(Settings(), X).replace(":softmax", module)


def test_a_computed_argument_is_not_dropped_in_silence():
    class Computed(nn.Module):
        def forward(self, x):
            return x.softmax(dim=x.ndim - 1)

    bench = wb.Workbench(model := Computed(), X)
    with pytest.raises(wb.TableError, match=r"Its dim is computed, as `x.ndim - 1`"):
        bench.replace(":softmax", "logsoftmax")
    bench.replace(":softmax", "logsoftmax", {"dim": 2})
    assert torch.equal(model(X), X.log_softmax(2))
