"""The hook that lets one layer drop heads although the model computes an input for all of them."""

from typing import Any

from torch import nn


class HeadSelection:
    """A forward pre-hook that takes a layer's own heads from one of its arguments.

    The argument, such as ALiBi's biases, has `count` heads along `dim`, which may be
    merged with the batch. The layer's buffer `kept_heads` has the numbers of its own.
    """

    def __init__(self, argument: int | str, dim: int, count: int) -> None:
        self.argument, self.dim, self.count = argument, dim, count

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        given, dim = {**dict(enumerate(args)), **kwargs}, self.dim
        if given.get(self.argument) is not None:
            by_head = given[self.argument].unflatten(dim, (-1, self.count))
            kept = by_head.index_select(dim + 1, layer.get_buffer("kept_heads"))
            given[self.argument] = kept.flatten(dim, dim + 1)
        return tuple(given.pop(at) for at in range(len(args))), given
