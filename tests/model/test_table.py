"""Reading a model as a DataFrame, editing that with pandas, and building it."""

import io
import pickle

import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Tied, assert_same_state, cnn, images, mlp


def test_the_table_of_a_model():
    model = cnn()
    table = wb.table(model)

    assert list(table.columns) == ["depth", "module", "name", "options", "parms", "buffers"]
    assert list(table.index) == [path for path, _ in model.named_modules(remove_duplicate=False)]
    assert list(table.depth) == [0, 1, 2, 2, 2, 1, 1]
    assert list(table.name) == ["", "features", "0", "1", "2", "flatten", "head"]
    assert table.at["features.0", "options"] == {
        "in_channels": 1,
        "out_channels": 4,
        "kernel_size": 3,
    }
    assert table.at["head", "parms"]["weight"] is model.head.weight
    assert table.at["features.1", "buffers"]["running_var"] is model.features[1].running_var
    assert list(wb.table(model, state=False).columns) == ["depth", "module", "name", "options"]
    assert wb.table(model, defaults=True).at["features.0", "options"]["stride"] == 1


def test_a_printed_table_shows_shapes_and_no_data():
    table = wb.table(cnn())
    for text in (
        table.to_string(),
        table.to_html(),
        table.to_csv(),
        repr(table.parms),
        repr(table.loc["features.0"]),
    ):
        assert "weight 4×1×3×3" in text
        assert "tensor(" not in text


def test_build_copies_the_tensors_and_draws_no_random_numbers():
    model = cnn()
    state = torch.get_rng_state()

    built = wb.build(wb.table(model))

    assert torch.equal(state, torch.get_rng_state())
    assert_same_state(built, model)
    assert built.head.weight.data_ptr() != model.head.weight.data_ptr()
    assert wb.table(built).equals(wb.table(model))
    assert torch.equal(built(images()), model(images()))


def test_changing_the_module_cell_leaves_the_old_options_and_tensors_behind():
    model = cnn()
    table = wb.table(model)
    table.loc[table.module == "relu", "module"] = "gelu"
    table.loc["features.1", "module"] = "identity"

    built = wb.build(table)

    assert [type(layer) for layer in built.features] == [nn.Conv2d, nn.Identity, nn.GELU]
    assert not built.features[1].state_dict()
    assert torch.equal(built.features[0].weight, model.features[0].weight)


def test_drop_and_concat_keep_the_weights_of_other_rows():
    model, x = mlp(), torch.randn(3, 4)
    table = wb.table(model)
    new = pd.DataFrame([{"depth": 1, "module": "LeakyReLU", "options": "0.2"}])

    dropped = wb.build(table.drop(["2", "3"]))
    spliced = wb.build(pd.concat([table.iloc[:2], new, table.iloc[2:]], ignore_index=True))

    assert torch.equal(dropped(x), nn.Sequential(model[0], model[1], model[4])(x))
    assert torch.equal(spliced(x), nn.Sequential(model[0], nn.LeakyReLU(0.2), *model[1:])(x))


def test_a_repeated_row_is_a_copy_and_not_a_tie():
    table = wb.table(mlp())
    built = wb.build(table.loc[["", "0", "2", "2", "4"]])
    assert torch.equal(built[1].weight, built[2].weight)
    assert built[1].weight is not built[2].weight


def test_a_table_typed_by_hand():
    table = pd.DataFrame(
        {
            " Depth": [0.0, 1, None, "1", 1],
            "MODULE": ["Sequential", "linear", None, " relu ", "linear"],
            "name": [None, "01", None, "NA", None],
            "options": [None, "4, 3", None, "", {"in": 3, "out": 2}],
            "comment": "mine",
        }
    )
    built = wb.build(table)
    assert list(built._modules) == ["01", "NA", "2"]
    assert built(torch.ones(1, 4)).shape == (1, 2)


def test_a_definition_comes_back_from_pandas_csv():
    model = mlp().eval()
    built = wb.build(pd.read_csv(io.StringIO(wb.table(model).to_csv())))
    assert repr(built) == repr(model)
    assert not built.training


def test_a_table_can_be_pickled():
    model = cnn()
    assert_same_state(wb.build(pickle.loads(pickle.dumps(wb.table(model)))), model)


