"""The verbs, and undo."""

import copy

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import workbench as wb
from tests.support.models import Block, Tied, assert_same_state, cnn, fingerprint, images, mlp

EDITS = {
    "set": lambda b: b.set("features.0", out_channels=6, kernel_size=5),
    "set a norm": lambda b: b.set("features.1", affine=False, track_running_stats=False),
    "freeze": lambda b: b.set("head", **{"@frozen": ["weight"]}),
    "replace": lambda b: b.replace("features.2", "gelu"),
    "replace a subtree": lambda b: b.replace("features", "identity"),
    "replace the root": lambda b: b.replace("", "moduledict"),
    "insert": lambda b: b.insert("drop", "0.1", before="features.1"),
    "duplicate": lambda b: b.duplicate("features"),
    "remove": lambda b: b.remove("features.1"),
    "move": lambda b: b.move("features.0", after="flatten"),
    "rename": lambda b: b.rename("head", "fc"),
    "rename the root": lambda b: b.rename("", "net"),
    "assign": lambda b: setattr(b, "table", b.table.drop("features.1")),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_undo_and_redo_restore_the_very_same_objects(edit):
    model = cnn()
    bench = wb.Workbench(model)
    before = fingerprint(model)

    edit(bench)
    after = fingerprint(bench.model)
    assert after != before

    bench.undo()
    assert bench.model is model
    assert fingerprint(model) == before
    bench.redo()
    assert fingerprint(bench.model) == after


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda b: b.set("features.0", kernal_size=3), "did you mean 'kernel_size'"),
        (lambda b: b.set("features.0", groups=3), "divisible"),
        (lambda b: b.set("haed", bias=False), "did you mean 'head'"),
        (lambda b: b.replace("head", "linear"), "needs in_features, out_features"),
        (lambda b: b.insert("relu", into="head"), "cannot hold"),
        (lambda b: b.insert("relu", name="head"), "already named"),
        (lambda b: b.insert("relu", before=""), "beside"),
        (lambda b: b.insert("relu", before="head", after="head"), "only one"),
        (lambda b: b.remove(""), "cannot be removed"),
        (lambda b: b.move("features", into="features"), "into itself"),
        (lambda b: b.move("features"), "Say where"),
        (lambda b: b.rename("features.0", "1"), "already named"),
        (lambda b: b.to("nowhere"), "Cannot use the device"),
        (lambda b: b.to("meta"), "holds no values"),
        (
            lambda b: setattr(b, "table", b.table.drop("features.1").replace("linear", "lnear")),
            "lnear",
        ),
    ],
)
def test_a_refused_edit_changes_nothing(edit, message):
    bench = wb.Workbench(cnn())
    before = fingerprint(bench.model)
    with pytest.raises(wb.TableError, match=message):
        edit(bench)
    assert fingerprint(bench.model) == before
    assert "nothing to undo" in repr(bench.undo())


def test_an_option_changes_in_place_and_keeps_weights_hooks_and_optimiser():
    model, x = cnn().eval(), images()
    conv, calls = model.features[0], []
    conv.register_forward_hook(lambda *_: calls.append(1))
    parameters = list(model.parameters())

    report = wb.Workbench(model).set("features.0", stride=2, padding=1)

    assert model.features[0] is conv
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(conv(x), torch.conv2d(x, conv.weight, conv.bias, 2, 1))
    assert (calls, conv.training, report.resized, report.fresh) == ([1], False, (), ())


def test_a_resized_row_keeps_what_overlaps():
    model, x = cnn(), images()
    expected = model.features[0](x)

    report = wb.Workbench(model).set("features.0", out_channels=6, kernel_size=5, padding=1)

    torch.testing.assert_close(model.features[0](x)[:, :4], expected)
    assert model.features[0].weight[4:].abs().min() > 0
    assert report.resized == ("features.0.weight", "features.0.bias")


