"""Notices weights that are loaded in vain, or put back to the start of training in each epoch."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.execution.isolation import is_isolated
from workbench.execution.sums import Array
from workbench.monitoring.audit import sources
from workbench.monitoring.audit.context import Context
from workbench.monitoring.audit.earlier_loads import load_in_vain
from workbench.monitoring.audit.stacks import Stack, call_stack
from workbench.monitoring.batch_samples import is_dense
from workbench.monitoring.events import LoopObserver
from workbench.monitoring.facts import Fact, Place, is_users
from workbench.monitoring.wrapping import Function, Wrapping

# So many writes to a weight between two updates are looked at.
_MAX_WRITES = 6


class Reloads(LoopObserver):
    """Follows the user's calls of `state_dict` and `load_state_dict`, and one weight's version."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # By a tensor from a state dict, the step at which that was taken.
        self._taken: Any = WeakIdKeyDictionary()
        self._version, self._writes, self._restarts = -1, 0, 0
        # The weight's sample at the first update, and after each write that was no update.
        self._samples: list[Array] = []
        _calls.add(self)
        context.guard.protect(self._look_back)

    def before_update(self, optimizer: Optimizer | None) -> None:
        weight = self._weight(optimizer)
        if weight is not None and _torch.version_of(weight) != self._version and is_dense(weight):
            self._writes += 1
            self._context.when_sampled(weight, partial(self._compare, call_stack()))

    def after_update(self, optimizer: Optimizer) -> None:
        if (weight := self._weight(optimizer)) is not None:
            self._version = _torch.version_of(weight)

    def close(self) -> None:
        _calls.remove(self)

    def returned(self, method: str, module: nn.Module, given: Any, result: Any) -> None:
        model = self._context.model()
        if model is None or not any(module is row for row in model.modules()):
            return
        if method == "state_dict":
            self._taken.update(dict.fromkeys(_tensors(result).values(), self._step))
        elif weights := dict(module.named_parameters()):
            self._loaded(weights, _tensors(given), result.missing_keys)

    @property
    def _step(self) -> int:
        return self._context.timeline.steps

    def _look_back(self) -> None:
        model = self._context.model()
        if model is not None and (place := load_in_vain(model, sys._getframe())):
            self._context.establish(Fact("loaded_nothing_earlier", self._step, "", place))

    def _loaded(
        self, weights: Mapping[str, Tensor], state: dict[str, Tensor], missing: Any
    ) -> None:
        if state and set(missing) >= weights.keys():
            details = {"given": next(iter(state)), "own": next(iter(weights))}
            self._context.establish(Fact("loaded_nothing", self._step, "", Place.here(), details))
        elif all(name in state and _is_alias(state[name], w) for name, w in weights.items()):
            steps = self._step - max(self._taken.get(state[name], 0) for name in weights)
            fact = Fact("loaded_own_weights", self._step, "", Place.here(), {"steps": steps})
            if steps and not all(state[name] is weight for name, weight in weights.items()):
                self._context.establish(fact)

    def _weight(self, optimizer: Optimizer | None) -> Tensor | None:
        if self._writes > _MAX_WRITES or [optimizer] != self._context.optimizers()[:1]:
            return None
        return next(iter(optimizer.param_groups[0]["params"]), None) if optimizer else None

    def _compare(self, stack: Stack, values: Array) -> None:
        self._samples.append(now := values.astype(float))
        if len(self._samples) < 2 or len(now) < 16 or now.shape != self._samples[-2].shape:
            return
        last = self._samples[-2]
        is_redrawn = abs(now @ last) < 0.3 * np.linalg.norm(now) * np.linalg.norm(last)
        self._restarts += bool(is_redrawn or np.array_equal(now, self._samples[0]))
        # Cross-validation starts afresh too, but not within its loop over the epochs.
        if self._restarts == 2 and (place := sources.in_epoch_loop(stack, sources.OVERWRITES)):
            self._context.establish(Fact("weights_restarted", self._step, "", place))


def _tensors(state: Any) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _is_alias(tensor: Tensor, weight: Tensor) -> bool:
    return is_dense(tensor) and is_dense(weight) and tensor.data_ptr() == weight.data_ptr()


def _wrap(original: Function) -> Function:
    @_torch.never_compiled
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        # Loading with `assign` makes the given tensors the module's own.
        is_assigned = kwargs.get("assign") or any(args[2:])
        if is_users(sys._getframe(1).f_code) and not (is_assigned or is_isolated()):
            given = args[0] if args else kwargs.get("state_dict")
            for each in _calls.listeners:
                each._context.guard.protect(each.returned, original.__name__, module, given, result)
        return result

    return call


_calls = Wrapping[Reloads]({(nn.Module, name): _wrap for name in ("state_dict", "load_state_dict")})
