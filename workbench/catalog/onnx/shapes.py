"""Operators that reshape, slice, join and rearrange tensors."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import LATEST, operator
from workbench.catalog.onnx.types import (
    Alike,
    Anything,
    Fixed,
    Floats,
    Int,
    Integer,
    Ints,
    Real,
    axis_of,
    invalid,
    scaled,
    wrong_shape,
)


@operator("Identity")
def identity(input: Anything) -> Any:
    return input


@operator("Shape", differentiable=False)
def shape(data: Fixed, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(data.shape[start:end], dtype=torch.int64, device="cpu")


@operator("Size", differentiable=False)
def size(data: Fixed) -> Tensor:
    return torch.tensor(data.numel(), device="cpu")


@operator("Reshape")
def reshape(
    data: Tensor, shape: Ints, *, allowzero: int = 0, factors: Floats | None = None
) -> Tensor:
    shape = scaled(shape, factors)
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise invalid("shape", f"only one size may be negative, and only -1, not {shape}")
    if not allowzero and 0 in shape:
        shape = tuple(size or data.shape[axis] for axis, size in enumerate(shape))
    return data.reshape(shape)


@operator("Flatten")
def flatten(input: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == input.ndim else axis_of(axis, input.ndim)
    return input.reshape(math.prod(input.shape[:axis]), math.prod(input.shape[axis:]))


@operator("Squeeze")
def squeeze(data: Tensor, axes: Ints | None = None) -> Tensor:
    for axis in axes or ():
        if data.shape[axis_of(axis, data.ndim, "axes")] != 1:
            raise wrong_shape("data", f"its axis {axis} has a size of {data.shape[axis]}, not 1")
    return data.squeeze(axes) if axes else data.squeeze()


@operator("Unsqueeze")
def unsqueeze(data: Tensor, axes: Ints) -> Tensor:
    rank = data.ndim + len(axes)
    for axis in sorted([axis_of(axis, rank, "axes") for axis in axes]):
        data = data.unsqueeze(axis)
    return data


@operator("Transpose")
def transpose(data: Tensor, *, perm: Ints | None = None) -> Tensor:
    return data.permute(perm or tuple(reversed(range(data.ndim))))


@operator("Expand")
def expand(input: Tensor, shape: Ints, *, factors: Floats | None = None) -> Tensor:
    return input.expand(np.broadcast_shapes(input.shape, scaled(shape, factors)))


@operator("Tile")
def tile(input: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != input.ndim or min(repeats, default=0) < 0:
        raise invalid("repeats", f"it needs a count for each of {input.ndim} axes, not {repeats}")
    return input.repeat(repeats)


@operator("Concat")
def concat(*inputs: Alike, axis: int) -> Tensor:
    return torch.cat(inputs, axis_of(axis, inputs[0].ndim))


@operator("Split", outputs=LATEST)
def split(
    input: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    factors: Floats | None = None,
    results: int = 1,
) -> tuple[Tensor, ...]:
    length, count = input.shape[axis_of(axis, input.ndim)], num_outputs or results
    if not split and length and not length % count:
        return tuple(input.chunk(count, axis))  # A width edit then keeps the parts equal.
    split = scaled(split or (), factors)
    if not split:
        each = -(-length // count)
        split = tuple(min(each, max(length - each * part, 0)) for part in range(count))
    if sum(split) != length or min(split) < 0:
        raise invalid("split", f"{split} does not add up to {length}")
    return tuple(input.split(split, axis))


@operator("Slice")
def slice_(
    data: Tensor,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
    *,
    factors: Floats | None = None,
) -> Tensor:
    if factors:
        starts, ends = scaled(starts, factors[::2]), scaled(ends, factors[1::2])
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    for name, values in (("ends", ends), ("axes", axes), ("steps", steps)):
        if len(values) != len(starts):
            raise wrong_shape(name, f"it has {len(values)} values, and starts has {len(starts)}")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if not step:
            raise invalid("steps", "a step cannot be 0")
        axis = axis_of(axis, data.ndim, "axes")
        if step == 1:
            most = data.shape[axis] + 1  # torch warns of the largest int64, which means the end.
            part = slice(max(min(start, most), -most), max(min(end, most), -most))
            data = data[(slice(None),) * axis + (part,)]
            continue
        # Going backwards, a start before the first is the first, where Python has nothing.
        picks = range(data.shape[axis])[max(start, -data.shape[axis]) : end : step]
        ordered, stride = picks[::-1] if step < 0 else picks, min(abs(step), data.shape[axis])
        part = slice(ordered[0], ordered[-1] + 1, stride) if picks else slice(0)
        data = data[(slice(None),) * axis + (part,)]
        data = data.flip(axis) if step < 0 else data
    return data


@operator("Pad")
def pad(
    data: Tensor,
    pads: Ints,
    constant_value: Real | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes = tuple(axis_of(axis, data.ndim, "axes") for axis in axes or range(data.ndim))
    if len(pads) != 2 * len(axes):
        raise wrong_shape("pads", f"it has {len(pads)} values, not 2 for each of {len(axes)} axes")
    sides = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    if mode == "constant":
        flat = [side for axis in reversed(range(data.ndim)) for side in sides.get(axis, (0, 0))]
        data = torch.constant_pad_nd(data, [max(side, 0) for side in flat], constant_value or 0)
        return F.pad(data, [min(side, 0) for side in flat]) if min(pads, default=0) < 0 else data
    for axis, (before, after) in sides.items():
        if before or after:
            kept = np.arange(max(-before, 0), data.shape[axis] + min(after, 0))
            picks = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            data = data.index_select(axis, torch.tensor(picks, device=data.device))
    return data


@operator("Trilu")
def trilu(input: Tensor, k: Int | None = None, *, upper: int = 1) -> Tensor:
    return input.triu(k or 0) if upper else input.tril(k or 0)


@operator("DepthToSpace")
def depth_to_space(input: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        input = input.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(input, blocksize)


@operator("ReverseSequence")
def reverse_sequence(
    input: Tensor, sequence_lens: Integer, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    x = input.movedim((batch_axis, time_axis), (0, 1))
    lengths, steps = sequence_lens[:, None], torch.arange(x.shape[1], device=x.device)
    if lengths.shape != (len(x), 1) or ((lengths < 0) | (lengths > x.shape[1])).any():
        raise invalid("sequence_lens", f"it needs {len(x)} lengths from 0 to {x.shape[1]}")
    picks = torch.where(steps < lengths, lengths - 1 - steps, steps)
    picks = picks.view(*picks.shape, *[1] * (x.ndim - 2)).expand_as(x)
    return x.gather(1, picks).movedim((0, 1), (batch_axis, time_axis))


@operator("Optional")
def optional(input: Anything | None = None) -> Any:
    return input


@operator("OptionalHasElement", differentiable=False)
def optional_has_element(input: Anything | None = None) -> Tensor:
    return torch.tensor(input is not None, device="cpu")


operator("OptionalGetElement")(identity)
