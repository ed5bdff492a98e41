"""What a forward computes itself, as rows of `shapes` and `capture`."""

import operator
import random

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import workbench as wb
from tests.support.graphs import graph_faults
from tests.support.models import Net
from tests.support.zoo import ZOO
from workbench.execution import calls

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def feeders(model, example=X):
    return wb.shapes(model, example, operations=True)["inputs"].to_dict()


def test_operations_stand_between_the_children_with_shapes_inputs_and_source():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), BasicBlock(4, 4))
    found = wb.shapes(model, x := torch.randn(2, 3, 5, 5), operations=True)
    assert list(found.index[-3:]) == ["1.conv2", "1.bn2", "1:add"]
    add = found.loc["1:add"]
    assert (add["inputs"], add["output"]) == (("1.bn2", "0"), (2, 4, 5, 5))
    assert add["source"].startswith("resnet.py:")
    assert add["source"].endswith(": out += identity")
    assert found.at["1.relu", "inputs"] == ("1.bn1", "1:add")
    assert found.at["0", "inputs"] == ("",)
    plain = wb.shapes(model, x)
    assert found.loc[plain.index, plain.columns].equals(plain)


def test_an_operation_has_its_flops_and_its_owner_counts_them_once():
    found = wb.shapes(Net(lambda m, x: m.a(x) @ x.T), X, operations=True)
    assert found["flops"].to_dict() == {"": 168, "a": 96, "b": 0, ":T": 0, ":matmul": 72}


def test_operators_and_methods_have_torchs_plain_names():
    def forward(m, x):
        y = torch.add(1 - x, x)
        y += 2 / x
        y.add_(x**2)
        y[0] = torch.zeros(x.size(1), device=torch.device(x.device))
        return F.relu(y[y.ndim - 1 :], inplace=True).relu() if len(y) and y.numel() else y

    assert list(feeders(Net(forward, a=None))) == [
        *("", ":sub", ":add", ":div", ":add_2", ":pow", ":add_3", ":zeros", ":setitem"),
        *(":getitem", ":relu", ":relu_2"),
    ]


def test_a_loop_calls_one_operation_and_a_helper_has_one_for_each_caller():
    def helper(x):
        return x.sin()

    def forward(m, x):
        for _ in range(40):  # Long enough for Python to specialise the call.
            x = torch.tanh(m.a(x))
        return helper(x) * helper(x)

    found = wb.capture(Net(forward), X, operations=True)
    counts = {path: len(each) for path, each in found.calls.items() if ":" in path}
    assert counts == {":tanh": 40, ":sin": 1, ":sin_2": 1, ":mul": 1}


def test_the_branch_that_the_data_takes_is_listed():
    model = Net(lambda m, x: m.a(x).exp() if x.sum() > 0 else m.b(x).cos())
    assert feeders(model, X.abs())[":exp"] == ("a",)
    assert feeders(model, -X.abs())[":cos"] == ("b",)


@pytest.mark.parametrize("passes_on", [nn.Identity(), nn.Dropout().eval(), Net(lambda m, x: x)])
def test_a_row_that_passes_its_input_on_does_not_feed_that_inputs_other_readers(passes_on):
    def forward(m, x):
        x = m.a(x)
        return m.b(m.same(x).contiguous()) + x

    found = feeders(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), same=passes_on))
    assert [found[p] for p in (":contiguous", "b", ":add")] == [
        ("same",),
        (":contiguous",),
        ("b", "a"),
    ]


def test_a_write_to_a_view_feeds_the_readers_of_its_base():
    def forward(m, x):
        y = m.a(x)
        y[:, :2].mul_(x[:, 2:])
        return m.b(y)

    assert feeders(Net(forward))["b"] == (":mul",)


def test_a_kind_has_no_operations_and_the_edges_pass_through_it():
    layer = nn.TransformerEncoderLayer(4, 2, 8, norm_first=True)
    found = feeders(nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh()))
    assert not any(":" in path for path in found)
    assert (found["1.norm2"], found["2"]) == (("0", "1.dropout1"), ("1",))


