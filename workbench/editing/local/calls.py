"""Repeats a call with more arguments than one tensor, as a transformer's layer gets them.

Masks and positions become zeros, and any other object, such as a cache, becomes None. So a repeated
call counts only if it gives the shapes that the real one gave.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.spans import Omitted
from workbench.execution.fake import TensorMeta
from workbench.execution.ops import Value
from workbench.rows.gaps import Gap


@dataclass(frozen=True)
class _Slot:
    """The place of a tensor among the arguments."""

    meta: TensorMeta
    is_constant: bool


class RecordedCall:
    """The arguments of a call, which refer to no tensor.

    Attributes:
        inputs: The tensors without values.
        has_objects: Whether the real call gets an object that a repeated one goes without.
        is_repeated: Whether the row has not had its real call since it was edited.
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.inputs: list[TensorMeta] = []
        self.has_objects = self.is_repeated = False
        self._arguments = _mapped(_mapped(arguments, Value, self._slot), Omitted, self._omit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordedCall) and self._arguments == other._arguments

    def _omit(self, _: Omitted) -> None:
        self.has_objects = True

    def _slot(self, value: Value) -> _Slot:
        self.inputs += [] if value.is_known else [value.meta]
        return _Slot(value.meta, value.is_known)

    def arguments(self, inputs: Iterator[Tensor], device: torch.device) -> tuple[Any, ...]:
        def tensor(slot: _Slot) -> Tensor:
            if slot.is_constant:
                return torch.zeros(slot.meta.shape, dtype=slot.meta.dtype, device=device)
            return next(inputs)

        filled: tuple[Any, ...] = _mapped(self._arguments, _Slot, tensor)
        return filled


class Caller:
    """A `forward` that makes the call of each row that `parent` shows, and hands its result on."""

    __slots__ = ("_call", "_parent")

    def __init__(self, call: RecordedCall, parent: nn.Module) -> None:
        self._call, self._parent = call, parent

    def __call__(self, *inputs: Tensor) -> Any:
        args, kwargs = self._call.arguments(iter(inputs), inputs[0].device)
        for row in self._parent.children():
            if not isinstance(row, Gap):
                args = row(*args, **kwargs), *args[1:]
        return args[0]


def _mapped(value: Any, cls: type, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(item, cls, convert) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, cls, convert) for item in value)
    return convert(value) if isinstance(value, cls) else value
