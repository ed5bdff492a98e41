import functools
from collections import defaultdict

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.support.handwritten import Net
from tests.support.models import Block, Tied, cnn, images


def test_shapes_and_totals_agree_with_torch():
    model, x = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32)
    shapes = wb.shapes(model, x)

    seen = {}
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda _, args, out, path=path: (
                seen.setdefault(path, (args[0].shape, out.shape)) and None
            )
        )
    with FlopCounterMode(display=False) as counter:
        model(x)

    assert {path: (row.input, row.output) for path, row in shapes.iterrows()} == seen
    assert shapes.at["", "parameters"] == sum(p.numel() for p in model.parameters())
    assert shapes.at["", "flops"] == counter.get_total_flops()
    assert shapes.at["conv1", "memory"] == 2 * 64 * 16 * 16 * 4
    assert shapes.problem.isna().all()


def test_a_table_has_shapes_too():
    assert wb.shapes(wb.table(cnn(), state=False), images().numpy()).at["head", "output"] == (5, 10)


def test_a_mismatch_is_marked_on_the_first_row_that_fails_with_both_shapes():
    bench = wb.Workbench(cnn(), images())
    bench.set("features.0", padding=1, follow=False)

    assert list(bench.problems.index) == ["head"]
    assert bench.problems.at["head", "problem"] == (
        'It expects 5×144 (in_features=144), but row "flatten" gives it 5×256. '
        "To match them, set in_features=256."
    )
    assert bench.shapes.at["flatten", "output"] == (5, 256)
    assert bench.shapes.at["head", "output"] is None


def test_a_mismatch_inside_a_forward_is_marked_on_its_row():
    bench = wb.Workbench(nn.Sequential(Block()), torch.ones(3, 4))
    bench.set("0.inner", out_features=5, follow=False)
    assert "mul of 4 and 3×5" in bench.problems.at["0", "problem"]


def test_several_inputs_and_outputs():
    x = torch.ones(5, 2, 4)
    assert wb.shapes(nn.LSTM(4, 3), x).at["", "output"] == ((5, 2, 3), (1, 2, 3), (1, 2, 3))
    attention = nn.MultiheadAttention(4, 2)
    for example in [(x, x, x), {"query": x, "key": x, "value": x}]:
        shapes = wb.shapes(attention, example)
        assert shapes.at["", "input"] == ((5, 2, 4),) * 3
        assert shapes.at["out_proj", "output"] is None


def test_attention_costs_the_same_in_either_mode():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.ones(2, 5, 8)
    expected = 2 * 10 * 8 * 8 * 4 + 2 * 2 * 10 * 5 * 8
    assert wb.shapes(layer, x).at["self_attn", "flops"] == expected
    assert wb.shapes(layer.eval(), x).at["self_attn", "flops"] == expected


def test_each_appearance_of_a_shared_module_has_its_own_shape():
    act = nn.ReLU()
    shapes = wb.shapes(nn.Sequential(nn.Linear(2, 3), act, nn.Linear(3, 4), act), torch.ones(1, 2))
    assert list(shapes.output[["1", "3"]]) == [(1, 3), (1, 4)]


def test_tied_weights_count_once():
    assert wb.shapes(Tied(), torch.ones(1, 2).long()).at["", "parameters"] == 28


def test_a_batch_of_one_and_a_meta_model():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).to("meta")
    assert wb.shapes(model, torch.ones(1, 2)).at["", "output"] == (1, 3)


def test_a_size_is_no_example():
    with pytest.raises(wb.TableError, match=r"torch\.randn"):
        wb.shapes(cnn(), (5, 1, 8, 8))


def test_nothing_is_computed():
    model = torchvision.models.resnet18()
    huge = torch.ones(1).expand(100_000, 3, 2048, 2048)  # Five terabytes, if it were real.
    shapes = wb.shapes(model, huge)
    assert shapes.at["conv1", "memory"] == 100_000 * 64 * 1024 * 1024 * 4
    assert "note" not in shapes.attrs


def test_a_forward_that_depends_on_its_data_gets_a_real_pass_and_says_so():
    model = nn.Sequential(Net(lambda m, x: m.a(x[x[:, 0] > 0]), a=nn.Linear(2, 3)))
    shapes = wb.shapes(model, torch.tensor([[1.0, 0], [-1, 0], [2, 0]]))
    assert (shapes.at["", "output"], shapes.at["", "flops"]) == ((2, 3), 24)
    assert shapes.attrs["note"] == 'Shapes come from a real pass, as row "0" depends on its data.'


