"""Makes code compute in float64 even where it asks for less, as many norms and softmaxes do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.execution.in_place import is_in_place
from workbench.execution.observers import Execution, Observer

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


def widened(dtype: torch.dtype) -> torch.dtype:
    return _WIDER.get(dtype, dtype)


class InFloat64(TorchFunctionMode, Observer):
    """Converts every tensor and dtype that a torch function is given to float64."""

    @contextmanager
    def around_pass(self, execution: Execution) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def around_forward(self, execution: Execution) -> Self:
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("view", "__get__", "__set__"):  # These are about the very tensor.
            return func(*args, **kwargs or {})
        written = is_in_place(name)
        args = (*args[:written], *map(_widen, args[written:]))
        named = {key: v if key == "out" else _widen(v) for key, v in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*args, **named)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return widened(value) if isinstance(value, torch.dtype) else value
