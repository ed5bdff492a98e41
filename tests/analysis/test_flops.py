"""FLOPs of the layers that torch's own counter passes over, against their float or padded twins."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn.utils.rnn import pack_padded_sequence

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def flops(model, example):
    shapes = wb.shapes(model, example)
    assert shapes["problem"].isna().all()
    return shapes.at["", "flops"]


@pytest.mark.parametrize("dynamic_int8", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_packed_batch_costs_what_its_sequences_cost_one_by_one(kind, dynamic_int8):
    model, lengths = nn.Sequential(kind(4, 6, 2, bidirectional=True)), [5, 3, 2]
    expected = sum(flops(model, torch.ones(length, 1, 4)) for length in lengths)
    model = quantization.quantize_dynamic(model) if dynamic_int8 else model
    assert flops(model, pack_padded_sequence(torch.ones(5, 3, 4), lengths)) == expected > 0


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_dynamic_quantisation_keeps_the_count(kind, dtype):
    model = nn.Sequential(kind(4, 6))
    x = torch.ones((3, 4) if "Cell" in kind.__name__ else (5, 3, 4))
    assert flops(quantization.quantize_dynamic(model, dtype=dtype), x) == flops(model, x) > 0


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Linear", (4, 6), (2, 3, 4)),
        ("Conv1d", (4, 6, 3), (2, 4, 9)),
        ("Conv2d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 9, 9)),
        ("ConvTranspose2d", (4, 6, 3, 2), (2, 4, 5, 5)),
    ],
)
def test_static_quantisation_keeps_the_count(name, options, shape):
    model = nn.Sequential(
        quantized.Quantize(0.1, 0, torch.quint8), getattr(quantized, name)(*options)
    )
    x = torch.ones(shape)
    assert flops(model, x) == flops(getattr(nn, name)(*options), x) > 0


class Product(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(24, 16))

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.mark.parametrize(
    ("function", "shape", "products"),
    [
        (lambda x, w: w @ x, (16,), 24 * 16),
        (lambda x, w: w[0] @ x, (16,), 16),
        (lambda x, w: torch._int_mm(x.char(), w.char()), (32, 24), 32 * 24 * 16),
    ],
)
def test_products_of_vectors_and_of_integers(function, shape, products):
    assert flops(Product(function), torch.ones(shape)) == 2 * products


def test_a_bilinear_layer():
    example = torch.ones(7, 4), torch.ones(7, 5)
    assert flops(nn.Bilinear(4, 5, 3), example) == 2 * 7 * 3 * (4 * 5 + 5)
