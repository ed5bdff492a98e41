"""What reaches each activation function, be it a row or a call in a hand-written forward."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench._torch import DispatchMode
from workbench.diagnostics.pass_analysis import has_weights
from workbench.diagnostics.trial import Trial, forward
from workbench.execution.observers import Execution, Observer

_BATCHES = 8
# So many values tell enough about a unit.
_ENOUGH = 2000

# By operation: the inputs between which it has a slope worth the name, given its other arguments.
_LIVE: dict[str, Callable[..., tuple[float, float]]] = {
    "relu": lambda: (0, math.inf),
    "threshold": lambda edge, *_: (edge, math.inf),
    **dict.fromkeys(("gelu", "hardswish"), lambda *_: (-3, math.inf)),
    **dict.fromkeys(("silu", "mish", "elu", "celu", "softplus"), lambda *_: (-5, math.inf)),
    "leaky_relu": lambda *_: (-math.inf, math.inf),
    "hardtanh": lambda low=-1, high=1: (low, high),
    "hardsigmoid": lambda: (-3, 3),
    # The last hundredth of the range at each end, as in a watched run.
    "sigmoid": lambda: (-4.6, 4.6),
    "tanh": lambda: (-2.3, 2.3),
}
# These use a sigmoid or a tanh as a gate on its own input, where its flats do no harm.
_SELF_GATED = re.compile("GELU|Swish|SiLU|Mish", re.IGNORECASE)


@dataclass(eq=False)
class Site:
    """One place in the code where an activation function is applied."""

    path: str
    name: str
    # The last rows with weights that ran before it.
    feeders: tuple[str, ...]
    live: tuple[float, float]
    # For each unit.
    least: Tensor
    most: Tensor
    total: Tensor
    squares: Tensor
    # How many values each unit had, and how many of all were below and above `live`.
    count: int = 0
    below: int = 0
    above: int = 0

    @property
    def is_rectifier(self) -> bool:
        return self.live[0] == 0 or self.live[1] == math.inf

    @property
    def std(self) -> Tensor:
        return (self.squares / self.count - (self.total / self.count) ** 2).clamp(min=0).sqrt()

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares.mean().item() / self.count)

    def add(self, values: Tensor) -> None:
        """A row of values for each unit."""
        least, most = (ends.cpu().double() for ends in values.aminmax(dim=1))
        self.least, self.most = self.least.minimum(least), self.most.maximum(most)
        self.total = self.total + values.sum(1).cpu()
        self.squares = self.squares + values.square().sum(1).cpu()
        self.count += values.shape[1]
        self.below += int((values <= self.live[0]).sum())
        self.above += int((values >= self.live[1]).sum())


def activity(trial: Trial) -> list[Site]:
    """Over the first batches, before any training, in the order in which the sites ran."""
    with trial.copy() as sandbox, ExitStack() as stack:
        if any(isinstance(module, nn.RNNBase) for module in trial.modules.values()):
            # Their fused kernels hide the gates.
            for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        listener = _Listener()
        for example, _ in trial.batches[:_BATCHES]:
            forward(sandbox, example, listener)
            if all(site.count >= _ENOUGH for site in listener.sites.values()):
                break
    return list(listener.sites.values())


class _Listener(DispatchMode, Observer):
    """Hears each activation function, and notes the rows with weights that ran before it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sites: dict[tuple[str, str, tuple[str, ...], int], Site] = {}

    def around_forward(self, execution: Execution) -> Self:
        self._calls = execution.stack
        self._feeders: tuple[str, ...] = ()
        self._has_fired = False
        # Where the last convolution or product put its units, and how many it has.
        self._axis, self._units = -1, 0
        return self

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__.partition(".")[0].rstrip("_")
        if self._calls and has_weights(self._calls[-1].module):
            kept = () if self._has_fired else self._feeders
            self._feeders = tuple(dict.fromkeys((*kept, self._calls[-1].path)))[-2:]
            self._has_fired = False
        is_relu = name in ("clamp", "clamp_min") and _is_zero(*args[1:])
        if is_relu or name in _LIVE:
            self._hear("relu" if is_relu else name, args[0], *() if is_relu else args[1:])
        result = func(*args, **kwargs or {})
        if name in ("convolution", "addmm", "mm"):
            self._axis = 1 if name == "convolution" else -1
            self._units = result.shape[self._axis]
        return result

    def _hear(self, name: str, x: Tensor, *others: Any) -> None:
        if not (self._calls and self._feeders and x.ndim and x.numel() and x.is_floating_point()):
            return
        call, self._has_fired = self._calls[-1], True
        if name in ("sigmoid", "tanh") and _SELF_GATED.search(type(call.module).__name__):
            return
        axes = [axis for axis in (self._axis, 1, -1) if x.ndim > 1 and x.shape[axis] == self._units]
        is_single = x.ndim == 1 or (self._units == 1 and not axes)
        axis = axes[0] if axes else 1 if x.ndim > 3 else -1
        values = x.reshape(1, -1) if is_single else x.movedim(axis, 0).flatten(1)
        key = call.path, name, self._feeders, len(values)
        if key not in self.sites:
            zeros = torch.zeros(len(values), dtype=torch.float64, device="cpu")
            live = _LIVE[name](*others)
            self.sites[key] = Site(*key[:3], live, zeros + math.inf, zeros - math.inf, zeros, zeros)
        self.sites[key].add(values.float())


def _is_zero(low: Any = None, high: Any = None) -> bool:
    return high is None and isinstance(low, int | float) and low == 0