def test_a_recurrent_layer_runs_after_an_edit_and_its_undo():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected = lstm(x)[0]
    bench = wb.Workbench(lstm)

    bench.set("", num_layers=2, bidirectional=True)
    reference = nn.LSTM(3, 4, 2, bidirectional=True)
    reference.load_state_dict(lstm.state_dict())

    assert_same_state(lstm, reference)
    assert torch.equal(lstm(x)[0], reference(x)[0])
    bench.undo()
    assert torch.equal(lstm(x)[0], expected)


def test_each_gate_keeps_its_own_units():
    lstm = nn.LSTM(3, 6)
    gates = lstm.weight_hh_l0.view(4, 6, 6)
    wb.Workbench(lstm).set("", hidden_size=8)
    assert torch.equal(lstm.weight_hh_l0.view(4, 8, 8)[:, :6, :6], gates)


def test_positions_are_renumbered_as_torch_does():
    model = mlp()
    reference = copy.deepcopy(model)
    bench = wb.Workbench(model)

    bench.remove("1")
    bench.insert(nn.Dropout, {"p": 0.1}, after="2")
    bench.move("0", into="")
    del reference[1]
    reference.insert(3, nn.Dropout(0.1))
    reference.append(reference.pop(0))

    assert repr(model) == repr(reference)
    assert_same_state(model, reference)


def test_a_duplicate_has_equal_weights_of_its_own():
    model = nn.ModuleDict({"block": Block()})
    wb.Workbench(model).duplicate("block")
    assert_same_state(model["block_2"], model["block"])
    assert not {*map(id, model["block_2"].parameters())} & {*map(id, model["block"].parameters())}


def test_new_rows_take_the_models_mode_and_dtype():
    bench = wb.Workbench(mlp().double().eval(), torch.ones(3, 4))
    bench.insert("batchnorm1d", 2)
    bench.insert(Block(2))
    bench.insert(Block, "2")
    assert not any(module.training for module in bench.model.modules())
    assert {parameter.dtype for parameter in bench.model.parameters()} == {torch.float64}
    assert bench.problems.empty


def test_edits_under_a_foreign_row():
    model, x = Block(), torch.randn(3, 4)
    bench = wb.Workbench(model, x)

    bench.set("", scale=2.0)
    bench.replace("act", "tanh")

    assert torch.equal(model(x), torch.tanh(x + 2.0 * model.gain * torch.tanh(model.inner(x))))
    with pytest.raises(wb.TableError, match="Block has no option 'scael'; did you mean 'scale'"):
        bench.set("", scael=1)


def test_shared_rows_stay_shared():
    act = nn.PReLU()
    model = nn.Sequential(nn.Linear(2, 2), act, nn.Linear(2, 2), act)
    bench = wb.Workbench(model)

    bench.duplicate("1")
    assert model[1] is model[4] is act is not model[2]
    bench.replace("1", "gelu")
    assert model[1] is model[4] is not act
    bench.remove("1")
    assert list(bench.table.module) == ["sequential", "linear", "prelu", "linear", "gelu"]


def test_a_tie_survives_other_edits_and_its_end_is_reported():
    model = Tied()
    bench = wb.Workbench(model)
    bench.set("head", bias=True)
    bench.set("embed", padding_idx=0)
    assert model.head.weight is model.embed.weight
    assert bench.set("embed", num_embeddings=9).untied == ("head.weight",)


def test_a_pruned_row_keeps_its_mask():
    conv, x = prune.l1_unstructured(nn.Conv2d(1, 2, 3), "weight", 0.5), images()
    bench = wb.Workbench(conv)
    bench.set("", stride=2)
    assert torch.equal(conv(x), torch.conv2d(x, conv.weight_orig * conv.weight_mask, conv.bias, 2))
    with pytest.raises(wb.TableError, match="pruning"):
        bench.set("", out_channels=3)


def test_an_assigned_table_is_one_edit_that_keeps_untouched_modules():
    model = cnn()
    bench = wb.Workbench(model)
    conv, weight, before = model.features[0], model.head.weight, fingerprint(model)
    table = bench.table.drop("features.1")
    table.loc["features.2", "module"] = "silu"
    table.loc["head", "name"] = "fc"

    bench.table = pd.concat(
        [table, pd.DataFrame({"depth": [1], "module": ["softmax"], "options": ["1"]})]
    )

    assert list(bench.table.module) == [
        "sequential",
        "sequential",
        "conv2d",
        "silu",
        "flatten",
        "linear",
        "softmax",
    ]
    assert model.features[0] is conv
    assert model.fc.weight is weight
    bench.undo()
    assert fingerprint(model) == before


