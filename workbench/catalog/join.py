"""Kinds that make one tensor of two."""

import torch
from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register


class Cat(Layer):
    """Concatenates two tensors along `dim`."""

    def __init__(self, dim: int = 0) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat((x, y), self.dim)


class Add(Layer):
    """`x + y`."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class Mul(Layer):
    """`x * y`, element by element."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y


class MatMul(Layer):
    """The matrix product `x @ y`."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y


_PAIR = [(4, 4), (4, 4)]

register("cat", Cat, "join", equivalent="torch.cat", example={"dim": 1}, inputs=_PAIR)
for cls in (Add, Mul, MatMul):
    name = cls.__name__.lower()
    register(name, cls, "join", equivalent=f"torch.{name}", inputs=_PAIR)
register("similar", nn.CosineSimilarity, "distance", inputs=_PAIR)
register("pairwise", nn.PairwiseDistance, "distance", inputs=_PAIR)
