"""A model's input as a user types it, such as `8×1×28×28`, and data made to fit it."""

import re
from collections.abc import Sequence
from math import isqrt, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from workbench.analysis.trace import trace
from workbench.errors import TableError, suggest
from workbench.rows.options import format_shape

MAX_VALUES = 2**28
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in ("float32", "float64", "float16", "bfloat16", "int64", "int32", "bool")
}
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
}
_INPUT = re.compile(r"[(\[]?\s*(\d+(?:\s*[×x*,\s]\s*\d+)*)[\s,]*[)\]]?[\s,:]*(?:torch\.)?(\w*)")


class Input(NamedTuple):
    """The shape and dtype of one input."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def text(self) -> str:
        return format_shape(self.shape)


def parse(text: str, dtype: str = "float32") -> list[Input]:
    """Parse inputs that are separated by semicolons. `dtype` is for those that name none."""
    found = []
    for part in filter(None, map(str.strip, text.lower().split(";"))):
        if not (match := _INPUT.fullmatch(part)):
            raise TableError(f"An input is a shape such as 8×1×28×28, not {part!r}.")
        name = _ALIASES.get(match[2], match[2] or dtype)
        if name not in DTYPES:
            hint = suggest(name, DTYPES, f"Use one of {', '.join(DTYPES)}.")
            raise TableError(f"There is no dtype {name!r}{hint}")
        shape = tuple(int(size[:20]) for size in re.findall(r"\d+", match[1]))
        if not 0 < prod(shape) <= MAX_VALUES:
            raise TableError(f"An input has 1 to {MAX_VALUES:,} values. Try a smaller batch.")
        found.append(Input(shape, DTYPES[name]))
    if not found:
        raise TableError(f"An input is a shape such as 8×1×28×28, not {text!r}.")
    return found


def usual_dtype(model: nn.Module) -> str:
    """ "int64" for a model whose first layer is an embedding, and otherwise "float32"."""
    first = next((module for module in model.modules() if module._parameters), None)
    return "int64" if isinstance(first, nn.Embedding | nn.EmbeddingBag) else "float32"


def example(inputs: Sequence[Input], model: nn.Module) -> Any:
    """A seeded random example. Integers are valid ids for the model's first embedding."""
    generator = torch.Generator().manual_seed(0)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    made = []
    for shape, dtype in inputs:
        if dtype.is_floating_point:
            made.append(torch.randn(shape, generator=generator, device="cpu").to(dtype))
        else:  # A later one is a mask, as a rule.
            is_first = dtype is not torch.bool and not made
            limit = next((table.num_embeddings for table in tables), 2) if is_first else 2
            made.append(torch.randint(limit, shape, generator=generator, device="cpu").to(dtype))
    return made[0] if len(made) == 1 else tuple(made)


def source(inputs: Sequence[Input]) -> str:
    """Python that makes such an example."""
    parts = []
    for shape, dtype in inputs:
        arguments = [*map(str, shape), *[f"dtype={dtype}"] * (dtype is not torch.float32)]
        parts.append(
            f"torch.{'randn' if dtype.is_floating_point else 'ones'}({', '.join(arguments)})"
        )
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


def choose_input(x: Tensor, dtype: torch.dtype, model: nn.Module) -> Input:
    """The first shape that the model accepts: the data's own, with a channel, flat, or square."""
    sample = tuple(x.shape[1:])
    shapes = sample, (1, *sample), (*sample[-1:], *sample[:-1]), (prod(sample),)
    sides = ((channels, isqrt(prod(sample) // channels)) for channels in (1, 3))
    squares = [(c, side, side) for c, side in sides if (c * side * side,) == sample]
    candidates = [Input((min(8, len(x)), *shape), dtype) for shape in (*shapes, *squares)]

    def fits(candidate: Input) -> bool:
        found = trace(model, example([candidate], model))
        return not found.failure and all(
            v.shape[:1] == candidate.shape[:1] for v in found.results[:1]
        )

    return next(filter(fits, candidates), candidates[0])


def fit_to_input(x: Tensor, wanted: Input, *, is_pictures: bool = False) -> Tensor:
    """Samples in the input's shape and dtype. Grey pictures are resized and repeated to fit."""
    shape, dtype = wanted.shape[1:], wanted.dtype
    if not dtype.is_floating_point and x.is_floating_point() and (x != x.round()).any():
        raise TableError(f"The data has fractions, so the input cannot be {dtype}.")
    if x.dtype is torch.uint8 and dtype.is_floating_point:
        x = x / x.max().clamp(min=1)
    if x.shape[1:] != shape and (*x.shape[-1:], *x.shape[1:-1]) == shape and len(shape) == 3:
        x = x.movedim(-1, 1)  # Pictures are stored with their colours last.
    elif x[0].numel() != prod(shape):
        if not (is_pictures and len(shape) in (2, 3) and dtype.is_floating_point):
            raise TableError(
                f"A sample of the data is {format_shape(x.shape[1:])}, and one of the input "
                f"{format_shape(shape)}. Give another input, or none."
            )
        x = F.interpolate(x[:, None].float(), shape[-2:], mode="bilinear").to(dtype)
        return x.expand(-1, *shape) if len(shape) == 3 else x[:, 0]
    return x.reshape(-1, *shape).to(dtype)


def is_data(value: Any) -> bool:
    """Whether a variable looks like something to train on."""
    is_pair = type(value) is tuple and len(value) == 2
    return issubclass(type(value), Dataset | DataLoader) or (
        is_pair and all(map(_is_samples, value))
    )


def _is_samples(value: Any) -> bool:
    """Whether it is a tensor, or a tuple or dict of them."""
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return len(parts) > 0 and all(type(part) is Tensor and part.ndim for part in parts)
