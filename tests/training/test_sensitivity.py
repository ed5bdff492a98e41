"""`bench.sensitivity` against the loss of the same model with a hook in the row's place."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support import pretrained
from workbench.session import quality

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(1))
Y = torch.arange(20) % 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(6), nn.Dropout()
        self.mlp = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6))

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.spare = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(1, 1)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = first = self.stem(x)
        x.relu_()
        for block in self.blocks:
            x = block(x)
        return self.head(x + first)


def ranked(model, data, paths=None, **settings):
    return wb.Workbench(model, data=data).sensitivity(paths, progress=False, **settings)


def rise(model, path, how):
    kept, row = [], model.eval().get_submodule(path)
    before = F.cross_entropy(model(X), Y)
    with (
        torch.no_grad(),
        row.register_forward_pre_hook(lambda _, args: kept.append(args[0].clone())),
        row.register_forward_hook(lambda _, __, y: kept.pop() if how == "bypassed" else y * 0),
    ):
        return (F.cross_entropy(model(X), Y) - before).item()


def test_blocks_and_layers_are_bypassed_and_branches_are_zeroed():
    model = Net()
    found = ranked(model, (X, Y), batch_size=7)
    how = found.attrs["how"]
    assert {path for path in how if how[path] == "zeroed"} == {
        *("stem", "head", "blocks.0.mlp", "blocks.1.mlp")
    }
    assert set(found.index) == {*dict(model.named_modules())} - {"", "blocks", "spare"}
    assert found.to_dict() == pytest.approx({p: rise(model, p, how[p]) for p in how}, abs=1e-6)
    assert found["blocks.0"] == pytest.approx(found["blocks.0.mlp"])
    assert found.is_monotonic_decreasing


def test_patterns_operations_and_rows_without_a_figure():
    model = Net().eval()
    found = ranked(model, (X, Y), ["blocks.*", ":relu", "spare", ""])
    first = model.stem(X)
    without_relu = model.head(model.blocks[1](model.blocks[0](first)) + first)
    expected = F.cross_entropy(without_relu, Y) - F.cross_entropy(model(X), Y)
    assert found[":relu"] == pytest.approx(expected.item(), abs=1e-6)
    assert set(found.dropna().index) == {"blocks.0", "blocks.1", ":relu"}
    assert found.attrs["how"]["spare"] == "The forward pass never calls it."
    with pytest.raises(wb.TableError, match="no row 'stam'"):
        ranked(model, (X, Y), "stam")


@pytest.mark.parametrize(
    ("make", "zeroed", "bypassed"),
    [
        (pretrained.llama, "model.layers.0.[sm]*", "model.layers.0.*norm"),
        (pretrained.bert, "*.0.intermediate", "*.layer.0.[ao]*"),
    ],
)
def test_the_branches_of_transformers_are_known(make, zeroed, bypassed):
    model = make()
    labels = pretrained.IDS if make is pretrained.llama else Y[:2]
    data = {"input_ids": pretrained.IDS, "labels": labels}
    for paths, how in [(zeroed, "zeroed"), (bypassed, "bypassed")]:
        assert set(ranked(model, data, paths).attrs["how"].values()) == {how}
    bench, last = wb.Workbench(model, data=data), paths_of_layers(model)[-1]
    found = bench.sensitivity(last, progress=False)
    bench.remove(last)
    assert found[last] + found.attrs["loss"] == pytest.approx(
        bench.evaluate(progress=False)["loss"]
    )


def paths_of_layers(model):
    return [
        path for path, module in model.named_modules() if type(module).__name__.endswith("Layer")
    ]


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.layer(x[:, None].expand(-1, 2, -1)))[1][0]


def test_torchs_own_layers_and_an_output_that_is_not_read():
    found = ranked(LastState(), (X, Y))
    how = found.attrs["how"]
    assert [how[path] for path in ("layer", "layer.self_attn", "gru")] == [
        "bypassed",
        *["zeroed"] * 2,
    ]
    assert found["gru"] + found.attrs["loss"] == pytest.approx(math.log(4))


def test_only_the_usual_data_is_sampled(monkeypatch):
    monkeypatch.setattr(quality, "_CPU_FLOPS", 1)
    assert ranked(Net(), (X, Y), "head").name == "8 samples of the bench's data"
    bench = wb.Workbench(Net(), X)
    assert bench.sensitivity("head", data=(X, Y)).name == "20 samples of the given data"
