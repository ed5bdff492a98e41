"""The model in `tests/data/format_2.*`, which holds each tag that format 2 added.

The files name what is defined here, so none of it may be renamed.
"""

import logging
from types import MethodType

from torch import nn


class Counted(nn.Module):
    """Counts its calls, and starts again after pickling."""

    def __init__(self):
        super().__init__()
        self.calls, self.log = 0, logging.getLogger("counted")

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "calls"}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def scaled_by(factor):
    def forward(self, x):
        return factor * nn.functional.linear(x, self.weight, self.bias)

    return forward


def model():
    layer = nn.Linear(2, 2)
    nn.init.eye_(layer.weight)
    nn.init.ones_(layer.bias)
    layer.forward = MethodType(scaled_by(3), layer)
    return nn.Sequential(layer, Counted())
