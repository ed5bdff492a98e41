"""Torch's mathematical functions as layers."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register


class Unary(Layer):
    """Applies the class's `function` to each element."""

    function: ClassVar[Callable[[Tensor], Tensor]]

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(x)


class Abs(Unary):
    """The absolute value of each element."""

    function = torch.abs


class Cos(Unary):
    """The cosine of each element."""

    function = torch.cos


class Exp(Unary):
    """e to the power of each element."""

    function = torch.exp


class Exp2(Unary):
    """Two to the power of each element."""

    function = torch.exp2


class Log(Unary):
    """The natural logarithm of each element."""

    function = torch.log


class Log10(Unary):
    """The base-10 logarithm of each element."""

    function = torch.log10


class Log2(Unary):
    """The base-2 logarithm of each element."""

    function = torch.log2


class Neg(Unary):
    """The negative of each element."""

    function = torch.neg


class Reciprocal(Unary):
    """One divided by each element."""

    function = torch.reciprocal


class Sin(Unary):
    """The sine of each element."""

    function = torch.sin


class Sqrt(Unary):
    """The square root of each element."""

    function = torch.sqrt


class Tan(Unary):
    """The tangent of each element."""

    function = torch.tan


class Exp10(Layer):
    """Ten to the power of the input."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.pow(10.0, x)


class Scale(Layer):
    """Multiplies by `alpha`."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return x * self.alpha


class Pow(Layer):
    """Raises each element to the power `exponent`."""

    def __init__(self, exponent: float) -> None:
        super().__init__()
        self.exponent = exponent

    def forward(self, x: Tensor) -> Tensor:
        return x.pow(self.exponent)


class LogSumExp(Layer):
    """`log(sum(exp(x)))` along `dim`, computed without overflow."""

    def __init__(self, dim: int | tuple[int, ...], keepdim: bool = False) -> None:
        super().__init__()
        self.dim, self.keepdim = dim, keepdim

    def forward(self, x: Tensor) -> Tensor:
        return x.logsumexp(self.dim, self.keepdim)


for cls in Unary.__subclasses__():
    name = cls.__name__.lower()
    register(name, cls, "elementwise", equivalent=f"torch.{name}")
register("exp10", Exp10, "elementwise")
register("scale", Scale, "elementwise", example={"alpha": 2.0})
register("pow", Pow, "elementwise", equivalent="torch.pow", example={"exponent": 2.0})
register("logsumexp", LogSumExp, "elementwise", equivalent="torch.logsumexp", example={"dim": 1})
