"""The `patch=` of a capture: what takes the place of some rows' and operations' outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Number
from reprlib import repr as brief
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench import _torch
from workbench.analysis.activation_store import Record
from workbench.errors import TableError, suggest
from workbench.execution import autograd_graph
from workbench.execution.calls import Patches
from workbench.execution.losses import main_part
from workbench.execution.observers import Site
from workbench.model.nested import differentiable, is_real_or_complex, map_tensors, tensors_in
from workbench.rows.options import format_shape

# By a path, a pattern, or a pair of one and the number of a call: a tensor, a structure of
# tensors, a name in `NAMED`, or a function of the output.
PatchArgument = Mapping[Any, Any]
Patch = Callable[[Any], Any]


def _mean(tensor: Tensor) -> Tensor:
    """Over the batch. For a single sample that would change nothing, so it is then over all."""
    values = tensor if is_real_or_complex(tensor) else tensor.float()
    mean = values.mean(0, keepdim=True) if tensor.ndim and len(tensor) > 1 else values.mean()
    return (mean if values is tensor else mean.round()).to(tensor.dtype)


NAMED: dict[str, Callable[[Tensor], Tensor]] = {"zero": torch.zeros_like, "mean": _mean}


class Patcher:
    """Checks a `patch` argument, and turns it into the patches that `run` takes."""

    def __init__(self, patch: PatchArgument | None) -> None:
        if not isinstance(patch, Mapping | None):
            raise TableError(f'patch is a dict such as {{"fc": "zero"}}, not {brief(patch)}.')
        # The user's tensors that require a gradient, with the copies that get it in the pass.
        self._copies: list[tuple[Tensor, Tensor]] = []
        # The tensors from outside the model that the patches have computed with.
        self.leaves: list[Tensor] = []
        self._given = {key: self._patch(value) for key, value in _entries(patch or {})}
        self._matches: dict[tuple[str, int | None], list[str]] = {}

    @property
    def names(self) -> list[str]:
        """The paths and patterns as they were given."""
        return [name for name, _ in self._given]

    @property
    def paths(self) -> list[str]:
        """What they stand for, once they are resolved."""
        return list(dict.fromkeys(path for paths in self._matches.values() for path in paths))

    def resolve(self, expand: Callable[[str], list[str]]) -> None:
        self._matches = {key: expand(key[0]) for key in self._given}

    def patches(self) -> Patches:
        """A row's own path counts before a pattern that matches it, and else the later entry."""
        found: dict[Site | str, Patch] = {}
        for key, paths in sorted(self._matches.items(), key=lambda item: item[0][0] in item[1]):
            for path in paths:
                site = path if key[1] is None else Site(path, key[1])
                found[site] = partial(self._apply, self._given[key])
        return found

    def require_applied(self, counts: Mapping[str, int]) -> None:
        """`counts` has the number of calls of each row and operation that ran."""
        for (name, call), paths in self._matches.items():
            most = max(counts.get(path, 0) for path in paths)
            if not most:
                raise _never_runs(name, paths, counts)
            if call is not None and call >= most:
                known = f"They are numbered 0 to {most - 1}." if most > 1 else "It runs once."
                raise TableError(f"It has no call {call} to patch. {known}", row=name)

    def deliver_gradients(self, model: nn.Module) -> None:
        """Pass on each patch tensor's gradient, unless the tensor is a result of this model."""
        own = set(map(id, model.parameters()))
        for tensor, copy in self._copies:
            sources = [tensor, *_leaves(autograd_graph.walk(tensor.grad_fn))]
            if copy.grad is not None and own.isdisjoint(map(id, sources)):
                tensor.backward(copy.grad, retain_graph=True)

    def _patch(self, value: Any) -> Patch:
        if isinstance(value, str):
            if value not in NAMED:
                listing = 'The names are "zero" and "mean".'
                raise TableError(f"There is no patch {value!r}{suggest(value, NAMED, listing)}")
            return partial(_on_values, NAMED[value])
        if callable(value):
            return partial(_on_copy, value)
        if not tensors_in(value := _as_tensor(value)):
            kinds = 'a tensor, "zero", "mean" or a function'
            raise TableError(f"A patch is {kinds}, not {brief(value)}.")
        copied = map_tensors(self._copy, value)
        return lambda _: copied

    def _copy(self, tensor: Tensor) -> Tensor:
        """Grad-CAM may repeat the pass after the user has changed the tensor."""
        copy = tensor.detach().clone()
        if tensor.requires_grad:
            self._copies.append((tensor, copy.requires_grad_()))
        return copy

    def _apply(self, patch: Patch, output: Any) -> Any:
        if not (olds := tensors_in(output)):
            raise TableError(f"Its output has no tensor to patch: {brief(output)}.")
        start = _torch.next_node_number()
        news = list(map(_fitted, _paired(_as_tensor(patch(output)), output), olds))
        for new in news:
            made = autograd_graph.walk(new.grad_fn, lambda node: _torch.node_number(node) >= start)
            self.leaves += _leaves(made)
        remaining = iter(news)
        return map_tensors(lambda _: next(remaining), output)


