import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.models import Block, Tied, cnn, images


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
