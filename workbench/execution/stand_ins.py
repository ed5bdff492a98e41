"""Copies that take the place of a model's tensors and iterators while it is isolated."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.execution.holders import are_identical
from workbench.execution.reachable import Reachable
from workbench.model.devices import Placement


class StandIns:
    """Maps each of the given objects to its stand-in, also within tuples, and all else to itself.

    Unless `copy_parameters` is set, a parameter's stand-in shares its storage.
    """

    def __init__(
        self, tensors: Iterable[Tensor], iterators: Iterable[Iterator[Any]], copy_parameters: bool
    ) -> None:
        self._copy_parameters = copy_parameters
        # By the original's id, and by the stand-in's.
        self._made: dict[int, Any] = {}
        self.originals: dict[int, Tensor] = {}
        for iterator in iterators:
            # Python cannot copy a generator, and from 3.12 warns of copying from itertools.
            with suppress(TypeError), warnings.catch_warnings(action="ignore"):
                self._made[id(iterator)] = copy.copy(iterator)
        for tensor in (tensors := list(tensors)):
            self._tensor(tensor)
        for tensor in filter(vars, tensors):
            attributes = {name: self(value) for name, value in vars(tensor).items()}
            vars(made := self(tensor)).update(attributes | vars(made))

    def __call__(self, value: Any) -> Any:
        if not issubclass(type(value), tuple):
            return self._made.get(id(value), value)
        if are_identical(items := [*map(self, value)], [*value]):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made:
            made = self._made[id(tensor)] = self._copy(tensor)
            self.originals[id(made)] = tensor
        found: Tensor = self._made[id(tensor)]
        return found

    def _copy(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return Placement().move(tensor)
        if isinstance(base := tensor._base, nn.Parameter) and tensor.grad_fn is not None:
            return self._view(tensor, base)
        made = tensor.detach()
        if not isinstance(tensor, nn.Parameter):
            made = made.clone().requires_grad_(tensor.is_leaf and tensor.requires_grad)
        else:
            data = made.clone() if self._copy_parameters else made
            made = nn.Parameter(data, tensor.requires_grad)
            if type(data) is Tensor and type(tensor) is not nn.Parameter:
                made.__class__ = type(tensor)
        if made.requires_grad:
            _copy_hooks(tensor, made)
        return made

    def _view(self, view: Tensor, base: Tensor) -> Tensor:
        """Such as a `weight.t()` that a constructor stored. Its gradient goes on to the weight."""
        made = self._tensor(base)
        offset = view.storage_offset() - base.storage_offset() + made.storage_offset()
        with torch.enable_grad():
            return made.as_strided(view.shape, view.stride(), offset)


def _copy_hooks(source: Tensor, target: Tensor) -> None:
    """Hooks are part of how the user's own code gets its gradients."""
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        is_watching = str(getattr(hook, "__module__", "")).startswith("workbench.")
        if not (is_watching or _steps_an_optimizer(hook)):
            target.register_post_accumulate_grad_hook(hook)


def _steps_an_optimizer(hook: Callable[..., Any]) -> bool:
    """Such a hook would train the real model, and then clear the gradient."""
    reached = Reachable((), [hook]).seen.values()
    return any(issubclass(type(value), torch.optim.Optimizer) for value in reached)