def _entries(patch: PatchArgument) -> Iterator[tuple[tuple[str, int | None], Any]]:
    """A row's list from another capture's `calls` has a value for each call."""
    for key, value in patch.items():
        if isinstance(value, list) and value and all(isinstance(v, Record) for v in value):
            yield from ((_key((key, at)), record.value) for at, record in enumerate(value))
        else:
            yield _key(key), value


def _key(key: Any) -> tuple[str, int | None]:
    match key:
        case str():
            return str(key), None
        case (str(path), Integral() as call) if int(call) >= 0:
            return str(path), int(call)
    raise TableError(
        f"A patch's key is a path as text, or a pair of one and a call from 0 up, not {brief(key)}."
    )


def _never_runs(name: str, paths: list[str], ran: Collection[str]) -> TableError:
    if paths != [name]:
        return TableError(f"The pass calls no row that matches {name!r}, so nothing is patched.")
    inside = next((path for path in ran if path.startswith(f"{name}.")), None)
    advice = f" It does call rows inside it, such as {inside!r}." if inside else ""
    return TableError(f"The pass never calls it, so it has no output to patch.{advice}", row=name)


def _leaves(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _as_tensor(value: Any) -> Any:
    return torch.tensor(np.array(value)) if isinstance(value, Number | np.ndarray) else value


def _on_values(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Masks and indices that come with floating-point values are left as they are."""
    has_floats = any(map(is_real_or_complex, tensors_in(output)))
    return map_tensors(lambda t: function(t) if is_real_or_complex(t) == has_floats else t, output)


def _on_copy(function: Patch, output: Any) -> Any:
    """The function may write in place, though autograd or another row still needs the output."""
    copy = map_tensors(torch.clone, output)
    return copy if (result := function(copy)) is None else result


def main_output(output: Any) -> Tensor:
    """The logits or the like, or else the first tensor that is no scalar."""
    tensors = tensors_in(main_part(output))
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def _paired(new: Any, old: Any) -> list[Tensor]:
    """What takes the place of each of `tensors_in(old)`."""
    olds, news = tensors_in(old), tensors_in(new)
    if new is None or not olds:
        return olds
    if isinstance(new, Tensor):
        main = main_output(old)
        return [new if tensor is main else tensor for tensor in olds]
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        for key in new.keys() - old.keys():
            raise TableError(f"The patch has {key!r}, and its output has only {list(old)}.")
        return [tensor for key in old for tensor in _paired(new.get(key), old[key])]
    if len(news) == len(olds):
        return news
    if isinstance(new, tuple | list) and isinstance(old, tuple | list) and len(new) == len(old):
        return [tensor for pair in zip(new, old, strict=True) for tensor in _paired(*pair)]
    raise TableError(f"The patch has {_shapes(news)}, and its output has {_shapes(olds)}.")


def _shapes(tensors: list[Tensor]) -> str:
    return " and ".join(format_shape(tensor.shape) for tensor in tensors) or "no tensor"


def _fitted(new: Tensor, old: Tensor) -> Tensor:
    """A copy like `old`, which later rows may change in place."""
    if new is old:
        return old
    if old.layout != torch.strided or old.is_nested:
        return new.clone()
    if not _broadcasts(new, old):
        raise TableError(
            f"A patch of {_shapes([new])} does not fit its output of {_shapes([old])}.",
            hint="If it has several calls, patch one with the key (path, 0).",
        )
    if not torch.can_cast(new.dtype, old.dtype):
        raise TableError(f"A patch of {new.dtype} does not fit its output of {old.dtype}.")
    made = torch.empty_like(old).copy_(new)
    # The gradient with respect to a constant patch is still of interest.
    return differentiable(made) if old.requires_grad and not made.requires_grad else made


def _broadcasts(new: Tensor, old: Tensor) -> bool:
    with suppress(RuntimeError):
        return new.expand(old.shape).shape == old.shape
    return False
