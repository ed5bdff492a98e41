"""Fused kernels give what the rows give, and never hide a change of the weights."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor, nn

pytest.importorskip("onnx")

import workbench as wb
from workbench import _torch
from workbench.catalog.graph import Graph
from workbench.catalog.onnx.program import _PROGRAMS


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.grouped = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 2, 2, groups=4)
        self.norm, self.fc = nn.LayerNorm(64), nn.Linear(64, 64)
        self.heads = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        nn.init.normal_(self.norm.weight)

    def forward(self, x, mask):
        maps = self.grouped(self.conv(x).relu())
        tokens = nn.functional.gelu(self.fc(self.norm(maps.flatten(2).transpose(1, 2))))
        q, k, v = (head(tokens).view(-1, 4, 8, 8).transpose(1, 2) for head in self.heads)
        return maps, (q @ k.transpose(2, 3) / 3 + mask).softmax(-1) @ v


@pytest.fixture
def model(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Net(), example(), tmp_path / "m.onnx", dynamo=False, opset_version=14)
    return wb.build(wb.load(tmp_path / "m.onnx"))


def example():
    return torch.randn(2, 3, 4, 4), torch.randn(2, 1, 1, 4)


@torch.no_grad()
def assert_same(model, *inputs):
    first, second = model(*inputs), model(*inputs)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    expected = Graph.forward(model, *inputs)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert all(output.is_contiguous() for output in second)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_the_patterns_are_found(model):
    assert_same(model, *example())
    (program,) = _PROGRAMS[model]._by_key.values()
    kernels = [
        step.function.func.__name__ for step in program.steps if hasattr(step.function, "func")
    ]
    assert kernels == ["convolve", "convolve", "_layer_norm", "multiply", "multiply", "_attention"]


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()


@pytest.mark.parametrize("name", ["conv/Conv.W", "heads_1/MatMul.B"])
def test_every_way_of_changing_a_weight_shows(model, name):
    weight, inputs = model.get_parameter(name), example()
    other = wb.build(wb.table(model))
    setattr(other[name.split(".")[0]], name[-1], weight)
    for change in (
        lambda: weight.data[3, 1].add_(0.1),
        lambda: weight.data.copy_(weight.data.flip(0)),
        lambda: weight.data.copy_(weight.data.flip(1)),
        lambda: weight.detach().numpy()[5].fill(0),
        lambda: fused_step(weight),
        lambda: setattr(weight, "data", weight.data.mT),
        lambda: setattr(weight, "data", weight.data * 2),
        lambda: weight.share_memory_().data.mul_(0.5),
        lambda: weight.data[0].fill_(torch.nan),
    ):
        assert_same(model, *inputs)
        change()
        assert_same(other, *inputs)  # It must not use up the news of the change.
    assert_same(model, *inputs)


@pytest.mark.parametrize("export", [Tensor.numpy, np.from_dlpack, torch.from_dlpack])
def test_a_write_through_an_older_view_shows(model, export):
    inputs = example()
    views = [export(weight.data) for weight in model.parameters()]
    assert_same(model, *inputs)
    for view in views:
        view *= 1.5
    assert_same(model, *inputs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_weights_are_packed_once_and_stay_where_they_are(model):
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with torch.no_grad(), patch.object(_torch, "onednn_pack", wraps=_torch.onednn_pack) as pack:
        for _ in range(3):
            model(*example())
        assert pack.call_count == 4
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_nan_and_a_mask_that_leaves_nothing_show(model):
    x, mask = example()
    assert_same(model, x, mask.index_fill(0, torch.tensor(1), -torch.inf))
    assert_same(model, x.index_fill(0, torch.tensor(1), torch.nan), mask)


def test_a_changed_constant_ends_its_pattern(model):
    bench, inputs = wb.Workbench(model), example()
    for name, row in [*model.named_children()]:
        if row.op_type == "Constant" and isinstance(value := row.attributes["value"], float):
            bench.set(name, value=2 * value)
            assert_same(model, *inputs)
            bench.undo()


def test_each_row_and_every_derivative_is_still_there(model):
    x, mask = example()
    assert_same(model, x, mask)
    captured = wb.capture(model, (x, mask), loss=lambda outputs: outputs[1].square().sum())
    assert all(name in captured.gradients for name in ("conv/Conv", "norm/Sqrt", "fc/MatMul"))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        found = torch.func.jvp(lambda x: model(x, mask), (x,), (x,))
        expected = torch.func.jvp(lambda x: Graph.forward(model, x, mask), (x,), (x,))
    torch.testing.assert_close(found, expected)
