"""Edits among writes in place, whose effect on other readers must stay as it was."""

import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.support.forwards import Layers, X, assert_computes, edited


class Residual(Layers):
    def forward(self, x):
        out = self.a(x)
        out += x
        return F.relu(out, inplace=True)


class Statement(Layers):
    def forward(self, x):
        y = self.a(x)
        y.relu_()
        return self.b(y)


class Aliased(Layers):
    def forward(self, x):
        y = kept = self.a(x)
        y *= 2
        return y + kept


class Part(Layers):
    def forward(self, x):
        y = self.a(x)
        y[:, :2] *= 2
        return self.b(y)


class View(Layers):
    def forward(self, x):
        y = self.a(x)
        z = y.view(-1).mul_(2)
        return y + z.sum()


class Fresh(Layers):
    def forward(self, x):
        y = self.a(x)
        z = y * 2
        z += 1
        return y * z


def halves(y, function):
    return torch.cat([function(y[:, :2]), y[:, 2:]], 1)


CASES = [
    (Residual, ":add", "replace", lambda m, x: (m.a(x) * x).relu()),
    (Residual, ":add", "after", lambda m, x: (m.a(x) + x).tanh().relu()),
    (Residual, ":relu", "before", lambda m, x: (m.a(x) + x).tanh().relu()),
    (Residual, ":relu", "remove", lambda m, x: m.a(x) + x),
    (Statement, ":relu", "replace", lambda m, x: m.b(m.a(x).tanh())),
    (Statement, ":relu", "before", lambda m, x: m.b(m.a(x).tanh().relu())),
    (Statement, ":relu", "after", lambda m, x: m.b(m.a(x).relu().tanh())),
    (Statement, ":relu", "remove", lambda m, x: m.b(m.a(x))),
    (Aliased, ":mul", "replace", lambda m, x: 2 * m.a(x).tanh()),
    (Aliased, ":mul", "before", lambda m, x: 4 * m.a(x).tanh()),
    (Aliased, ":mul", "after", lambda m, x: 2 * (2 * m.a(x)).tanh()),
    (Part, ":mul", "replace", lambda m, x: m.b(halves(m.a(x), torch.tanh))),
    (Part, ":mul", "after", lambda m, x: m.b(halves(m.a(x), lambda y: (2 * y).tanh()))),
    (View, ":mul", "replace", lambda m, x: m.a(x).tanh() + m.a(x).tanh().sum()),
    (Fresh, ":mul", "remove", lambda m, x: m.a(x) * (m.a(x) + 1)),
    (Fresh, ":mul", "replace", lambda m, x: m.a(x) * (m.a(x).tanh() + 1)),
]


@pytest.mark.parametrize(("cls", "path", "verb", "reference"), CASES)
def test_outputs_and_gradients_are_those_of_the_edit_without_writes(cls, path, verb, reference):
    bench = wb.Workbench(cls(), X)
    if verb == "remove":
        bench.remove(path)
    elif verb == "replace":
        bench.replace(path, "mul" if path == ":add" else "tanh")
    else:
        bench.insert("tanh", **{verb: path})
    assert_computes(bench.model, reference)


def test_a_removed_row_leaves_the_copy_that_a_later_write_needs():
    bench = edited(Fresh(), ("replace", ":mul", "tanh"), ("remove", "mul"))
    assert_computes(bench.model, lambda m, x: m.a(x) * (m.a(x) + 1))


def test_what_a_row_cannot_do_in_place_is_refused():
    with pytest.raises(wb.TableError, match="writes through the view"):
        edited(View(), ("replace", ":view", "flatten"))
    with pytest.raises(wb.TableError, match="its shape must stay"):
        edited(Statement(), ("replace", ":relu", "linear", {"out_features": 1}))
