"""Edits of the graphs that exporters make of less usual layers, against torch and onnxruntime."""

import copy
import logging
import warnings

import pytest
import torch
from torch import nn

onnx = pytest.importorskip("onnx")

from onnxruntime import quantization  # noqa: E402

import workbench as wb  # noqa: E402
from tests.editing.test_onnx_widths import Batches, assert_saves, node  # noqa: E402
from tests.support.onnx_cases import built, make_model  # noqa: E402


def opened(model, x, folder):
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), folder / "m.onnx", dynamo=False, **options)
    return wb.Workbench(folder / "m.onnx", x)


class Tagger(nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 4), cls(4, 8), nn.Linear(8, 9)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0].flip(0))


IDS = torch.arange(6).view(3, 2)


@pytest.mark.parametrize("cls", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_is_resized_and_pruned(cls, tmp_path):
    bench, path = opened(Tagger(cls), IDS, tmp_path), f"rnn/{cls.__name__}"
    before = bench.model(IDS)
    bench.set(path, hidden_size=11)
    torch.testing.assert_close(bench.model(IDS), before)
    bench.set(path, hidden_size=7)
    bench.prune(keep=0.5)
    assert bench.table.at[path, "options"]["hidden_size"] < 7
    assert_saves(bench, tmp_path, IDS[:2])


@pytest.mark.parametrize("path", ["embed/Gather", "head/MatMul"])
def test_a_vocabulary_follows_to_the_head_and_back(path, tmp_path):
    bench = opened(Tagger(nn.RNN), IDS, tmp_path)
    bench.set(path, **{"num_embeddings" if "embed" in path else "out_features": 12})
    assert bench.model(IDS + 6).shape == (3, 2, 12)


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_row_alone_keeps_what_its_old_units_compute(op_type, gates, tmp_path):
    x, sizes = torch.randn(3, 2, 4), {"W": (5 * gates, 4), "R": (5 * gates, 5), "B": (10 * gates,)}
    nodes = [node(op_type, ["x", *sizes], ["y"], name="rnn", hidden_size=5)]
    weights = {name: torch.randn(1, *size) for name, size in sizes.items()}
    bench = wb.Workbench(built(make_model(nodes, {"x": x}, weights=weights), tmp_path))
    before = bench.model(x)
    bench.set("rnn", hidden_size=7)
    torch.testing.assert_close(bench.model(x)[..., :5], before)
    assert_saves(bench, tmp_path, x)


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("kernel", "groups"), [((5, 2), 2), ((3, 3), 1), ((1, 4), 4)])
def test_a_kernel_and_its_groups_change_as_in_torchs_layer(cls, kernel, groups, tmp_path):
    layer, x = nn.Sequential(cls(4, 8, 3, groups=2)), torch.randn(2, 4, 6, 6)
    bench = opened(layer, x, tmp_path)
    for ours, theirs in (({"kernel_shape": kernel}, "kernel_size"), ({"group": groups}, "groups")):
        bench.set(bench.table.index[1], **ours)
        wb.Workbench(layer).set("0", **{theirs: next(iter(ours.values()))})
    torch.testing.assert_close(bench.model(x), layer(x))
    assert_saves(bench, tmp_path, x)


class Halves(nn.Module):
    """As in YOLO's blocks, only one half goes through a residual layer."""

    def __init__(self):
        super().__init__()
        self.both, self.inner, self.out = nn.Linear(4, 32), nn.Linear(16, 16), nn.Linear(48, 2)

    def forward(self, x):
        a, b = self.both(x).relu().chunk(2, 1)
        return self.out(torch.cat([a, b, b + self.inner(b)], 1))


def test_halves_are_pruned_as_in_torch(tmp_path):
    model, x = Halves(), torch.randn(2, 4)
    bench = opened(model, x, tmp_path)
    for each in (bench, wb.Workbench(model, x)):
        each.prune(keep=0.4)
    torch.testing.assert_close(bench.model(x), model(x))
    assert_saves(bench, tmp_path, x)


