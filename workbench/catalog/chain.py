"""The base classes of containers, and how they pass extra inputs to their children."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

MAX_INPUTS = 8


class AnyNames(nn.Module):
    """Lets a child be named `train` or `eval`. Such a child is no attribute, only an item."""

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name and "." not in name and hasattr(self, name):
            self._modules[name] = module
        else:
            super().add_module(name, module)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


class Container(AnyNames):
    """A container whose children can be looked up by position or by name."""

    def parts(self) -> list[nn.Module]:
        """Unlike `children()`, this lists a shared child as often as it appears."""
        return [child for child in self._modules.values() if child is not None]

    def __getitem__(self, key: int | str) -> nn.Module:
        child = self._modules[key] if isinstance(key, str) else self.parts()[key]
        assert child is not None
        return child


class Chain(AnyNames, nn.Sequential):
    """A sequential whose first child gets all the inputs."""

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if not len(self):
            raise RuntimeError("An empty chain cannot run.")
        first, *rest = self
        x = first(*inputs, **named)
        for module in rest:
            x = module(x)
        return x

    def _get_name(self) -> str:
        return "Sequential" if type(self) is Chain else type(self).__name__


def run(part: nn.Module | None, x: Any, *extras: Any) -> Any:
    """`part` on `x`, with as many of `extras` as it takes. An absent or empty part is identity."""
    if part is None or (isinstance(part, Chain) and not len(part)):
        return x
    extras = extras[: inputs_of(part) - 1] if extras else ()
    if extras and type(part) is nn.Sequential:  # Its own forward takes one input.
        return Chain.forward(part, x, *extras)  # type: ignore[arg-type]
    return part(x, *extras)


def inputs_of(module: nn.Module) -> int:
    """How many inputs a module can be given."""
    if isinstance(module, Chain) or type(module) is nn.Sequential:
        return inputs_of(module[0]) if len(module) else 1
    return int(vars(module).get("max_inputs", 0)) or inputs_of_class(type(module))


def inputs_of_class(cls: type[nn.Module]) -> int:
    # A transposed convolution's second argument is a size, and a list has no forward at all.
    transposed = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
    if issubclass(cls, transposed) or cls.forward is nn.Module.forward:
        return 1
    return _positional_count(cls.forward)


@cache
def _positional_count(forward: Callable[..., Any]) -> int:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return MAX_INPUTS
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
