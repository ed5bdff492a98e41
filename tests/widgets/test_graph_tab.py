"""The nodes and the colours that the kernel sends to the Graph tab."""

import gc
import json
import random

import onnx
import pytest
import torch
import transformers as hf
from torch import fx, nn

import workbench as wb
from tests.files.test_onnx_files import mlp
from workbench.editing.trace_cache import TraceCache
from workbench.widgets.graph import panel


class Graph:
    """What the browser would get."""

    def __init__(self, view):
        self.view, self.widget = view, view.screen.panels.graph.widget
        view.screen.panels.overview.open_tab("Graph")

    @property
    def nodes(self):
        return json.loads(self.widget.nodes)

    @property
    def edges(self):
        nodes = self.nodes
        return {(name(nodes[at]), name(node)) for node in nodes for at, _ in node["inputs"]}

    @property
    def shown(self):
        parents = {node["parent"] for node in self.nodes}
        return [
            name(n) for at, n in enumerate(self.nodes) if at not in parents and "minor" not in n
        ]

    def colours(self, title):
        found = next(each for each in self.widget.colourings if each["name"] == title)
        pairs = zip(self.nodes, found["values"], strict=False)
        return {(n["path"], n["call"]): v for n, v in pairs if v is not None}, found["note"]


def name(node):
    return node["path"] if node["type"] in ("row", "operation") else node["title"]


@pytest.fixture
def draw(show):
    return lambda *given, **settings: Graph(show(*given, **settings))


class Wired(nn.Module):
    """Each layer reads one earlier value, or the sum of two."""

    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed).randrange
        self.reads = [sorted({pick(at + 1), pick(at + 1)}) for at in range(8)]
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in self.reads)

    def forward(self, x):
        values = [x]
        for layer, (a, *b) in zip(self.layers, self.reads, strict=True):
            values.append(layer(values[a] + values[b[0]] if b else values[a]))
        return values[-1]


@pytest.mark.parametrize("seed", range(4))
def test_the_edges_are_those_that_fx_finds(draw, seed):
    expected = [*fx.symbolic_trace(model := Wired(seed)).graph.nodes]

    nodes = draw(model, torch.randn(2, 3)).nodes

    calls = [at for at, node in enumerate(nodes) if node["type"] != "list"]
    assert [[calls.index(at) for at, _ in nodes[call]["inputs"]] for call in calls] == [
        [expected.index(source) for source in node.all_input_nodes] for node in expected
    ]


def test_a_transformer_loses_its_masks_and_reshapes_but_keeps_its_positions(draw):
    model = hf.GPT2Model(hf.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=9)).eval()
    ids = torch.ones(1, 4, dtype=torch.long)

    graph = draw(model, {"input_ids": ids, "attention_mask": torch.tensor([[0, 1, 1, 1]])})

    shown = [each for each in graph.shown if not each.startswith("h.0.mlp.act")]
    assert [each.partition(":add_")[0] for each in shown if each != "attention_mask"] == [
        *("input_ids", "wte", "wpe", "", "h.0.ln_1", "h.0.attn.c_attn:addmm"),
        *("h.0.attn:scaled_dot_product_attention", "h.0.attn.c_proj:addmm", "h.0:add", "h.0.ln_2"),
        *("h.0.mlp.c_fc:addmm", "h.0.mlp.c_proj:addmm", "h.0", "ln_f", "output"),
    ]


def test_a_kind_that_adds_and_a_parameter_that_is_added_have_nodes(draw):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return x + self.table

    residual = wb.build([(0, "residual"), (1, "linear", "fc", "3, 3")])

    graph = draw(nn.Sequential(Positions(), residual), torch.randn(2, 3))

    assert graph.edges == {
        *(("input", "0:add"), ("table", "0:add"), ("0:add", "1.fc")),
        *(("0:add", "add"), ("1.fc", "add"), ("add", "output")),
    }


def test_a_single_layer_has_a_graph(draw):
    assert draw(nn.Linear(3, 2), torch.randn(2, 3)).edges == {("input", ""), ("", "output")}


def test_the_colours_are_autograd_s_for_each_call(draw):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.cut, self.fc = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            self.outputs = [self.fc(self.cut(x).detach())]
            self.outputs += [self.outputs[0].tanh()]
            self.outputs += [self.fc(self.outputs[1])]
            return self.outputs[2]

    model, x = Twice(), torch.randn(4, 3)
    graph = draw(model, x, loss=lambda output, *_: output.square().sum())
    assert graph.colours("Gradient norm") == ({}, "Press Run batch.")

    graph.view.perform("run")

    gradients = torch.autograd.grad(model(x).square().sum(), model.outputs)
    norms, sizes = graph.colours("Gradient norm")[0], graph.colours("Activation RMS")[0]
    sites = ("fc", 0), (":tanh", 0), ("fc", 1)
    for site, output, gradient in zip(sites, model.outputs, gradients, strict=True):
        assert norms[site] == pytest.approx(gradient.norm().item(), rel=1e-5)
        assert sizes[site] == pytest.approx(output.square().mean().sqrt().item(), rel=1e-5)
    assert (norms["cut", 0], ":detach" in graph.shown) == (0, True)
    assert graph.colours("Parameters")[0]["fc", 1] == 3 * 3 + 3
    assert graph.colours("FLOPs")[0]["fc", 1] == 2 * 4 * 3 * 3
    assert graph.view.screen.panels.overview.tabs.current == "Graph"


