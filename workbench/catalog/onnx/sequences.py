"""Operators on sequences of tensors, which are lists."""

import torch
from torch import Tensor

from workbench.catalog.dtypes import device_for
from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.types import Alike, Int, Integer, Sequence, axis_of, invalid
from workbench.memory import CPU


def _position(position: int, sequence: Sequence, *, may_be_end: bool = False) -> int:
    if not -len(sequence) <= position < len(sequence) + may_be_end:
        raise invalid("position", f"{position} is out of range for {len(sequence)} tensors")
    return position + len(sequence) * (position < 0)


@operator("SequenceEmpty", differentiable=False)
def sequence_empty(*, dtype: torch.dtype | None = None) -> Sequence:
    return []


@operator("SequenceConstruct")
def sequence_construct(*inputs: Alike) -> Sequence:
    return list(inputs)


@operator("SequenceLength", differentiable=False)
def sequence_length(input_sequence: Sequence) -> Tensor:
    return torch.tensor(len(input_sequence), device="cpu")


@operator("SequenceAt")
def sequence_at(input_sequence: Sequence, position: Int) -> Tensor:
    return input_sequence[_position(position, input_sequence)]


@operator("SequenceErase")
def sequence_erase(input_sequence: Sequence, position: Int | None = None) -> Sequence:
    at = _position(-1 if position is None else position, input_sequence)
    return input_sequence[:at] + input_sequence[at + 1 :]


@operator("SequenceInsert")
def sequence_insert(
    input_sequence: Sequence, tensor: Tensor, position: Int | None = None
) -> Sequence:
    at = len(input_sequence) if position is None else position
    at = _position(at, input_sequence, may_be_end=True)
    return [*input_sequence[:at], tensor, *input_sequence[at:]]


@operator("ConcatFromSequence")
def concat_from_sequence(input_sequence: Sequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if not input_sequence:
        raise invalid("input_sequence", "it is empty")
    return (torch.stack if new_axis else torch.cat)(on_one_device(input_sequence), axis)


@operator("SplitToSequence")
def split_to_sequence(
    input: Tensor, split: Integer | None = None, *, axis: int = 0, keepdims: int = 1
) -> Sequence:
    axis = axis_of(axis, input.ndim)
    if split is None:
        return list(input.split(1, axis) if keepdims else input.unbind(axis))
    return list(input.split(split.tolist(), axis))


def on_one_device(tensors: Sequence) -> Sequence:
    """On one device, since some may have been made on the host."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)
    return [tensor.to(device_for(tensor.dtype, device)) for tensor in tensors]
