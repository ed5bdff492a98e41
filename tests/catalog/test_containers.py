"""What containers and our own layers mean, beyond their examples."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import assert_same_state, fingerprint
from tests.support.references import self_attention


def names(model):
    return list(wb.table(model).index[1:])


def causal_mask(size):
    return torch.full((size, size), -math.inf).triu(1)


@pytest.mark.parametrize(
    ("children", "expected", "formula"),
    [
        (["tanh"], ["q1"], lambda x: x.tanh() + x),
        (["tanh", "relu"], ["q1", "fn"], lambda x: (x.tanh() + x).relu()),
        (["tanh", ("relu", "q2")], ["q1", "q2"], lambda x: x.tanh() + x.relu()),
        (["tanh", ["sequential", "relu"]], ["q1", "q2", "q2.0"], lambda x: x.tanh() + x.relu()),
        (
            [("tanh", "main"), "sin", "abs"],
            ["main", "q2", "fn"],
            lambda x: (x.tanh() + x.sin()).abs(),
        ),
    ],
)
def test_residual_slots(children, expected, formula):
    model, x = wb.build(["residual", *children]), torch.randn(5)
    assert names(model) == expected
    assert torch.equal(model(x), formula(x))


def test_absent_and_empty_branches_are_identity():
    x = torch.randn(3)
    for spec, expected in [
        (["fork", ("neg", "b")], (x, -x)),
        (["fork", ("sequential",), "neg"], (x, -x)),
        (["seqjoin", "neg", "mul"], -x * x),
        (["seqjoin", "add"], 2 * x),
        (["transform", ("neg", "eval")], x),
        (["seqlist", ("seqnest",), "neg"], -x),
    ]:
        torch.testing.assert_close(wb.build(spec)(x), expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (["residual", "relu", "relu", "relu", "relu"], "at most 3"),
        (["fork", "relu", "relu", "relu"], "at most 2"),
        (["seqjoin", "relu", "relu"], "its join"),
        (["recur", ("linear", 2, 2)], "its cell"),
        (["recur", ("gru", 2, 2), ("lstm", 2, 2)], "one lstm, gru or rnn"),
        (("callback", {"fn": "lambda m, x: x"}), "No function is registered"),
        (("selfattention", 8, 3), "must divide"),
    ],
)
def test_malformed_containers_are_refused(spec, message):
    with pytest.raises(wb.TableError, match=message):
        wb.build(spec)


def test_a_container_may_be_incomplete_while_it_is_being_edited():
    bench = wb.Workbench(["sequential", "relu"], torch.ones(2))
    bench.insert("residual", name="block")
    assert "needs a row below it" in bench.problems.at["block", "problem"]
    bench.insert("tanh", into="block")
    assert bench.problems.empty


@pytest.mark.parametrize("container", ["sequential", "moduledict", "seqdict", "transform"])
@pytest.mark.parametrize("pair", [("train", "eval"), ("training", "forward"), ("in", "01")])
def test_any_name_stays_as_typed(container, pair):
    model = wb.build([container, ("linear", pair[0], 2, 2), ("tanh", pair[1])])
    assert model.training is True
    other = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval()
    other.load_state_dict(model.state_dict())

    assert names(other) == names(wb.build(wb.table(other))) == list(pair)
    assert list(other.state_dict()) == [f"{pair[0]}.weight", f"{pair[0]}.bias"]
    assert not any(module.training for module in other.modules())


def test_transform_follows_the_mode():
    model, x = wb.build(["transform", "neg", "abs"]), torch.randn(4)
    assert names(model) == ["train", "eval"]
    assert torch.equal(model(x), -x)
    assert torch.equal(model.eval()(x), x.abs())


def test_sequential_is_plain_unless_it_must_hand_on_several_inputs():
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    bench = wb.Workbench(["sequential", ["sequential", "relu"], "tanh"])
    model = bench.model
    assert type(model) is type(model[0]) is nn.Sequential

    bench.replace("0.0", "mul")
    assert torch.equal(model(x, y), (x * y).tanh())
    bench.undo()

    assert type(model) is type(model[0]) is nn.Sequential


def test_a_users_own_sequential_keeps_its_class():
    model = nn.Sequential(nn.LSTM(2, 2), nn.Identity())
    wb.Workbench(model).insert("identity")
    assert type(model) is type(wb.build(wb.table(model))) is nn.Sequential


def test_a_mask_reaches_every_block_that_takes_one():
    block = ["residual", ["sequential", ("selfattention", 4, 2), "tanh"]]
    model = wb.build(["seqlist", ["sequential", ("linear", 4, 4)], block, ["seqnest", block]])
    x, mask = torch.randn(2, 3, 4), causal_mask(7)

    expected = model[0](x)
    for residual in (model[1], model[2][0]):
        expected = expected + self_attention(residual.q1[0], expected, mask[:3, :3]).tanh()

    torch.testing.assert_close(model(x, mask), expected)


@pytest.mark.parametrize("norm", [False, True])
def test_causal_self_attention_alone_and_with_a_mask(norm):
    model = wb.build(("selfattention", 4, 2, {"norm": norm, "causal": True}))
    x, mask = torch.randn(2, 3, 4), torch.randn(3, 3)

    assert names(model) == ["norm"] * norm + ["in", "drop", "out"]
    assert ("in.bias" in model.state_dict()) != norm
    torch.testing.assert_close(model(x), self_attention(model, x, causal_mask(3)))
    torch.testing.assert_close(model(x, mask), self_attention(model, x, mask + causal_mask(3)))
    with pytest.raises(RuntimeError, match="padding mask"):
        model(x, mask, torch.zeros(2, 3))


def test_attention_dropout_acts_in_training_only():
    model, x = wb.build(("selfattention", 4, 2, 0.5)), torch.randn(2, 9, 4)
    assert not torch.equal(model(x), model(x))
    torch.testing.assert_close(model.eval()(x), self_attention(model, x))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_recurrent_state_carries_from_one_call_to_the_next(cell):
    model, x = wb.build(["recur", ("linear", 2, 3), (cell, 3, 4), "tanh"]), torch.randn(6, 2, 2)

    first, *state = model(x[:3])
    second, *_ = model(x[3:], *state)

    assert names(model) == ["in", cell, "out"]
    assert len(state) == (2 if cell == "lstm" else 1)
    assert not any(part.requires_grad for part in state)
    torch.testing.assert_close(torch.cat([first, second]), model[1](model[0](x))[0].tanh())


def test_an_lstm_uses_h_without_c():
    model = wb.build(["recur", ("lstm", 2, 4, {"proj_size": 3})])
    x, h = torch.randn(5, 2, 2), torch.randn(1, 2, 3)
    assert torch.equal(model(x, h)[0], model.lstm(x, (h, torch.zeros(1, 2, 4)))[0])


def test_nbeats_finds_blocks_in_nested_lists():
    block = ["fork", ("scale", 0.5), "identity"]
    model = wb.build(["nbeats", block, ["modulelist", ["modulelist", block], block]])
    assert model(torch.tensor(8.0)) == 8 + 4 + 2


@pytest.mark.parametrize("suffix", [".csv", ".safetensors"])
def test_a_callback_with_children_and_tensors_comes_back_from_a_file(suffix, tmp_path):
    @wb.register
    def blend(module, x, y):
        return module.act(x * module.gain + y * module.count)

    options = {
        "fn": blend,
        "in": ["tensor"] * 2,
        "parms": {"gain": [1, 2]},
        "buffers": {"count": 3},
    }
    model = wb.build(["sequential", [("callback", options), ("relu", "act")]])
    wb.save(model, tmp_path / f"m{suffix}")
    table = wb.load(tmp_path / f"m{suffix}")

    assert ("parameters" in table.at["0", "options"]) == (suffix == ".csv")
    assert wb.build(table)(torch.ones(2), torch.ones(2)).tolist() == [4, 5]
    assert_same_state(wb.build(table), model)


def test_a_parmdict_has_options_in_a_definition_and_parms_in_a_state():
    model = wb.build([(0, "parmdict", "", "w=[[1, 2]], b=0.5")])
    assert wb.table(model).at["", "options"] == {}
    assert wb.table(model, state=False).at["", "options"] == {"w": [[1, 2]], "b": 0.5}

    wb.Workbench(model).set("", c=[3.0])

    assert type(model) is nn.ParameterDict
    assert {name: p.tolist() for name, p in model.items()} == {"w": [[1, 2]], "b": 0.5, "c": [3]}


def test_an_embedding_from_a_weight():
    weight = torch.randn(5, 3)
    for spec in [
        ("embed", weight, True),
        ("embedbag", {"weight": weight.tolist(), "freeze": True}),
    ]:
        model = wb.build(spec)
        assert torch.equal(model.weight, weight)
        assert (model.num_embeddings, model.weight.requires_grad) == (5, False)


def test_options_that_fill_buffers_take_effect_when_edited():
    model = wb.build(["sequential", ("zscore", 1.0, 2.0), ("indexselect", 0, [0, 1])])
    bench = wb.Workbench(model)
    bench.set("0", mean=3.0)
    bench.set("1", ind=[2, 2])
    assert model(torch.tensor([0.0, 0, 7])).tolist() == [2, 2]
    assert model.double()[1].ind.dtype == torch.int64


def test_droppath_drops_whole_samples_and_survives_p_of_one():
    x = torch.ones(400, 3, 2)
    kept = wb.build(("droppath", 0.25))(x).flatten(1)
    assert all(row.unique().tolist() in ([0], [pytest.approx(4 / 3)]) for row in kept)
    assert 0.15 < (kept[:, 0] == 0).float().mean() < 0.35
    assert torch.equal(wb.build(("droppath", 1.0))(x), 0 * x)


@pytest.mark.parametrize("shape", [(6, 7), (3, 6, 7), (1, 3, 6, 7), (5, 3, 6, 7)])
def test_a_random_crop_is_a_window_of_each_image(shape):
    x = torch.arange(math.prod(shape)).float().view(shape)
    crops = wb.build(("randomcrop", (2, 3))).eval()(x)
    assert crops.shape == (*shape[:-2], 2, 3)
    for image, crop in zip(x.view(-1, 6, 7), crops.view(-1, 2, 3), strict=True):
        top, left = divmod(int(crop[0, 0] - image[0, 0]), 7)
        assert torch.equal(crop, image[top : top + 2, left : left + 3])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_flips_axis_means_the_same_for_any_batch(batch):
    x = torch.randn(batch, 2, 3, 4)
    assert torch.equal(wb.build(("randomflip", 1.0, 2))(x), x.flip(2))


LAYER = {"d_model": 4, "nhead": 2, "dim_feedforward": 6}


@pytest.mark.parametrize(
    "layer",
    [
        LAYER,
        {"in": 4, "heads": 2, "dim": 6},
        [4, 2, 6],
        ("encoderlayer", 4, 2, 6),
        nn.TransformerEncoderLayer(**LAYER),
    ],
)
def test_nested_options_in_every_form(layer):
    model = wb.build(("encoder", {"encoderlayer": layer, "layers": 2, "layernorm": 4}))
    options = wb.table(model).at["", "options"]
    assert options == {"encoder_layer": LAYER, "num_layers": 2, "norm": {"normalized_shape": (4,)}}
    assert_same_state(model.layers[0], layer if isinstance(layer, nn.Module) else model.layers[1])


def test_a_transformers_replacement_stack_reads_back():
    custom = {
        "module": "encoder",
        "options": {"encoder_layer": LAYER | {"dropout": 0.3}, "num_layers": 3},
    }
    table = wb.table(
        wb.build(("transformer", LAYER | {"dlayers": 1, "encoder": custom})), defaults=True
    )
    assert table.at["", "options"]["custom_encoder"] == custom
    assert table.at["", "options"]["custom_decoder"] == {}


def test_an_owners_edit_reaches_its_implied_rows_and_keeps_their_weights():
    model = wb.build(("encoder", LAYER, 2, {}))
    model.layers[1].norm1.weight.data.fill_(3)
    bench, before = wb.Workbench(model), fingerprint(model)

    bench.set("", num_layers=3, norm=4, encoder_layer=LAYER | {"dim_feedforward": 8, "bias": False})

    layer = nn.TransformerEncoderLayer(4, 2, 8, bias=False)
    assert repr(model) == repr(
        nn.TransformerEncoder(layer, 3, nn.LayerNorm(4), enable_nested_tensor=False)
    )
    assert (model.layers[1].norm1.weight == 3).all()
    assert model(torch.ones(3, 2, 4)).shape == (3, 2, 4)
    bench.undo()
    assert fingerprint(model) == before


def test_implied_rows_are_optional_and_editable():
    original = nn.TransformerEncoderLayer(**LAYER)
    table = wb.table(original).drop(["norm1", "dropout2"])
    table.loc["norm2", "module"] = "identity"
    table.at["dropout1", "options"] = {"p": 0.4}

    model = wb.build(table)

    assert list(model._modules) == list(original._modules)
    assert (type(model.norm2), model.dropout1.p) == (nn.Identity, 0.4)
    assert torch.equal(model.linear1.weight, original.linear1.weight)
    with pytest.raises(wb.TableError, match="needs this row"):
        wb.Workbench(model).remove("norm1")


def test_a_replaced_activation_runs_in_the_fused_kernel_too():
    layer = nn.TransformerEncoderLayer(**LAYER, activation=nn.ReLU(), batch_first=True).eval()
    x = torch.randn(2, 3, 4)
    wb.Workbench(layer).replace("activation", "tanh")
    expected = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)


def test_an_owner_whose_rows_no_options_describe_is_kept_as_a_foreign_row():
    layer, x = nn.TransformerEncoderLayer(**LAYER).eval(), torch.randn(3, 2, 4)
    bench = wb.Workbench(layer)
    bench.wrap("linear1")
    bench.insert("tanh", into="linear1")
    assert bench.table.at["", "module"].endswith(".TransformerEncoderLayer")
    assert torch.equal(wb.build(bench.table)(x), layer(x))


def test_an_edit_never_changes_another_rows_role_in_passing():
    residual = wb.Workbench(["residual", "tanh", ("relu", "act")])
    with pytest.raises(wb.TableError, match="from its fn into its q2"):
        residual.wrap("act")
    with pytest.raises(wb.TableError, match="from its eval into its train"):
        wb.Workbench(["transform", ("drop", "noisy"), ("tanh", "plain")]).remove("noisy")
    residual.rename("act", "fn")
    residual.wrap("fn")
    assert residual.model(-torch.ones(1)) == 0


def test_rows_in_place_of_dropout_run_despite_fused_kernels():
    attention, x = wb.build(("selfattention", 4, 2, {"causal": True})), torch.randn(2, 3, 4)
    layer = nn.TransformerEncoderLayer(**LAYER, batch_first=True).eval()
    expected = 2 * (attention(x) - attention.out.bias) + attention.out.bias

    wb.Workbench(attention).replace("drop", "scale", 2)
    wb.Workbench(layer).replace("dropout1", "scale", 0)

    torch.testing.assert_close(attention(x), expected)
    with_gradients = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), with_gradients)


def test_a_mask_passes_through_a_users_own_sequential():
    model = wb.build(["seqlist", nn.Sequential(wb.build(("selfattention", 4, 2)))])
    x, mask = torch.randn(2, 3, 4), causal_mask(3)
    torch.testing.assert_close(model(x, mask), self_attention(model[0][0], x, mask))
