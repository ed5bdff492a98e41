"""A seeded sample of width edits on the zoo, which a test and a benchmark share."""

import random

import torch
from torch import nn

from tests.support.zoo import ZOO

EDITS = 200
ARCHITECTURES = [name for name in ZOO if name not in ("hooked", "pretrained")]


def width_option(module):
    if isinstance(module, nn.modules.conv._ConvNd):
        return "out_channels"
    # The last is transformers' Conv1D, which is a linear layer.
    return "out_features" if isinstance(module, nn.Linear) else "nf" * hasattr(module, "nf")


def sampled_models(zoo=ZOO, seed=0):
    """Each architecture's name, model, inputs and edits: `(path, option, width)`."""
    chance = random.Random(seed)
    for number, name in enumerate(ARCHITECTURES):
        torch.manual_seed(seed)
        model, inputs, _ = zoo[name]()
        rows = [(path, module) for path, module in model.named_modules() if width_option(module)]
        edits = []
        for _ in range(number, EDITS, len(ARCHITECTURES)):
            path, module = chance.choice(rows)
            width = getattr(module, width_option(module))
            step = chance.choice([-8, 8]) if width > 8 else 8
            edits.append((path, width_option(module), width + step))
        yield name, model.eval(), inputs, edits
