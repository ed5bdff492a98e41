"""Replacing, removing and inserting at operations, against forwards that are written by hand."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.support.forwards import Intricate, Layers, Net, X, assert_computes, edited


def test_a_replaced_operation_is_a_child_row_of_that_one_instance():
    model = nn.Sequential(Net(), Net()).eval()
    first, untouched = model[0], model[1](X)
    bench = wb.Workbench(model, X)
    report = bench.replace("0:relu", "gelu")
    assert report.summary == 'Replaced operation "0:relu" with gelu, as row "0.relu".'
    assert report.notes == ("Its forward now has `y = self.relu(self.a(x))`.",)
    assert list(bench.table.index[2:5]) == ["0.a", "0.relu", "0.b"]
    assert (model[0], isinstance(first, Net), first.relu.training) == (first, True, False)
    assert_computes(first, lambda m, x: m.b(F.gelu(m.a(x))) + x)
    assert torch.equal(model[1](X), untouched)
    assert type(model[1]) is Net
    assert not hasattr(type(first)(), "relu")
    assert type(type(first)()) is Net


def test_undo_and_redo_are_exact():
    model = Net().eval()
    before, attributes = model(X), dict(vars(model))
    bench = edited(model, ("replace", ":relu", "gelu"), ("replace", ":add", "mul"))
    after = model(X)
    bench.undo(), bench.undo()
    assert (type(model), vars(model), list(model._modules)) == (Net, attributes, ["a", "b"])
    assert torch.equal(model(X), before)
    bench.redo(), bench.redo()
    assert torch.equal(model(X), after)


def test_removing_and_inserting_with_an_inferred_size():
    bench = edited(Net(), ("remove", ":dropout"))
    bench.insert("linear", {"out_features": 4}, before=":relu", name="first")
    bench.insert("tanh", before=":relu")
    bench.insert("layernorm", after=":add")
    bench.insert("sigmoid", after=":add")
    names = ["", "a", "first", "tanh", "dropout", "b", "sigmoid", "layernorm"]
    assert list(bench.table.index) == names
    assert_computes(
        bench.model, lambda m, x: m.layernorm((m.b(m.first(m.a(x)).tanh().relu()) + x).sigmoid())
    )


def test_the_new_row_is_edited_renamed_and_removed_like_any_other():
    bench = edited(model := Net().eval(), ("replace", ":relu", "leakyrelu"))
    bench.set("relu", negative_slope=0.5)
    bench.rename("relu", "act")
    assert_computes(model, lambda m, x: m.b(F.leaky_relu(m.a(x), 0.5)) + x)
    bench.insert("tanh", after="act")
    bench.insert("sigmoid", before="tanh")
    bench.insert("softsign", before="act")
    bench.replace("act", "elu")
    assert_computes(model, lambda m, x: m.b(F.elu(F.softsign(m.a(x))).sigmoid().tanh()) + x)
    bench.remove(["act", "sigmoid"])
    bench.table = bench.table.drop(["softsign"])
    assert_computes(model, lambda m, x: m.b(m.a(x).tanh()) + x)


def test_removing_an_inserted_row_gives_the_class_back():
    bench = wb.Workbench(Net(), X)
    bench.insert("tanh", after=":add")
    bench.remove("tanh")
    assert type(bench.model) is Net


def test_a_width_follows_through_an_inserted_row():
    bench = wb.Workbench(Net(), X)
    bench.insert("batchnorm1d", after=":relu", name="norm")
    assert bench.set("a", out_features=6).followed["norm"] == {"num_features": 6}


@pytest.mark.parametrize("at", range(12))
def test_each_kind_of_place_is_edited_alone(at):
    bench = edited(Intricate(), ("replace", ":relu" + f"_{at + 1}" * (at > 0), "tanh"))
    functions = [torch.tanh if each == at else torch.relu for each in range(12)]
    assert_computes(bench.model, lambda m, x: m.expected(x, functions))


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_of_edits_matches_the_same_done_by_hand(seed):
    rng, bench = random.Random(seed), wb.Workbench(Intricate(), X)
    chains, left = [[torch.relu] for _ in range(12)], list(range(12))
    for _ in range(8):
        number, kind = rng.randrange(len(left)), rng.choice(["tanh", "sigmoid"])
        path, chain = ":relu" + f"_{number + 1}" * (number > 0), chains[left[number]]
        at, verb = chain.index(torch.relu), rng.choice(["replace", "remove", "before", "after"])
        if verb in ("before", "after"):
            bench.insert(kind, **{verb: path})
            chain.insert(at + (verb == "after"), getattr(torch, kind))
        else:
            bench.replace(path, kind) if verb == "replace" else bench.remove(path)
            chain[at : at + 1] = [getattr(torch, kind)] * (verb == "replace")
            del left[number]

    def composed(chain):
        return lambda x: composed(chain[1:])(chain[0](x)) if chain else x

    assert_computes(bench.model, lambda m, x: m.expected(x, map(composed, chains)))
    replay = wb.Workbench(Intricate(), X)
    exec(bench.script(), {"bench": replay})
    replay.model.load_state_dict(bench.model.state_dict())
    assert torch.equal(replay.model(X), bench.model(X))


def test_a_pattern_is_one_edit_and_equal_layers_share_a_class():
    model = nn.Sequential(Intricate(), Intricate())
    bench = edited(model, ("replace", "*:relu", "tanh"))
    assert_computes(model[1], lambda m, x: m.expected(x, [torch.tanh] * 12))
    assert type(model[0]) is type(model[1])
    bench.undo()
    assert type(model[0]) is type(model[1]) is Intricate


def test_a_helper_that_is_chosen_at_run_time_is_edited_only_while_it_is_chosen():
    model = edited(Intricate(), ("replace", ":relu_8", "tanh")).model
    model.chosen = lambda x, scale: x.sin()
    functions = [*[torch.relu] * 7, torch.sin, *[torch.relu] * 4]
    assert_computes(model, lambda m, x: m.expected(x, functions))


def test_a_local_class_with_a_closure_a_checkpoint_and_a_parametrization():
    gain = 3

    class Local(Layers):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 4))

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False) @ self.weight

        def inner(self, x):
            def scaled(y):
                return gain * y.relu()

            return scaled(self.a(x))

    model = edited(parametrizations.weight_norm(Local()), ("replace", ":relu", "tanh")).model
    gain = 5
    for each in (model, wb.build(wb.table(model))):
        assert_computes(each, lambda m, x: 5 * m.a(x).tanh() @ m.weight)


def test_a_shared_module_is_edited_once():
    model = nn.Sequential(shared := Net().eval(), shared)
    edited(model, ("replace", "1:relu", "tanh"))
    assert_computes(shared, lambda m, x: m.b(m.a(x).tanh()) + x)


class Joins(Layers):
    def forward(self, x):
        parts = [self.a(x), self.b(x)]
        y = torch.cat(parts, dim=1)[:, :4] * self.a.bias
        return y.masked_fill(x > 0, 1.0)


class Mean(nn.Module):
    def forward(self, parts):
        return torch.stack(parts).mean(0)


def test_a_new_row_gets_the_inputs_that_it_can_take():
    def check(edit, reference):
        assert_computes(edited(Joins(), edit).model, reference)

    def filled(y, x):
        return y.masked_fill(x > 0, 1.0)

    check(("replace", ":cat", "add"), lambda m, x: filled((m.a(x) + m.b(x)) * m.a.bias, x))
    check(("replace", ":cat", Mean), lambda m, x: filled((m.a(x) + m.b(x)) / 2 * m.a.bias, x))
    check(("replace", ":mul", "add"), lambda m, x: filled(m.a(x) + m.a.bias + 0 * m.b(x), x))
    check(("remove", [":mul", ":masked_fill"]), lambda m, x: m.a(x) + 0 * m.b(x))


def test_a_row_is_inserted_beside_a_child_that_a_forward_calls_by_name():
    bench = wb.Workbench(model := Net().eval(), X)
    bench.insert("batchnorm1d", after="a", name="norm")
    bench.insert("tanh", before="b")
    assert list(bench.table.index) == ["", "a", "norm", "tanh", "b"]
    assert_computes(model, lambda m, x: m.b(m.norm(m.a(x)).relu().tanh()) + x)


def test_a_failing_operation_can_be_mended_and_a_new_failure_is_a_problem():
    class Wrong(Layers):
        def forward(self, x):
            return self.b(self.a(x).view(5, 5))

    bench = edited(Wrong(), ("remove", ":view"))
    assert_computes(bench.model, lambda m, x: m.b(m.a(x)))
    bench = wb.Workbench(Net(), X)
    report = bench.insert("linear", {"out_features": 7}, after=":relu")
    assert report.notes[-1] == 'The example now fails at row "b".'


def test_the_optimiser_trains_the_new_row():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wb.Workbench(model, X, optimizer=optimizer).replace(":relu", "prelu")
    before = copy.deepcopy(model.relu.weight)
    model(X).sum().backward()
    optimizer.step()
    assert not torch.equal(model.relu.weight, before)