def test_an_assigned_definition_keeps_the_weights_of_rows_at_the_same_path():
    model = mlp()
    weight = model[0].weight
    wb.Workbench(model).table = [(0, "sequential"), (1, "linear", "", "4, 6"), (1, "gelu")]
    assert model[0].weight is weight
    assert len(model) == 2


def test_assigning_the_same_table_is_no_edit():
    bench = wb.Workbench(nn.Sequential(Block(), Tied(), nn.LSTM(2, 2), cnn().eval()))
    bench.table = bench.table
    bench.table = wb.table(bench.model, state=False)
    assert "nothing to undo" in repr(bench.undo())


def test_undo_after_training_and_conversion_gives_a_model_that_runs():
    model = cnn()
    bench = wb.Workbench(model)
    bench.remove("features.1")
    bench.set("features.0", kernel_size=1)
    model.double().eval()
    with torch.no_grad():
        model.head.weight.fill_(0.5)

    bench.undo()
    bench.undo()

    assert model(images().double()).shape == (5, 10)
    assert not any(module.training for module in model.modules())
    assert (model.head.weight == 0.5).all()


def test_undo_does_not_overwrite_what_other_code_did():
    model = mlp()
    bench = wb.Workbench(model)
    bench.remove("4")
    model.append(nn.Linear(6, 9))
    with pytest.raises(wb.TableError, match="Other code"):
        bench.undo()
    assert bench.table.at["4", "options"]["out_features"] == 9


def test_undo_waits_until_another_benchs_resize_of_the_same_layer_is_undone():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 6), nn.Linear(6, 3))
    x = torch.randn(2, 4)
    expected = model(x)
    first, second = wb.Workbench(model, x), wb.Workbench(model, x)
    first.set("0", out_features=12)
    second.set("1", out_features=9)

    with pytest.raises(wb.TableError, match="another bench"):
        first.undo()
    assert model[1].weight.shape == (9, 12)

    second.undo()
    first.undo()
    assert torch.equal(model(x), expected)


def test_a_compiled_model_is_edited_through_its_wrapper():
    compiled = torch.compile(mlp(), backend="eager")
    bench = wb.Workbench(compiled, torch.ones(1, 4))
    bench.set("4", out_features=3)
    assert bench.model is compiled
    assert compiled(torch.ones(1, 4)).shape == bench.shapes.at["", "output"] == (1, 3)


@settings(max_examples=30)
@given(st.data())
def test_random_edits_match_their_table_and_undo_to_the_start(data):
    model = nn.Sequential(cnn(), Block(), mlp().eval())
    model.append(model[2][0])
    bench = wb.Workbench(model)
    start = fingerprint(model)
    for _ in range(6):
        paths = st.sampled_from(list(bench.table.index))
        path, other = data.draw(paths), data.draw(paths)
        where = {data.draw(st.sampled_from(["before", "after", "into"])): other}
        verb, args, named = data.draw(
            st.sampled_from(
                [
                    (bench.remove, [path], {}),
                    (bench.duplicate, [path], {}),
                    (bench.move, [path], where),
                    (bench.insert, ["linear", "2, 3"], where),
                    (bench.replace, [path, "sequential"], {}),
                    (bench.replace, [path, "prelu"], {}),
                    (bench.rename, [path, "renamed"], {}),
                    (bench.set, [path], {"bias": False}),
                    (bench.set, [path], {"out_features": 5}),
                ]
            )
        )
        before = fingerprint(bench.model)
        try:
            verb(*args, **named)
        except wb.TableError:
            assert fingerprint(bench.model) == before
        assert_same_state(wb.build(bench.table), bench.model)
    for _ in range(6):
        bench.undo()
    assert fingerprint(bench.model) == start
