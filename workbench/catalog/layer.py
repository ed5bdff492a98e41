"""The base of the layers that torch has only as functions, or not at all."""

import inspect

from torch import nn


class Layer(nn.Module):
    """Prints the constructor's arguments, which it keeps as attributes."""

    def extra_repr(self) -> str:
        names = inspect.signature(type(self)).parameters
        return ", ".join(f"{n}={vars(self)[n]!r}" for n in names if n in vars(self))
