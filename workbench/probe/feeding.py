"""Lines a batch up with what a model's `forward` takes."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from workbench.engine.nested import tensors_in
from workbench.engine.read import unwrap
from workbench.probe.losses import Loss, is_of_output_alone

_TARGETS = ("targets", "target", "labels", "label", "y")


class _Inputs(NamedTuple):
    names: tuple[str, ...]
    required: tuple[str, ...]
    # Whether it has *args or **kwargs, and so may take more than it names.
    is_open: bool


def suited(model: nn.Module, example: Any, target: Any, loss: Loss | None) -> tuple[Any, Any]:
    """A loader's batch as the model's example, and the target that is left for the loss."""
    inputs = _inputs_of(model)
    if isinstance(example, Mapping) and not inputs.is_open:
        example, target = _by_name(inputs, example, target)
    elif is_annotations(target) and type(example) is tuple and _are_samples(inputs, example):
        example = list(example)
    elif (
        type(example) is list
        and 1 < len(inputs.required) == len(example)
        and not _is_listed(target)
    ):
        example = tuple(example)  # torch's collation turns a sample's tuple of inputs into a list.
    return with_target(model, example, target, loss)


def with_target(model: nn.Module, example: Any, target: Any, loss: Loss | None) -> tuple[Any, Any]:
    """A target that only the model can judge goes among its inputs, as a detector's boxes do."""
    if not is_annotations(target) or not (loss is None or is_of_output_alone(loss)):
        return example, target
    names = _inputs_of(model).names
    if (name := next((name for name in _TARGETS if name in names[1:]), None)) is None:
        return example, target
    if isinstance(example, Mapping):
        return {**example, name: list(target)}, None
    is_several = isinstance(example, tuple) and not isinstance(example, PackedSequence)
    given = example if is_several else (example,)
    if len(given) == names.index(name):
        return (*given, list(target)), None
    return dict(zip(names, given, strict=False)) | {name: list(target)}, None


def is_annotations(target: Any) -> bool:
    """Whether it has a dict for each sample."""
    return _is_listed(target) and all(isinstance(item, Mapping) for item in target)


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _are_samples(inputs: _Inputs, example: tuple[Any, ...]) -> bool:
    """`tuple(zip(*batch))`, the usual collation for detectors, gives a tuple of pictures."""
    return len(inputs.names) < 2 or inputs.names[1] in _TARGETS


def _by_name(inputs: _Inputs, batch: Mapping[str, Any], target: Any) -> tuple[Any, Any]:
    known = {name: value for name, value in batch.items() if name in inputs.names}
    if not known:
        return (batch,) if len(inputs.required) == 1 else batch, target
    others = {name: value for name, value in batch.items() if name not in known}
    if target is None and len(named := others.keys() & _TARGETS) == 1:
        target = others.pop(named.pop())
    # While an input is lacking, a spare tensor may be that one misspelt, and must not go unnoticed.
    is_whole = all(name in known or name in _TARGETS for name in inputs.names)
    return known | {n: v for n, v in others.items() if not is_whole and tensors_in(v)}, target


def _inputs_of(model: nn.Module) -> _Inputs:
    forward = unwrap(model).forward
    if inspect.ismethod(forward):
        return _of_method(forward.__func__)
    return _read(forward, 0)


@lru_cache(maxsize=64)
def _of_method(function: Callable[..., Any]) -> _Inputs:
    return _read(function, 1)


def _read(function: Callable[..., Any], skipped: int) -> _Inputs:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return _Inputs((), (), True)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return _Inputs(
        tuple(p.name for p in named[skipped:]),
        tuple(p.name for p in named[skipped:] if p.default is Parameter.empty),
        len(named) < len(parameters),
    )