@pytest.mark.parametrize("op_type", ["ConstantOfShape", "Split", "Slice", "Resize"])
def test_sizes_that_other_rows_read_too_follow(op_type, tmp_path):
    sizes, users = {
        "ConstantOfShape": (
            [2, 6],
            [("ConstantOfShape", ["n"], ["c"]), ("Add", ["h", "c"], ["u"])],
        ),
        "Split": ([6, 6], [("Split", ["hh", "n"], ["a", "b"]), ("Mul", ["a", "b"], ["u"])]),
        "Slice": ([6], [("Slice", ["hh", "n", "end", "one"], ["a"]), ("Mul", ["a", "h"], ["u"])]),
        "Resize": ([2, 6], [("Resize", ["h", "", "", "n"], ["u"])]),
    }[op_type]
    nodes = [
        node("Constant", [], ["n"], value_ints=sizes),
        node("Identity", ["n"], ["same"]),
        node("MatMul", ["x", "w"], ["h"], name="first"),
        node("Concat", ["h", "h"], ["hh"], axis=1),
        *(node(*each, **{"axis": 1} if each[0] == "Split" else {}) for each in users),
        node("MatMul", ["u", "v"], ["y"]),
    ]
    x, weights = torch.randn(2, 3), {"w": torch.randn(3, 6), "v": torch.randn(6, 2)}
    weights |= {"end": torch.tensor([99]), "one": torch.tensor([1])}
    bench = wb.Workbench(built(make_model(nodes, {"x": x}, ["y", "same"], weights), tmp_path), x)
    before = bench.model(x)
    bench.set("first", out_features=9)
    torch.testing.assert_close(bench.model(x), before)
    assert_saves(bench, tmp_path, x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(3, 6), nn.Linear(6, 6)
        self.up, self.down, self.last = nn.Linear(6, 4), nn.Linear(6, 4), nn.Linear(4, 2)

    def forward(self, x):
        h = self.first(x)
        for _ in range(x.size(0)):
            h = self.again(h).tanh()
        return self.last(self.up(h) if x.sum() > 0 else self.down(h.view(-1, 6)))


def test_a_width_follows_through_a_loop_and_into_the_branch_that_is_not_taken(tmp_path):
    x = torch.rand(2, 3)
    with warnings.catch_warnings(action="ignore"):
        bench = opened(torch.jit.script(Branching()), x, tmp_path)
    before = [bench.model(x), bench.model(-x)]
    bench.set("first/Gemm", out_features=8)
    bench.set("last/Gemm", in_features=7)
    torch.testing.assert_close([bench.model(x), bench.model(-x)], before)
    bench.prune(keep=0.5)
    for each in (x, -x):
        assert_saves(bench, tmp_path, each)


def test_widening_an_exported_group_norm_says_that_the_outputs_move(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.GroupNorm(2, 4), nn.Conv1d(4, 2, 1))
    report = opened(model, torch.randn(2, 3, 5), tmp_path).set("0/Conv", out_channels=6)
    assert "outputs move" in report.notes[0]


def test_a_fused_attention_drops_whole_heads(tmp_path):
    options = {"domain": "com.microsoft", "num_heads": 4, "qkv_hidden_sizes": [8, 8, 8]}
    nodes = [
        node("Attention", ["x", "w", "b"], ["a"], name="attention", **options),
        node("MatMul", ["a", "v"], ["y"]),
    ]
    x, weights = torch.randn(2, 3, 5), {"w": torch.randn(5, 24), "b": torch.randn(24)}
    weights["v"] = torch.randn(8, 2).index_fill(0, torch.tensor([2, 3]), 0)
    proto = make_model(nodes, {"x": x}, weights=weights, domains=["com.microsoft"])
    bench = wb.Workbench(built(proto, tmp_path), x)
    before = bench.model(x)
    bench.set("attention", num_heads=3)
    torch.testing.assert_close(bench.model(x), before)
    assert_saves(bench, tmp_path, x)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.gate = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(2, 2))
        self.register_buffer("speeds", torch.randn(4))
        self.register_buffer("offsets", torch.randn(2, 2))

    def forward(self, x):
        return (x * self.speeds + self.offsets.flatten()).sin() * self.gain + self.gate.flatten()


def test_what_was_a_buffer_is_neither_trained_nor_initialised(tmp_path):
    wb.save(Rotary(), file := tmp_path / "m.onnx", example=torch.randn(2, 4))
    for _ in range(2):
        model = wb.build(wb.load(file))
        assert [len([*model.parameters()]), len([*model.buffers()])] == [2, 2]
        wb.save(model, file)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm_is_resized(per_channel, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    opened(Tagger(nn.LSTM), IDS, tmp_path)
    quantization.quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx", per_channel=per_channel)
    bench = wb.Workbench(tmp_path / "q.onnx", IDS)
    before, state = bench.model(IDS), copy.deepcopy(bench.model.state_dict())
    bench.init("")
    changed = [k for k, tensor in bench.model.state_dict().items() if not tensor.equal(state[k])]
    assert changed == ["rnn/LSTM_quant.B", "head/Add.A"]
    bench.undo()
    bench.set("rnn/LSTM_quant", hidden_size=12)
    torch.testing.assert_close(bench.model(IDS), before, rtol=0, atol=0.01)
    assert_saves(bench, tmp_path, IDS, tolerance=0.01)


def test_a_quantised_model_of_tokens_has_flops(tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    opened(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)), IDS, tmp_path)
    quantization.quantize_static(tmp_path / "m.onnx", tmp_path / "q.onnx", Batches(IDS))
    assert wb.Workbench(tmp_path / "q.onnx", IDS).versions.at[0, "flops"] == 2 * 6 * 4 * 3
