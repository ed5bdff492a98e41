"""A pattern makes one edit of what several paths would do one by one."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import workbench as wb

X = torch.ones(2, 4)


def blocks():
    def block():
        return nn.Sequential(OrderedDict(up=nn.Linear(4, 6), act=nn.ReLU(), down=nn.Linear(6, 4)))

    return nn.Sequential(block(), block(), block())


@pytest.mark.parametrize(
    ("pattern", "edit"),
    [
        ("*.up", lambda bench, path: bench.set(path, out_features=3)),
        ("*.act", lambda bench, path: bench.replace(path, "gelu")),
        ("*.act", lambda bench, path: bench.remove(path)),
        ("*.up", lambda bench, path: bench.insert("layernorm", after=path, name="norm")),
        ("[0-2]", lambda bench, path: bench.insert("tanh", before=path)),
        ("[0-2]", lambda bench, path: bench.insert("tanh", into=path)),
        ("[0-2]", lambda bench, path: bench.duplicate(path)),
        ("*.act", lambda bench, path: bench.wrap(path, "residual")),
        ("*.act", lambda bench, path: bench.rename(path, "relu")),
        ("*.up", lambda bench, path: bench.freeze(path)),
        ("*.down", lambda bench, path: bench.init(path, "ones")),
    ],
)
def test_a_pattern_is_one_edit_that_the_script_repeats(pattern, edit):
    model = blocks()
    at_once, one_by_one, bench = (wb.Workbench(copy.deepcopy(model), X) for _ in range(3))
    edit(at_once, pattern)
    for number in "210":
        edit(one_by_one, pattern.replace("*", number).replace("[0-2]", number))
    assert pattern in at_once.script()
    exec(at_once.script(), {"bench": bench})
    for edited in at_once, bench:
        assert repr(edited) == repr(one_by_one)
        assert torch.equal(edited.model(X), one_by_one.model(X))
    at_once.undo()
    assert repr(at_once) == repr(wb.Workbench(model))
    assert torch.equal(at_once.model(X), model(X))


@pytest.mark.parametrize("place", [{"after": "2"}, {"into": ""}])
def test_moved_rows_keep_their_order(place):
    first, second, third = model = blocks()
    wb.Workbench(model, X).move("[01]", **place)
    assert list(model) == [third, first, second]


def test_new_siblings_are_numbered():
    bench = wb.Workbench(model := blocks()[0], X)
    bench.insert("dropout", name="drop", after="[ud]*")
    assert list(dict(model.named_children())) == ["up", "drop", "act", "down", "drop_2"]


def test_a_pattern_that_matches_nothing_changes_nothing():
    bench = wb.Workbench(blocks(), X)
    with pytest.raises(wb.TableError, match=r"No row matches '\*.fc'"):
        bench.remove(["0", "*.fc"])
    assert len(bench.model) == 3
