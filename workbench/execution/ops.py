"""An operation of a pass, and the values that it reads and makes."""

import sys
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from workbench import _torch
from workbench.execution.fake import TensorMeta


class Value:
    """A tensor in a recorded pass. `source` is the tensor itself, if it existed before the pass."""

    __slots__ = ("is_known", "meta", "ref", "shape", "source")

    def __init__(
        self, tensor: Tensor, meta: TensorMeta, is_known: bool, source: Tensor | None
    ) -> None:
        self.ref, self.meta, self.shape = weakref.ref(tensor), meta, meta.shape
        self.is_known, self.source = is_known, source


class Signature(NamedTuple):
    """What the recorder needs from an operator's schema."""

    name: str
    # By name: each argument's position and default.
    arguments: dict[str, tuple[int, Any]]
    is_mutable: bool
    # Whether its result may be a view of its first operand, or that operand itself.
    returns_operand: bool


@cache
def signature_of(func: Any) -> Signature:
    name = str(func.__name__).partition(".")[0].strip("_")
    if not isinstance(func, _torch.OpOverload):
        return Signature(name, {}, False, False)
    arguments = {arg.name: (at, arg.default_value) for at, arg in enumerate(func._schema.arguments)}
    is_alias = any(result.alias_info is not None for result in func._schema.returns)
    return Signature(name, arguments, func._schema.is_mutable, is_alias)


@dataclass(slots=True)
class Op:
    """One call of an aten operation, with Values for tensors. One that failed has no `outputs`."""

    func: Any
    signature: Signature
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Value]
    path: str
    outputs: list[Value] | None = None
    flops: int = 0
    # Whether autograd ran it, for a forward that takes a derivative.
    is_backward: bool = False

    @property
    def name(self) -> str:
        return self.signature.name

    def arg(self, name: str, missing: Any = None) -> Any:
        """An argument, by its name in the operation's schema."""
        position, default = self.signature.arguments.get(name, (sys.maxsize, missing))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)
