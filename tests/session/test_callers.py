"""Below a hand-written forward, an edit takes a whole pass only if that forward could notice it."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.chains import Masked, chain
from tests.support.zoo import ZOO
from workbench.editing import model_index
from workbench.editing.local import windows

X = torch.ones(3, 4)


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(model_index, "LARGE", 0)


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head, self.act = nn.ModuleList(chain(20)), nn.Linear(4, 2), torch.relu

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(self.act(x)) @ self.head.weight


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = chain(20)

    def forward(self, x):
        return x + self.features(x) if self.training else x

    def features(self, x):
        return self.layers(x)


class Counts(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, len(self.layers))


class Indexes(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, self.layers[4].in_features)


class KeepsTheLast(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, len(type(layer).__name__))


class Collects(Loop):
    def forward(self, x):
        outputs = []
        for layer in self.layers:
            x = layer(x)
            outputs.append(x)
        return torch.cat(outputs, 1)


class Grows(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([layer(x)] * 2)[: len(x) + 1]
        return x


class HasAMethod(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, self.depth())

    def depth(self):
        return len(self.layers)


class HasAProperty(HasAMethod):
    size = property(HasAMethod.depth)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, self.size)


class StoresAMethod(HasAMethod):
    def __init__(self):
        super().__init__()
        self.depth = self.depth


class HandsItselfOn(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.repeat(1, HasAMethod.depth(self))


class Inherits(Counts):
    def forward(self, x):
        return super().forward(x)


class Decorated(Counts):
    forward = torch.no_grad()(Counts.forward)


class WritesInPlace(Loop):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.add_(1)


EDITS = [
    lambda bench: bench.insert("linear", "4, 4", after="layers.2"),
    lambda bench: bench.remove("layers.7"),
    lambda bench: bench.move("layers.5", after="layers.40"),
    lambda bench: bench.set("layers.0", out_features=6),
    lambda bench: bench.insert("tanh", into="layers"),
    *[wb.Workbench.undo] * 5,
]


@pytest.mark.parametrize("cls", [Loop, Calls])
def test_a_forward_that_only_runs_its_layers_takes_no_pass(cls, monkeypatch):
    bench = wb.Workbench(model := cls(), X)
    bench.set("layers.3", p=0.1)
    monkeypatch.setattr(bench._session._traces, "fresh", lambda _: pytest.fail("A whole pass"))

    for edit in EDITS:
        edit(bench)
        assert bench.shapes.equals(wb.shapes(model, X))


@pytest.mark.parametrize(
    "cls",
    [
        *(Counts, Indexes, KeepsTheLast, Collects, HasAMethod, HasAProperty, StoresAMethod),
        *(Grows, HandsItselfOn, Inherits, Decorated, WritesInPlace),
    ],
)
def test_the_shapes_follow_whatever_else_a_forward_does(cls):
    bench = wb.Workbench(model := cls(), X)
    seen = [bench.shapes.loc[""]]

    for edit in EDITS[:5]:
        edit(bench)
        shapes = bench.shapes
        assert shapes.equals(wb.shapes(model, X))
        seen.append(shapes.loc[""])

    assert len({row["output"] for row in seen}) > 1 or shapes["problem"].notna().any()


def test_layers_that_all_get_a_mask_take_no_pass(monkeypatch):
    bench = wb.Workbench(model := Masked(), X)
    bench.freeze("gate")
    monkeypatch.setattr(bench._session._traces, "fresh", lambda _: pytest.fail("A whole pass"))

    bench.duplicate("layers.2")
    bench.remove("layers.0")
    bench.set("layers.3.mlp.0", out_features=9)

    assert bench.shapes.equals(wb.shapes(model, X))


def test_neighbours_that_get_the_same_input_are_not_taken_for_a_chain():
    model = Masked()
    model.heads = nn.ModuleList([nn.Linear(4, 6), nn.AdaptiveAvgPool1d(6), nn.Identity()])
    bench = wb.Workbench(model, X)

    bench.replace(["heads.0", "heads.1"], "adaptivemaxpool1d", "6")

    assert bench.shapes.equals(wb.shapes(model, X))


def test_an_edit_that_took_a_pass_does_not_make_the_next_one_take_another(monkeypatch):
    bench = wb.Workbench(model := WritesInPlace(), X)
    bench.remove("layers.0")
    assert len(bench.problems) == 0
    monkeypatch.setattr(bench._session._traces, "fresh", lambda _: pytest.fail("A whole pass"))

    bench.remove("layers.38")

    assert bench.shapes.equals(wb.shapes(model, X))


def test_a_width_edit_in_one_of_llamas_layers_runs_no_other(monkeypatch):
    model, inputs, _ = ZOO["llama"]()
    bench, calls = wb.Workbench(model.eval(), inputs), Mock(return_value=None)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, count=calls.__call__: count())
    monkeypatch.setattr(windows, "BRANCH", 20)
    bench.set("model.layers.1.mlp.up_proj", out_features=40)
    calls.reset_mock()

    shapes = bench.shapes

    assert not calls.called
    assert shapes.equals(wb.shapes(model, inputs))


class Hands(Masked):
    """It gives one layer a number that it reads from another."""

    def forward(self, x):
        gate, scale = self.gate(x), torch.ones(self.size(), 1, 1)
        return self.layers[0](self.layers[1](x, gate, mask=1), gate, mask=scale)

    def size(self):
        return len(list(self.layers[1].modules()))


def test_a_layer_that_is_given_something_else_runs_again():
    model = Hands()
    model.layers, model.heads = model.layers[:2], None
    bench = wb.Workbench(model, X)

    bench.insert("relu", after="layers.1.mlp.1")

    assert bench.shapes.at["", "output"] == model(X).shape