def test_the_legend_says_how_to_colour_operations_that_the_batch_left_out(draw):
    class Squash(nn.Module):
        def forward(self, x):
            return x.tanh()

    graph = draw(nn.Sequential(nn.Linear(3, 3), Squash()), torch.randn(2, 3))
    graph.view.bench._session.run_batch()
    assert "operations" in graph.colours("Gradient norm")[1]

    graph.view.perform("run")
    assert graph.colours("Gradient norm")[1] == ""


def test_old_colours_follow_their_rows_through_an_edit(draw):
    graph = draw(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.full((2, 3), torch.nan))
    graph.view.perform("run")

    graph.view.bench.insert("relu", before="0")

    values, note = graph.colours("Activation RMS")
    assert [node["title"] for node in graph.nodes][1:4] == ["ReLU", "Linear 3", "Tanh"]
    assert list(values) == [(node["path"], 0) for node in graph.nodes[2:4]]
    assert (set(values.values()), note) == ({"nan"}, "From before the last change.")


def test_a_failing_pass_is_drawn_up_to_its_row_and_the_table_from_there(draw):
    inner = nn.Sequential(nn.Linear(9, 2), nn.Tanh())

    graph = draw(nn.Sequential(nn.Linear(3, 4), inner, nn.ReLU()), torch.randn(2, 3))

    assert graph.edges == {("input", "0"), ("0", "1.0"), ("1.0", "1.1"), ("1.1", "2")}
    assert [name(node) for node in graph.nodes if node.get("unreached")] == ["1.1", "2"]
    [(path, problem)] = [(n["path"], n["problem"]) for n in graph.nodes if "problem" in n]
    assert (path, "in_features=9" in problem) == ("1.0", True)


@pytest.mark.parametrize("calls", [0, 1])
def test_a_forward_that_raises_has_a_box_between_what_ran_and_the_rest(draw, calls):
    class Raises(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])

        def forward(self, x):
            for layer in self.layers[:calls]:
                x = layer(x)
            raise ValueError("No targets.")

    nodes = draw(Raises(), torch.randn(2, 3)).nodes

    leaves = [node for node in nodes if node["inputs"]]
    assert [node["path"] for node in leaves if "problem" not in node] == ["layers.0", "layers.1"]
    assert "No targets." in leaves[calls]["problem"]
    assert leaves[1]["parent"] == leaves[2]["parent"] >= 0


@pytest.mark.parametrize("case", ["runs", "has no example", "has an unknown operator"])
def test_an_onnx_model_is_wired_as_its_file(draw, tmp_path, case):
    proto = mlp(act="Secret", domain="mine") if "unknown" in case else mlp()
    onnx.save(proto, file := tmp_path / "net.onnx")
    shape = [size.dim_value or 2 for size in proto.graph.input[0].type.tensor_type.shape.dim]

    graph = draw(wb.load(file), None if "no example" in case else torch.randn(shape))

    nodes = proto.graph.node
    pairs = ((a, b) for a in nodes for b in nodes if {*a.output} & {*b.input})
    expected = {(a.name.strip("/"), b.name.strip("/")) for a, b in pairs}
    assert {edge for edge in graph.edges if not {"input", "output"} & {*edge}} == expected


def test_a_closed_tab_makes_no_pass_and_catches_up_when_it_opens(draw, monkeypatch):
    graph = draw(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3))
    (overview := graph.view.screen.panels.overview).open_tab("Findings")
    before = graph.widget.get_state()

    with monkeypatch.context() as patch:
        patch.setattr(TraceCache, "with_operations", lambda *_: pytest.fail("It made a pass."))
        graph.view.bench.replace("1", "tanh")
    assert graph.widget.get_state() == before

    overview.open_tab("Graph")
    assert graph.nodes[2]["title"] == "Tanh"
    assert gc.isenabled()


@pytest.mark.parametrize(("limit", "words"), [("MAX_ROWS", "3 rows"), ("MAX_CALLS", "3 calls")])
def test_a_model_past_the_limit_is_refused_until_it_shrinks(draw, monkeypatch, limit, words):
    monkeypatch.setattr(panel, limit, 2)

    graph = draw(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3))

    assert graph.nodes == []
    assert f"The model has {words}, and a graph can have 2." in graph.widget.note
    graph.view.bench.remove("1")
    assert (graph.shown, graph.widget.note) == (["input", "0", "output"], "")