def random_graph(seed):
    """A model as an fx graph, whose own edges are the reference."""
    rng, graph, root = random.Random(seed), fx.Graph(), nn.Module()
    nodes, paths, counts = [graph.placeholder("x")], [""], {}
    for at in range(12):
        if rng.random() < 0.4:
            root.add_module(path := f"m{at}", rng.choice([nn.Linear(4, 4), nn.Identity()]))
            nodes.append(graph.call_module(path, (rng.choice(nodes),)))
        else:
            function, arity = rng.choice([(operator.add, 2), (torch.mul, 2), (torch.tanh, 1)])
            nodes.append(graph.call_function(function, tuple(rng.choices(nodes, k=arity))))
            count = counts[function] = counts.get(function, 0) + 1
            path = f":{function.__name__}" + f"_{count}" * (count > 1)
        paths.append(path)
    graph.output(tuple(nodes[1:]))
    return fx.GraphModule(root, graph), dict(zip(nodes, paths, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_edges_and_values_are_those_of_the_same_fx_graph(seed):
    model, paths = random_graph(seed)
    edges = {path: tuple(map(paths.get, node.all_input_nodes)) for node, path in paths.items()}
    assert feeders(model) == edges
    found = wb.capture(model, X, operations=True).activations
    for path, expected in zip(list(paths.values())[1:], model(X), strict=True):
        assert torch.equal(found[path], expected)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def test_gradients_are_autograds_through_writes_splits_and_custom_functions():
    def forward(m, x, kept=None):
        y = m.a(x)
        y += x
        first, second = F.relu(y, inplace=kept is None).chunk(2, dim=1)
        square = Square.apply(first)
        if kept is not None:
            kept += [y, first, second, square]
        return square.sub(second)

    model, kept = Net(forward), []
    expected = torch.autograd.grad(forward(model, X, kept).sum(), kept)
    found = wb.capture(model, X, loss=torch.sum, operations=True)
    gradients = [found.gradients[":add"], *found.gradients[":chunk"], found.gradients[":mul"]]
    assert all(map(torch.equal, gradients, expected))
    assert torch.equal(found.activations[":add"], kept[0])


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile", "compiled child"])
def test_checkpointed_and_compiled_models_show_what_the_plain_one_does(how):
    inner = Net(lambda m, x: torch.tanh(m.a(x)) + x)
    plain = Net(lambda m, x: m.inner(x).exp(), inner=inner)
    if how == "compile":
        model = torch.compile(plain, backend="eager")
    elif how == "compiled child":
        model = Net(plain.function, inner=torch.compile(inner, backend="eager"))
    else:
        is_reentrant = how == "reentrant"
        model = Net(
            lambda m, x: checkpoint(m.inner, x, use_reentrant=is_reentrant).exp(), inner=inner
        )
    found, expected = (wb.capture(each, X, operations=True) for each in (model, plain))
    assert list(found.calls) == ["inner.a", "inner:tanh", "inner:add", "inner", ":exp", ""]
    assert found.frame().equals(expected.frame())
    assert feeders(model) == feeders(plain)


def test_a_shape_error_names_the_operation_and_its_line():
    def forward(m, x):
        return m.a(x) + x[:, :3]

    line = f"`return m.a(x) + x[:, :3]` at test_operations.py:{forward.__code__.co_firstlineno + 1}"
    problems = wb.shapes(Net(forward), X, operations=True)["problem"].dropna()
    assert list(problems.index) == [":add"]
    for problem in problems.item(), wb.shapes(Net(forward), X).at["", "problem"]:
        assert "add of" in problem
        assert line in problem
    with pytest.raises(wb.TableError) as caught:
        wb.capture(Net(forward), X, operations=True)
    assert caught.value.row == ":add"
    assert line in caught.value.cause


def test_keep_takes_patterns_of_operations():
    model = Net(lambda m, x: m.a(x).relu() + m.b(x).relu())
    assert list(wb.capture(model, X, budget=0, keep="*:relu").activations) == [":relu", ":relu_2"]


@pytest.mark.parametrize("look", [wb.shapes, wb.capture])
def test_too_many_operations_are_refused(look, monkeypatch):
    monkeypatch.setattr(calls, "MAX_OPERATIONS", 20)
    with pytest.raises(wb.TableError) as caught:
        look(Net(lambda m, x: sum(x * n for n in range(10**9))), X, operations=True)
    assert caught.value.code == "too_many_operations"


def test_a_path_means_the_same_operation_with_and_without_autograd():
    def forward(m, x):
        x = m.a(x).add(1) if torch.is_grad_enabled() else m.a(x)
        return x.sum().add(2)

    assert wb.shapes(Net(forward), X, operations=True).at[":add", "output"] == ()
    assert wb.capture(Net(forward), X, operations=True).activations[":add"].shape == ()


@pytest.mark.parametrize("name", ["shufflenet", "levit", "llama", "t5"])
def test_other_libraries_models_have_complete_graphs(name):
    model, inputs, _ = ZOO[name]()
    count, faults = graph_faults(model.eval(), inputs)
    assert (count > 10, faults) == (True, [])


def test_values_that_leave_torch_have_no_edge_and_the_check_notices():
    model = Net(lambda m, x: m.b(torch.tensor(m.a(x).tolist())))
    assert graph_faults(model, {"x": X})[1][0].startswith(":tensor changes with the input")
