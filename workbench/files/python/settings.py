"""Writes settings that span a model: dtypes, memory format, tied and frozen weights, and modes."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.files.python.body import Body
from workbench.files.python.syntax import assignment, call
from workbench.files.python.values import Values
from workbench.model.nested import is_real_or_complex
from workbench.model.read import children_of
from workbench.model.weights import own_tensors

CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float64: "double"}


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _uncovered(root: nn.Module, write_whole: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """Try `write_whole` on the largest subtrees first, and yield the modules that it leaves."""
    waiting, seen = [root], set()
    while waiting:
        module = waiting.pop()
        if id(module) not in seen and not write_whole(module):
            yield module
            waiting += reversed(children_of(module).values())
        seen.add(id(module))


def cast(root: nn.Module, body: Body, values: Values) -> None:
    """Write the conversions from float32, which constructors make, and to channels-last."""

    def write_whole(module: nn.Module) -> bool:
        dtypes = {t.dtype for t in _tensors(module) if t.is_floating_point()}
        if len(dtypes) == 1 and (method := CASTS.get(next(iter(dtypes)))):
            body.emit(body.method(module, method, []))
            return True
        return dtypes <= {torch.float32}

    for module in _uncovered(root, write_whole):
        for name, tensor in own_tensors(module).items():
            if tensor.dtype in CASTS and name not in module._non_persistent_buffers_set:
                reference = body.tensor(module, name)
                converted = call(f"{reference}.data.to", [values.write(tensor.dtype)])
                body.statements.append(assignment(f"{reference}.data", converted, depth=1))

    tensors = [t for t in _tensors(root) if not is_lazy(t)]
    images = [t for t in tensors if t.ndim == 4]
    is_last = all(t.is_contiguous(memory_format=torch.channels_last) for t in images)
    if is_last and not all(t.is_contiguous() for t in images) and all(t.ndim != 5 for t in tensors):
        body.emit(body.method(root, "to", [], memory_format=values.write(torch.channels_last)))


def tie(body: Body) -> None:
    """Write an assignment for each tensor that several modules share."""
    owners: dict[int, tuple[nn.Module, str]] = {}
    for module in body.modules:
        for name, tensor in own_tensors(module).items():
            owner, key = owners.setdefault(id(tensor), (module, name))
            if owner is not module or key != name:
                body.set(module, name, body.tensor(owner, key))


def freeze(root: nn.Module, body: Body) -> None:
    """Write `requires_grad_(False)` for the frozen parameters, by whole modules where possible."""

    def write_whole(module: nn.Module) -> bool:
        trains = {p.requires_grad for p in module.parameters() if is_real_or_complex(p)}
        if trains == {False}:
            body.emit(body.method(module, "requires_grad_", ["False"]))
        return len(trains) < 2

    for module in _uncovered(root, write_whole):
        for name, parameter in module.named_parameters(recurse=False):
            if is_real_or_complex(parameter) and not parameter.requires_grad:
                body.emit(call(f"{body.tensor(module, name)}.requires_grad_", ["False"]))


def set_modes(root: nn.Module, body: Body, made: Mapping[int, bool]) -> None:
    """Write the calls of `eval` and `train`. `made` has the constructors' modes, by module id."""
    modes = dict(made)
    waiting = [root]
    while waiting:
        module = waiting.pop()
        waiting += reversed(children_of(module).values())
        if modes.get(id(module), True) == module.training:
            continue
        below = list(module.modules())
        modes |= {id(part): module.training for part in below}
        if all(type(part).train is nn.Module.train for part in below):
            body.emit(body.method(module, "train" if module.training else "eval", []))
        else:  # A `train` of the user's own may do anything, such as merge weights.
            reference, part = body.reference(module), body.names.fresh("module")
            loop = f"    for {part} in {reference}.modules():\n        {part}.training = "
            body.statements.append(f"{loop}{bool(module.training)}")
