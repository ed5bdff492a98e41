"""Computes what a size such as `num_heads` or `num_classes` should be, from a module's layers."""

from fractions import Fraction
from typing import NamedTuple

from torch import nn

from workbench import conventions
from workbench.rows.row import is_within

ATTENTION_SIZES = frozenset(
    conventions.HEAD_COUNTS
    + conventions.KEY_HEAD_COUNTS
    + conventions.QUERIES_PER_KEY
    + conventions.ALL_HEADS_SIZES
)
_END_SIZES = (conventions.INPUT_WIDTH, conventions.OUTPUT_WIDTH, conventions.CLASS_COUNT)


class SizedLayer(NamedTuple):
    """A layer that stores its input and output sizes, with its path below the measured module."""

    path: str
    module: nn.Module
    inputs: int
    outputs: int


def is_end_size(name: str) -> bool:
    """Whether an attribute of this name is the size of a module's input or output."""
    return any(pattern.fullmatch(name) for pattern in _END_SIZES)


def size_from_layers(module: nn.Module, name: str) -> Fraction | None:
    """The value that the module's layers imply for an attribute of this name, if any."""
    if name in ATTENTION_SIZES:
        return _attention_size(module, name)
    if not (is_end_size(name) and (layers := sized_layers(module))):
        return None
    is_input = conventions.INPUT_WIDTH.fullmatch(name)
    return Fraction(layers[0].inputs if is_input else layers[-1].outputs)


def _attention_size(module: nn.Module, name: str) -> Fraction | None:
    queries = _width_of(module, conventions.QUERY_LAYERS)
    keys = _width_of(module, conventions.KEY_LAYERS)
    sizes = map(vars(module).get, conventions.HEAD_SIZES)
    head_size = next((size for size in sizes if type(size) is int), 0)
    if name in conventions.QUERIES_PER_KEY:
        whole, part = queries, keys
    elif name in conventions.ALL_HEADS_SIZES:
        whole, part = queries, 1
    else:
        whole, part = queries if name in conventions.HEAD_COUNTS else keys, head_size
    return Fraction(whole, part) if whole and part else None


def _width_of(module: nn.Module, names: tuple[str, ...]) -> int:
    """The output size of the child that has one of these names, or 0."""
    children = (module._modules.get(name) for name in names)
    child = next((child for child in children if child is not None), None)
    layers = [] if child is None else sized_layers(child) or _as_layer("", child)
    return layers[-1].outputs if layers else 0


def sized_layers(module: nn.Module) -> list[SizedLayer]:
    """The layers below the module, in order. An adapter counts as the layer that it wraps."""
    found: list[SizedLayer] = []
    for path, part in module.named_modules():
        adapted = any(name in part._modules for name in conventions.ADAPTED_LAYERS)
        if adapted and not path:
            return _as_layer(path, _adapted(part))
        if path and not (found and is_within(path, found[-1].path)):
            found += _as_layer(path, _adapted(part)) if adapted or part._parameters else []
    return found


def _adapted(module: nn.Module) -> nn.Module:
    inner = (module._modules.get(name) for name in conventions.ADAPTED_LAYERS)
    return next((part for part in inner if part is not None), module)


def _as_layer(path: str, module: nn.Module) -> list[SizedLayer]:
    """A list with the module as a `SizedLayer`, or an empty list if it is none."""
    if module._modules and "weight" not in module._parameters and sized_layers(module):
        return []  # It only records the sizes of the layers below it.
    for names in conventions.LAYER_SIZES:
        inputs, outputs = map(vars(module).get, names)
        if type(inputs) is int and type(outputs) is int:
            return [SizedLayer(path, module, inputs, outputs)]
    return []