def test_a_forward_that_catches_errors_is_not_misled_by_fake_tensors():
    def forward(m, x):
        try:
            return x[: int(x.sum())]
        except Exception:
            return x

    assert wb.shapes(Net(forward), torch.tensor([1.0, 1, 0])).at["", "output"] == (2,)


def test_masks_and_cached_constants_are_real_and_fit_for_training():
    @functools.cache
    def positions(length):
        return torch.arange(length).float()

    def forward(m, x, mask):
        padded = torch.zeros(len(x), 3)
        padded[:, :2] = x
        return m.a(padded[:, : int(mask.sum())]) * positions(3)

    model, example = Net(forward, a=nn.Linear(2, 3)), (torch.ones(4, 2), torch.tensor([1, 1, 0]))
    shapes = wb.shapes(model, example)
    assert (shapes.at["", "output"], shapes.attrs) == ((4, 3), {})
    model(*example).sum().backward()
    assert model.a.bias.grad.tolist() == [0, 4, 8]


def test_a_constant_that_a_fake_tensor_was_written_into_is_no_longer_known():
    def forward(m, x):
        flags = torch.zeros(2)
        flags[0] = x.sum()
        return x[: int(flags.sum())]

    assert wb.shapes(Net(forward), torch.ones(3)).at["", "output"] == (3,)


def test_a_forward_that_replaces_its_weights_data_leaves_the_model_as_it_was():
    def forward(m, x):
        m.a.weight.data = torch.zeros(3, 2)
        return m.a(x)

    model = Net(forward, a=nn.Linear(2, 3))
    assert wb.shapes(model, torch.ones(1, 2)).at["", "output"] == (1, 3)
    assert model.a.weight.all()


def test_hooks_collect_no_fake_tensors():
    model, seen, last = cnn(), defaultdict(list), None

    def collect(module, args, output):
        nonlocal last
        last = output
        seen["features"].append(output)

    model.features.register_forward_hook(collect)
    model.head.register_forward_hook(lambda module, args, output: output[:, :3])
    assert wb.shapes(model, images()).at["", "output"] == (5, 3)
    assert (seen, last) == ({}, None)


def test_recurrent_layers_cost_what_their_steps_cost():
    shapes = wb.shapes(nn.LSTM(4, 3, bidirectional=True), torch.ones(1000, 2, 4))
    assert shapes.at["", "flops"] == 2 * 1000 * 2 * 2 * (4 * 3) * (4 + 3)


@pytest.mark.parametrize(
    ("model", "example", "cause"),
    [
        (nn.Embedding(3, 2), torch.tensor([3]), "out of range"),
        (nn.Linear(2, 2), torch.ones(1, 2).long(), "dtype"),
    ],
)
def test_faults_that_shapes_alone_would_miss(model, example, cause):
    assert cause in wb.shapes(model, example).at["", "problem"]


def test_branches_that_do_not_add_up_name_the_row_to_change():
    model = torchvision.models.resnet18()
    bench = wb.Workbench(model, torch.ones(1, 3, 32, 32))
    bench.set("layer1.1.conv2", out_channels=80, follow=False)
    bench.set("layer1.1.bn2", num_features=80)
    assert bench.problems.at["layer1.1", "problem"].endswith(
        'To match them, set out_channels=64 on row "layer1.1.conv2".'
    )
    bench.set("layer1.1.conv2", out_channels=64)
    assert bench.problems.empty


def test_a_new_row_takes_its_input_size_from_what_reaches_it():
    model = cnn()
    bench = wb.Workbench(model, images())
    bench.insert("conv2d", "out_channels=4, kernel_size=1", into="features")
    bench.insert("groupnorm", "2", into="features")
    bench.replace("head", "linear", "out_features=6")
    bench.insert([(0, "sequential"), (1, "layernorm"), (1, "lstm", "", "hidden_size=2")])

    assert (model.features[3].in_channels, model.features[4].num_channels) == (4, 4)
    assert (model.head.in_features, model[3][0].normalized_shape) == (144, (6,))
    assert model(images())[0].shape == (5, 2)
    for _ in range(4):
        bench.undo()
    assert repr(model) == repr(cnn())


def test_a_spec_may_leave_out_every_input_size_if_there_is_an_example():
    spec = [
        (0, "sequential"),
        (1, "flatten"),
        (1, "linear", "a", "out_features=3"),
        (1, "batchnorm1d"),
    ]
    assert wb.Workbench(spec, images()).model[2].num_features == 3
    with pytest.raises(wb.TableError, match="needs in_features"):
        wb.Workbench(spec)
