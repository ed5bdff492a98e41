"""A finding that starts in a forward's own code names the operation and its line."""

import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.support.models import Net
from workbench.execution import calls

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
DATA = X, X.argmax(1)


@pytest.mark.parametrize(
    ("rule", "operation", "forward"),
    [
        ("nonfinite", ":log", lambda m, x: m.b(m.a(x).exp().sub(9).log())),
        ("nonfinite", ":sqrt", lambda m, x: m.b((m.a(x) * 0).sqrt())),
        ("softmax_twice", ":softmax", lambda m, x: F.softmax(m.b(m.a(x).relu()), 1).view(-1, 4)),
        ("output_range", ":tanh_2", lambda m, x: m.b(m.a(x).tanh()).tanh()),
        ("no_gradient", ":detach", lambda m, x: m.b(m.a(x).tanh().detach())),
        ("no_gradient", ":data", lambda m, x: m.b((h := m.a(x)).data + torch.zeros_like(h))),
        ("dead", ":relu", lambda m, x: m.b(F.relu(m.a(x) - 50))),
        ("saturated", ":sigmoid", lambda m, x: m.b(torch.sigmoid(m.a(x) * 500))),
        ("batch_mixing", ":softmax", lambda m, x: m.b(m.a(x).softmax(0))),
        ("batch_mixing", ":view", lambda m, x: m.b(m.a(x).tanh().T.contiguous().view(-1, 4))),
    ],
)
def test_a_finding_names_its_operation(rule, operation, forward):
    torch.manual_seed(0)
    found = wb.diagnose(Net(forward), DATA, loss="ce", steps=2).set_index("rule")
    assert f'the operation "{operation}"' in found.at[rule, "message"]
    assert f"findings.py:{forward.__code__.co_firstlineno}." in found.at[rule, "message"]
    assert found.at[rule, "path"] in ("", "a")


def test_a_model_with_too_many_operations_is_still_diagnosed(monkeypatch):
    monkeypatch.setattr(calls, "MAX_OPERATIONS", 1)
    model = Net(lambda m, x: m.b(m.a(x).relu()).softmax(1))
    assert "softmax_twice" in set(wb.diagnose(model, DATA, loss="ce", steps=2)["rule"])
