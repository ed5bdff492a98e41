"""Measures the inputs of each activation function, be it a row or a call in a `forward`."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench._torch import DispatchMode
from workbench.conventions import SELF_GATED_CLASS
from workbench.diagnostics.evidence import Activation
from workbench.diagnostics.pass_analysis import has_weights
from workbench.diagnostics.trial import Trial, forward
from workbench.execution.observers import Execution, Observer
from workbench.execution.operations import Operation
from workbench.execution.ops import signature_of

# These level off at a negative value, as a tanh does, and keep a slope on the way there.
ELUS = ("elu", "celu")

_MAX_BATCHES = 8
# So many values tell enough about a unit, and fewer than the minimum tell nothing.
_ENOUGH_VALUES, _MIN_VALUES = 2000, 16

# By operation, given its other arguments: the range of inputs in which it has a useful slope.
_ACTIVE_RANGES: dict[str, Callable[..., tuple[float, float]]] = {
    "relu": lambda: (0, math.inf),
    "threshold": lambda edge, *_: (edge, math.inf),
    **dict.fromkeys(("gelu", "hardswish"), lambda *_: (-3, math.inf)),
    **dict.fromkeys(("silu", "mish", "elu", "celu", "softplus"), lambda *_: (-5, math.inf)),
    "leaky_relu": lambda *_: (-math.inf, math.inf),
    "hardtanh": lambda low=-1, high=1: (low, high),
    "hardsigmoid": lambda: (-3, 3),
    # Beyond these, the output is in the last hundredth of its range, as a watched run counts it.
    "sigmoid": lambda: (-4.6, 4.6),
    "tanh": lambda: (-2.3, 2.3),
}


class ActivationInputs:
    """Running statistics of each unit's inputs, for the calls of one function in one row's code.

    `feeders` are the last rows with weights that ran before it.
    """

    def __init__(
        self, path: str, name: str, feeders: tuple[str, ...], units: int, *args: Any
    ) -> None:
        """`args` are the function's other arguments, which may move its active range."""
        self.path, self.name, self.feeders = path, name, feeders
        self.operation: Operation | None = None
        self.low, self.high = _ACTIVE_RANGES[name](*args)
        self._sum = self._squares = zeros = torch.zeros(units, dtype=torch.float64, device="cpu")
        self.min, self.max = zeros + math.inf, zeros - math.inf
        # How many values each unit had, and how many of all were below and above the range.
        self.count = self._below = self._above = 0

    @property
    def std(self) -> Tensor:
        return (self._squares / self.count - (self._sum / self.count) ** 2).clamp(min=0).sqrt()

    @property
    def rms(self) -> float:
        return math.sqrt(self._squares.mean().item() / self.count)

    def add(self, values: Tensor) -> None:
        """Take in a matrix with a row of values for each unit."""
        self.min = self.min.minimum(values.amin(1).cpu())
        self.max = self.max.maximum(values.amax(1).cpu())
        self._sum = self._sum + values.sum(1).cpu()
        self._squares = self._squares + values.square().sum(1).cpu()
        self.count += values.shape[1]
        self._below += int((values <= self.low).count_nonzero())
        self._above += int((values >= self.high).count_nonzero())

    def summary(self, *, is_row: bool) -> Activation:
        units, values = len(self.max), self.count * len(self.max)
        path, observed = self.path if is_row else self.feeders[-1], f"on {self.count:,} inputs each"
        found = Activation(
            path, is_row, self.name, self.feeders, observed, units, is_initial=True, inputs=self
        )
        if (self.low == 0 or self.high == math.inf) and self.name not in ELUS:
            # A rectifier's zeros are ordinary sparsity, so only its upper end can saturate.
            found.saturated = self._above / max(values - self._below, 0.1 * values)
            if self.count >= _MIN_VALUES:
                found.never_active = int((self.max <= self.low).sum()) / units
                found.always_active = int((self.min >= -self.low).sum()) / units
        elif values >= _MIN_VALUES:
            found.saturated = (self._below + self._above) / values
        return found


def measure_activations(trial: Trial) -> list[ActivationInputs]:
    """The activations' inputs on the first batches, before any training, in order of execution."""
    with trial.copy() as sandbox, ExitStack() as stack:
        if any(isinstance(module, nn.RNNBase) for module in trial.modules.values()):
            # Their fused kernels hide the gates.
            for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        observer = _ActivationObserver()
        for example, _ in trial.batches[:_MAX_BATCHES]:
            forward(sandbox, example, observer, operations=trial.operations)
            if all(inputs.count >= _ENOUGH_VALUES for inputs in observer.found.values()):
                break
    return list(observer.found.values())


class _ActivationObserver(DispatchMode, Observer):
    """Intercepts each activation function, and notes the rows with weights that ran before it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[tuple[str, str, tuple[str, ...], int], ActivationInputs] = {}

    def around_forward(self, execution: Execution) -> Self:
        self._calls = execution.stack
        self._feeders: tuple[str, ...] = ()
        self._is_after_activation = False
        # The axis on which the last convolution or product put its units, and their number.
        self._axis, self._units = -1, 0
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = signature_of(func).name
        if self._calls and has_weights(self._calls[-1].module):
            kept = () if self._is_after_activation else self._feeders
            self._feeders = tuple(dict.fromkeys((*kept, self._calls[-1].row)))[-2:]
            self._is_after_activation = False
        if name in ("clamp", "clamp_min") and _clamps_at_zero(*args[1:]):
            self._measure("relu", args[0])
        elif name in _ACTIVE_RANGES:
            self._measure(name, *args)
        result = func(*args, **kwargs or {})
        if name in ("convolution", "addmm", "mm"):
            self._axis = 1 if name == "convolution" else -1
            self._units = result.shape[self._axis]
        return result

    def _measure(self, name: str, x: Tensor, *others: Any) -> None:
        if not (self._calls and self._feeders and x.ndim and x.numel() and x.is_floating_point()):
            return
        call, self._is_after_activation = self._calls[-1], True
        if name in ("sigmoid", "tanh") and SELF_GATED_CLASS.fullmatch(type(call.module).__name__):
            return
        axes = [axis for axis in (self._axis, 1, -1) if x.ndim > 1 and x.shape[axis] == self._units]
        is_single = x.ndim == 1 or (self._units == 1 and not axes)
        axis = axes[0] if axes else 1 if x.ndim > 3 else -1
        values = x.reshape(1, -1) if is_single else x.movedim(axis, 0).flatten(1)
        key = call.row, name, self._feeders, len(values)
        if key not in self.found:
            self.found[key] = ActivationInputs(*key, *others)
            self.found[key].operation = call.operation
        self.found[key].add(values.float())


def _clamps_at_zero(low: Any = None, high: Any = None) -> bool:
    return high is None and isinstance(low, int | float) and low == 0
