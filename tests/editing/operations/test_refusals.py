"""Edits of operations that cannot be made exactly, and source that is missing or has changed."""

import importlib.util
from functools import partial

import pytest
import torch
from IPython.core.compilerop import CachingCompiler
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.forwards import Layers, Net, X, assert_computes, edited

SOURCE = """
import torch
import torch.nn.functional as F

def helper(x):
    return F.relu(x)

class Cell(torch.nn.Module):
    def forward(self, x):
        return helper(x) * 2 + x.relu()
"""


class Looping(nn.Sequential):
    def forward(self, x):
        for child in self.children():
            x = x + child(x)
        return x


class Odd(Layers):
    def __init__(self):
        super().__init__()
        self.stored, self.nameless = partial(self.method), lambda x: x.exp()

    def method(self, x):
        return x.abs()

    def forward(self, x):
        for function in (torch.sin, torch.cos):
            x = function(x)
        x[0] = torch.zeros(4)
        return self.nameless(self.stored(sum([x, x])))


REFUSED = [
    (Net, ("remove", ":add"), "2 inputs, so it is unclear which a removal would keep"),
    (Net, ("replace", ":add", "gelu"), "2 inputs, which GELU.forward cannot take"),
    (Net, ("replace", ":relu", "linear", "5, 4"), "cannot run there.*in_features=5"),
    (Net, ("replace", [":relu", ":rel"], "gelu"), "no operation ':rel'; did you mean ':relu'"),
    (Net, ("replace", ":relu", "gleu"), "gleu"),
    (Net, ("wrap", ":relu"), "Only replace, remove and insert"),
    (lambda: Looping(nn.Tanh()), ("replace", ":add", "mul"), "runs all of its children"),
    (Odd, ("remove", ":sin"), "also computes ':cos'"),
    (Odd, ("remove", ":zeros"), "takes no tensor"),
    (Odd, ("remove", ":setitem"), "is assigned to"),
    (Odd, ("remove", ":add"), "only 1 of its 2 calls"),
    (Odd, ("remove", ":abs"), "would have no effect"),
    (Odd, ("remove", ":exp"), "cannot be found by its name"),
]


@pytest.mark.parametrize(("make", "edit", "why"), REFUSED)
def test_a_refused_edit_says_why_and_changes_nothing(make, edit, why):
    model = make()
    cls, names = type(model), list(model._modules)
    with pytest.raises(wb.TableError, match=why):
        edited(model, edit)
    assert (type(model), list(model._modules)) == (cls, names)


def test_unclear_insertions_and_removals_of_the_new_row_are_refused():
    bench = wb.Workbench(Net(), X)
    with pytest.raises(wb.TableError, match="which the new row would take"):
        bench.insert("tanh", before=":add")
    for name in ("a", "class", "x); print(1"):
        with pytest.raises(wb.TableError, match="The name"):
            bench.insert("tanh", after=":add", name=name)
    bench.replace(":add", "mul")
    with pytest.raises(wb.TableError, match="cannot do without it"):
        bench.remove("add")
    with pytest.raises(wb.TableError, match="one that Python allows"):
        bench.rename("add", "a b")


def test_an_example_is_needed():
    with pytest.raises(wb.TableError) as caught:
        wb.Workbench(Net()).remove(":relu")
    assert caught.value.code == "needs_example"


def test_a_class_from_a_notebooks_cell_is_edited_and_one_without_source_is_not():
    names = {"__name__": "__main__"}
    exec(SOURCE, names)
    with pytest.raises(wb.TableError, match=r"source of .* is missing") as caught:
        edited(names["Cell"](), ("remove", ":relu"))
    assert caught.value.code == "no_source"
    exec(compile(SOURCE, CachingCompiler().cache(SOURCE), "exec"), names)
    model = edited(names["Cell"](), ("replace", "*:relu", "gelu")).model
    assert_computes(model, lambda m, x: 3 * F.gelu(x))


def test_a_file_that_has_changed_since_it_ran_counts_only_if_the_function_has(tmp_path):
    def loaded(name, later):
        (file := tmp_path / name).write_text(SOURCE)
        spec = importlib.util.spec_from_file_location(file.stem, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        model = module.Cell()
        file.write_text(later)
        return partial(edited, model, ("replace", ":relu_2", "gelu"))

    model = loaded("moved.py", "\n\n" + SOURCE)().model
    assert_computes(model, lambda m, x: 2 * x.relu() + F.gelu(x))
    with pytest.raises(wb.TableError, match="has changed since Python ran it"):
        loaded("changed.py", SOURCE.replace("* 2", "* 3"))()
