"""Every registered kind, against plain PyTorch and against ktorch's catalogue."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import assert_same_state
from workbench.catalog.registry import KINDS
from workbench.engine.nested import tensors_in

KTORCH = json.loads((Path(__file__).parent / "data" / "ktorch_kinds.json").read_text())
LAYERS = [name for name, kind in KINDS.items() if not kind.container]


def example_input(kind):
    return (torch.rand(kind.input_shape) * 4 - 2 * kind.input_dtype.is_floating_point).to(
        kind.input_dtype
    )


@pytest.mark.parametrize("name", LAYERS)
def test_a_kind_builds_what_torch_builds(name):
    kind = KINDS[name]
    torch.manual_seed(3)
    reference = kind.cls(**kind.example)
    torch.manual_seed(3)

    built = wb.build([(0, name, "", dict(kind.example))])

    assert type(built) is kind.cls
    assert repr(built) == repr(reference)
    assert_same_state(built, reference)


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_round_trip_keeps_options_and_outputs(name, defaults):
    kind = KINDS[name]
    original, x = kind.cls(**kind.example).eval(), example_input(kind)

    rebuilt = wb.build(wb.table(original, defaults=defaults))

    assert wb.table(rebuilt).at["", "options"] == {**kind.example, "@training": False}
    torch.testing.assert_close(rebuilt(x), original(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in LAYERS if name in KTORCH])
def test_ktorch_names_and_keys_mean_the_same(name):
    facts = KTORCH[name]
    built = wb.build([(0, name, "", facts["example_ktorch"])]).eval()
    inputs = [torch.ones(i["shape"], dtype=getattr(torch, i["dtype"])) for i in facts["inputs"]]

    assert type(built) is pkgutil.resolve_name(facts["torch"])
    assert [list(t.shape) for t in tensors_in(built(*inputs))] == facts["outputs"]
    for option in facts["options"]:
        if option["torch"] in KINDS[name].options:
            assert KINDS[name].option_name(option["ktorch"]) == option["torch"]


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv2d(4, 6, (3, 5), (1, 2), 1, 1, 2, False, "reflect"),
        nn.Conv1d(2, 2, 3, padding="same"),
        nn.ConvTranspose2d(2, 4, 3, 2, 1, 1),
        nn.MaxPool2d(3, 1, ceil_mode=True),
        nn.AdaptiveAvgPool2d((None, 3)),
        nn.BatchNorm1d(3, momentum=None, affine=False),
        nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
        nn.LayerNorm((4, 4), bias=False),
        nn.LayerNorm(4, elementwise_affine=False),
        nn.Embedding(9, 3, padding_idx=-1, max_norm=1.0),
        nn.LSTM(3, 5, 2, batch_first=True, dropout=0.1, bidirectional=True, proj_size=2),
        nn.RNN(3, 5, 1, "relu", False),
        nn.Upsample(size=(4, 4), mode="bilinear", align_corners=True),
        nn.LeakyReLU(True),
        nn.ReLU(0.2),
    ],
    ids=repr,
)
def test_unusual_options_survive(module):
    rebuilt = wb.build(wb.table(module))
    assert repr(rebuilt) == repr(module)
    assert_same_state(rebuilt, module)


@pytest.mark.parametrize(
    "spelling", ["maxpool2d", "MaxPool2d", "MAXPOOL2D", "nn.MaxPool2d", "torch.nn.MaxPool2d"]
)
def test_torch_class_names_in_any_case(spelling):
    assert wb.table(wb.build([(0, spelling, "", "2")])).at["", "module"] == "maxpool2d"


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (
            "conv2d",
            "1, 2, kernal_size=3",
            "conv2d has no option 'kernal_size'; did you mean 'kernel_size'?",
        ),
        ("conv2D ", "1, 2", "conv2d needs kernel_size"),
        ("conv2d", "1, 2, (3, 3, 3)", "kernel_size takes one value or 2, not 3"),
        ("conv2d", "3, 4, 3, groups=2", "divisible by groups"),
        ("conv2d", "1, 2, 3, padding_mode=mirror", "'reflect'"),
        ("linear", "4, 3, bias='no'", "bias must be True or False, not 'no'"),
        ("linear", "4.5, 3", "in_features must be a whole number"),
        ("linear", "4, 3, in_features=4", "in_features twice"),
        ("linear", "-4, 3", "negative"),
        ("maxpool2d", "abc", "kernel_size must be a whole number"),
        ("tanh", "1", "takes none"),
        ("drop", "1.5", "between 0 and 1"),
        ("convv2d", "", "did you mean 'conv2d'?"),
    ],
)
def test_errors_name_the_row_and_the_cause(module, options, message):
    with pytest.raises(wb.TableError) as raised:
        wb.build([(0, "sequential"), (1, module, "bad", options)])
    assert str(raised.value).startswith('Row "bad": ')
    assert message in str(raised.value)


def test_the_catalogue_lists_kinds_and_options():
    assert wb.kinds().at["drop", "torch"] == "torch.nn.Dropout"
    options = wb.kinds("LSTM")
    assert list(options.index[options.required]) == ["input_size", "hidden_size"]
    assert options.at["num_layers", "default"] == 1
