"""An attribute that only a foreign row's constructor read is never changed alone."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, MaxAggregation, SAGEConv

import workbench as wb
from tests.support.models import fingerprint

EDGES = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 0]])


class GraphNet(nn.Module):
    def __init__(self, conv, inputs=8, width=8):
        super().__init__()
        self.c1, self.c2 = conv(inputs, width), conv(width, 3)

    def forward(self, x, edges):
        return self.c2(self.c1(x, edges).relu(), edges)


class Mlp(nn.Module):
    def __init__(self, hidden=16, rate=0.1, depth=2, slope=0.2, lr=0.01, inputs=4):
        super().__init__()
        if lr <= 0:
            raise ValueError(lr)
        self.hidden, self.depth, self.slope = hidden, depth, slope
        self.p_drop = rate
        self.lr = lr
        self.fc1, self.drop = nn.Linear(inputs, hidden), nn.Dropout(rate)
        self.acts = nn.Sequential(*(nn.Tanh() for _ in range(depth)))
        self.fc2 = nn.Linear(hidden, 3)

    def forward(self, x):
        return self.fc2(self.acts(self.drop(self.fc1(x)))) * self.slope

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("conv", [GCNConv, SAGEConv, GATConv])
@pytest.mark.parametrize("inputs", [4, 8])
def test_a_graph_convolution_becomes_what_its_constructor_makes(conv, inputs):
    model, example = GraphNet(conv, inputs).eval(), (torch.randn(5, inputs), EDGES)
    expected = model(*example)

    report = wb.Workbench(model, example).set("c1", out_channels=32)

    reference = GraphNet(conv, inputs, 32)
    assert shapes(model) == shapes(reference)
    assert list(map(repr, model.modules())) == list(map(repr, reference.modules()))
    # Attention scores are sums over the width.
    assert torch.allclose(model(*example), expected, atol=1e-6) or "outputs move" in repr(report)


def test_the_sizes_that_a_row_records_follow_the_layer_below_it():
    model = GraphNet(GCNConv)
    wb.Workbench(model, (torch.randn(5, 8), EDGES)).set("c1.lin", out_channels=32)
    assert repr(model) == repr(GraphNet(GCNConv, 8, 32))


@pytest.mark.parametrize("inputs", [4, 16])
def test_a_width_of_the_users_own_class_resizes_its_layers(inputs):
    model, x = Mlp(inputs=inputs).eval(), torch.randn(5, inputs)
    expected = model(x)
    wb.Workbench(model, x).set("", hidden=32)
    assert (model.hidden, shapes(model)) == (32, shapes(Mlp(32, inputs=inputs)))
    torch.testing.assert_close(model(x), expected)


def by_table(bench, path, **options):
    table = bench.table
    table.at[path, "options"].update(options)
    bench.table = table


WAYS = {
    "no example": (False, lambda bench, path, **options: bench.set(path, **options)),
    "alone": (True, lambda bench, path, **options: bench.set(path, follow=False, **options)),
    "table": (True, by_table),
}


@pytest.mark.parametrize(("has_example", "edit"), WAYS.values(), ids=WAYS)
def test_where_nothing_follows_it_is_refused_with_a_call_that_works(has_example, edit):
    model, graph = Mlp(), GraphNet(GCNConv)
    before = fingerprint(model)
    with pytest.raises(wb.TableError, match=r"bench.set\('fc1', out_features=32\)"):
        edit(wb.Workbench(model, torch.randn(5, 4) if has_example else None), "", hidden=32)
    assert fingerprint(model) == before

    example = (torch.randn(5, 8), EDGES) if has_example else None
    with pytest.raises(wb.TableError, match=r"bench.set\('c1.lin', out_channels=32\)"):
        edit(wb.Workbench(graph, example), "c1", out_channels=32)
    assert graph.c1.out_channels == 8


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"p_drop": 0.5}, r"bench.set\('drop', p=0.5\)"), ({"depth": 5}, "rows of 'acts'")],
)
def test_other_arguments_of_the_constructor_name_the_row_that_was_made_from_them(options, advice):
    with pytest.raises(wb.TableError, match=advice):
        wb.Workbench(Mlp(), torch.randn(5, 4)).set("", **options)


@pytest.mark.parametrize("options", [{"has_bias": False}, {"act_name": "Tanh"}, {"sizes": [8, 8]}])
def test_an_argument_that_was_stored_under_another_name_or_form_is_refused_too(options):
    class Block(nn.Sequential):
        def __init__(self, width=6, bias=True, act="ReLU", title="block"):
            super().__init__(nn.Linear(width, 2 * width, bias), getattr(nn, act)())
            self.has_bias, self.act_name = bias, act
            self.title = title
            self.sizes = [width, 2 * width]

    bench = wb.Workbench(Block(), torch.randn(5, 6))
    with pytest.raises(wb.TableError, match="Only the constructor of Block"):
        bench.set("", **options)
    bench.set("", title="first")
    assert bench.model.title == "first"


def test_a_width_that_several_layers_have_names_each_of_them():
    class Deep(nn.Sequential):
        def __init__(self, hidden):
            super().__init__(nn.Linear(4, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, 2))
            self.hidden = hidden

    bench = wb.Workbench(Deep(8), torch.randn(5, 4))
    with pytest.raises(wb.TableError, match=r"set\('0', out_features=9\) or bench.set\('1', out"):
        bench.set("", hidden=9)
    bench.set("0", out_features=9)
    assert bench.set("1", out_features=9).followed[""] == {"hidden": 9}


def test_an_aggregation_changes_only_after_the_child_that_was_made_from_it():
    model, example = GraphNet(SAGEConv), (torch.randn(5, 8), torch.randint(5, (2, 20)))
    reference = GraphNet(SAGEConv)
    reference.c1 = SAGEConv(8, 8, aggr="max")
    reference.load_state_dict(model.state_dict())
    bench = wb.Workbench(model, example)

    with pytest.raises(wb.TableError, match=r"made aggr_module.* from aggr"):
        bench.set("c1", aggr="max")
    assert model.c1.aggr == "mean"

    bench.replace("c1.aggr_module", MaxAggregation())
    bench.set("c1", aggr="max")
    torch.testing.assert_close(model(*example), reference(*example))


class Derived(nn.Module):
    """Its forward reads every attribute, and its constructor computes from most of them."""

    def __init__(self, heads=2, rate=0.1, shift=1.5, slope=0.2, skip=True, gain=3.0):
        super().__init__()
        if gain <= 0:
            raise ValueError(gain)
        self.heads = heads
        self.p_drop = rate
        self.shift = shift
        self.slope = slope
        self.skip = skip
        self.gain = gain
        head_size = 8 // heads
        self.scale = head_size**-0.5
        self.drop = nn.Dropout(rate)
        self.register_buffer("offset", torch.full((8,), shift))
        self.acts = nn.Sequential()
        self.acts.append(nn.LeakyReLU(slope))
        if skip:
            self.norm = nn.LayerNorm(8)

    def forward(self, x):
        y = x.view(len(x), self.heads, -1).softmax(-1).flatten(1) * self.scale
        y = self.acts(self.drop(y + self.offset) * self.p_drop - self.shift) * self.slope
        return self.gain * (y + self.norm(x) if self.skip else y)


@pytest.mark.parametrize(
    ("options", "made"),
    [
        ({"heads": 4}, "scale"),
        ({"p_drop": 0.5}, "drop"),
        ({"shift": 2.5}, "offset"),
        ({"slope": 0.3}, "acts"),
    ],
)
def test_an_attribute_that_forward_reads_too_is_not_changed_by_half(options, made):
    bench = wb.Workbench(model := Derived(), torch.randn(5, 8))
    before = fingerprint(model)
    with pytest.raises(wb.TableError, match=f"made {made} from"):
        bench.set("", **options)
    assert fingerprint(model) == before


def test_it_changes_with_what_was_made_from_it_or_if_nothing_was():
    bench = wb.Workbench(model := Derived().eval(), x := torch.randn(5, 8))
    bench.set("", heads=4, scale=2**-0.5)
    bench.set("acts.0", negative_slope=0.3)
    bench.set("", slope=0.3, skip=False, gain=2.0)
    torch.testing.assert_close(model(x), Derived(4, slope=0.3, skip=False, gain=2.0).eval()(x))


def test_attributes_that_other_code_reads_can_be_set():
    model, x = Mlp().eval(), torch.randn(5, 4)
    expected = model(x)
    wb.Workbench(model, x).set("", slope=0.4, lr=0.5)
    torch.testing.assert_close(model(x), 2 * expected)
    assert model.optimizer().defaults["lr"] == 0.5


def test_an_attribute_may_change_with_the_rows_below_or_after_them():
    bench = wb.Workbench(model := Mlp())
    bench.set("drop", p=0.5)
    bench.set("", p_drop=0.5)
    table = bench.table
    for path, name in (("", "hidden"), ("fc1", "out_features"), ("fc2", "in_features")):
        table.at[path, "options"][name] = 32
    bench.table = table
    assert (model.hidden, model.p_drop, shapes(model)) == (32, 0.5, shapes(Mlp(32)))


def test_a_table_with_such_a_change_does_not_build():
    table = wb.table(Mlp())
    table.at["", "options"]["hidden"] = 32
    with pytest.raises(wb.TableError, match="Only the constructor of Mlp"):
        wb.build(table)


def test_a_count_of_classes_follows_a_replaced_head_and_undo():
    model = Mlp()
    model.num_classes = 3
    bench, before = wb.Workbench(model), copy.deepcopy(model)
    assert bench.replace("fc2", "linear", "16, 7").followed == {"": {"num_classes": 7}}
    bench.undo()
    assert model.num_classes == before.num_classes
    bench.replace("fc2", "identity")
    assert model.num_classes == 3