def test_misfits_are_refused_or_resized():
    model = mlp()
    table = wb.table(model)
    table.at["4", "options"] = {"in_features": 6, "out_features": 5}

    with pytest.raises(wb.TableError, match=r'"4": Its weight is 2×6, but .* 5×6.*strict=False'):
        wb.build(table)
    resized = wb.build(table, strict=False)
    table.at["4", "parms"] = None
    fresh = wb.build(table)

    assert torch.equal(resized[4].weight[:2], model[4].weight)
    assert resized[4].weight.shape == fresh[4].weight.shape == (5, 6)
    assert torch.equal(fresh[0].weight, model[0].weight)
    assert model[4].out_features == 2


def test_tensors_come_and_go_with_their_options():
    lstm = nn.LSTM(3, 4, 2)
    table = wb.table(lstm)
    table.at["", "options"].update(num_layers=1, bias=False)
    built = wb.build(table)
    assert list(built.state_dict()) == ["weight_ih_l0", "weight_hh_l0"]
    assert torch.equal(built.weight_ih_l0, lstm.weight_ih_l0)


@pytest.mark.parametrize(
    ("parms", "message"),
    [
        ({"weight": torch.ones(3, 4)}, "lack 'bias'"),
        ({"weight": torch.ones(3, 4, dtype=torch.int64), "bias": torch.ones(3)}, "torch.int64"),
        ({"weight": [1, 2]}, "dict of tensors"),
    ],
)
def test_bad_tensors_are_refused(parms, message):
    with pytest.raises(wb.TableError, match=message):
        wb.build([(0, "linear", "", "4, 3", parms)])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], "no rows"),
        (nn.ReLU(), "a module already"),
        ({"depth": 0}, "not dict"),
        (pd.DataFrame({"module": ["relu"]}), "no column 'depth'"),
        (
            pd.DataFrame({"depth": [0], "module": ["drop"], "option": ["0.1"]}),
            "did you mean 'options'",
        ),
        ([(1, "relu")], "depth must be 0"),
        ([(0, "relu"), (0, "relu")], "position 1: Only the first row"),
        ([(0, "sequential"), (2, "relu")], "position 1: Its depth is 2"),
        ([(0, "sequential"), (1.5, "relu")], "whole number"),
        ([(0, "sequential"), (1, None)], "module must be text"),
        ([(0, "sequential"), (1, "relu", "a"), (2, "relu")], '"a": relu cannot hold'),
        (
            [(0, "sequential"), (1, "relu", "a"), (1, "relu", "a")],
            "2 of its children are named 'a'",
        ),
        ([(0, "sequential"), (1, "relu", "a.b")], "dot"),
        ([(0, "linear", {"in_features": 3})], "Options go in the next cell"),
        ([(0, "sequential"), (1, "shared", "", "path='9'")], "no earlier row"),
        ([(0, "sequential"), (1, "shared", "", "path=''")], "holds it"),
        ([(0, "relu", "", "@frozn=[]")], "did you mean '@frozen'"),
    ],
)
def test_bad_tables_say_why(spec, message):
    with pytest.raises(wb.TableError, match=message):
        wb.build(spec)


@pytest.mark.parametrize("state", [True, False])
def test_shared_modules_and_tied_weights(state):
    layer = nn.Linear(4, 4)
    table = wb.table(nn.Sequential(layer, nn.ReLU(), layer), state=state)
    assert table.loc["2", ["module", "options"]].tolist() == ["shared", {"path": "0"}]

    shared, tied = wb.build(table), wb.build(wb.table(Tied(), state=state))

    assert shared[0] is shared[2] is not layer
    assert tied.head.weight is tied.embed.weight


def test_modes_frozen_parameters_and_added_things_are_kept():
    model = cnn()
    model.features[1].eval()
    model.head.bias.requires_grad_(False)
    model.head.note = ["mine"]
    model.head.register_buffer("seen", torch.ones(2), persistent=False)
    model.head.adapter = nn.Linear(2, 2)

    built = wb.build(wb.table(model))

    assert [m.training for m in built.modules()] == [m.training for m in model.modules()]
    assert [p.requires_grad for p in built.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert built.head.note == ["mine"]
    assert built.head.note is not model.head.note
    assert torch.equal(built.head.seen, torch.ones(2))
    assert_same_state(built, model)


def test_new_rows_take_the_dtype_of_their_neighbours():
    table = wb.table(mlp().double())
    table.loc["new"] = {"depth": 1, "module": "linear", "options": "2, 2"}
    assert wb.build(table)(torch.ones(1, 4).double()).dtype == torch.float64


def test_device_and_dtype_leave_integer_buffers_whole():
    built = wb.build(wb.table(cnn()), device="meta", dtype=torch.float16)
    assert {(p.device.type, p.dtype) for p in built.parameters()} == {("meta", torch.float16)}
    assert built.features[1].num_batches_tracked.dtype == torch.int64
