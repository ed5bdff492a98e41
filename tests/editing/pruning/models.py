"""Models with spare units, data for them, and the error of a narrowed copy."""

import copy
import itertools
import signal

import torch
from torch import nn

import workbench as wb
from tests.support.models import Net


def features(count, size=6):
    """Inputs whose mean is not zero, so that a refit needs its intercept."""
    return torch.randn(count, size) + 0.5


def mlp(*widths, bias=True):
    sizes = zip((6, *widths), (*widths, 3), strict=True)
    return nn.Sequential(*[m for pair in sizes for m in (nn.Linear(*pair, bias), nn.ReLU())][:-1])


def with_twins(layer, dim=0):
    """The second half of the layer's units become multiples of the first, also after a ReLU."""
    with torch.no_grad():
        for tensor in layer.parameters():
            first, second = tensor.chunk(2, dim if tensor.ndim > 1 else 0)
            second.copy_(1.5 * first)
    return layer


def sentences(count, length=10, pad=0):
    """Sequences of 3 to 8 tokens, padded to `length` with `pad`."""
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(1, 50, (count, 8), generator=generator)
    mask = torch.arange(length) < torch.randint(3, 9, (count, 1), generator=generator)
    ids = nn.functional.pad(ids, (0, length - 8)).where(mask, pad)
    return {"input_ids": ids, "attention_mask": mask.long()}


def predict(model, x):
    with torch.no_grad():
        if not isinstance(x, dict):
            return model.eval()(x)
        output = model.eval()(**x)[0]
    return output[x["attention_mask"].bool()] if output.ndim == 3 else output


def error(model, reference, x):
    expected = predict(reference, x)
    return float((predict(model, x) - expected).norm() / expected.norm())


def errors(model, data, x, edit):
    """The errors on `x` after an edit without data, and after the same edit with it."""
    found = []
    for given in (None, data):
        bench = wb.Workbench(copy.deepcopy(model), x, data=given)
        edit(bench)
        found.append(error(bench.model, model, x))
    return found


def counted(model, interrupt_at=None):
    """The model in a wrapper, and a function that gives the passes since it was last called."""
    numbers, last = (n for n in itertools.count()), 0  # Isolation cannot rewind a generator.

    def forward(m, x):
        if next(numbers) == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return m.a(x)

    def passes():
        nonlocal last
        first, last = last, next(numbers) + 1
        return last - first - 1

    return Net(forward, a=model), passes


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())
