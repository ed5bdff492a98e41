"""Loads what a save has written, and compares it with the model before the old file is replaced."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from workbench.editing.configs.outline import are_close
from workbench.errors import ErrorCode, TableError, first_line
from workbench.execution.difference import TOLERANCES, Precision
from workbench.execution.isolation import Copies, Sandbox, devices_of, isolate
from workbench.execution.run import Verbatim, run
from workbench.memory import CPU, OutOfMemory, is_out_of_memory, require_memory, size_of
from workbench.model.arguments import Arguments
from workbench.model.devices import call_arguments, model_placement
from workbench.model.nested import map_tensors, tensors_in
from workbench.out_of_memory import recovering_memory
from workbench.rows.options import format_shape
from workbench.seeds import keep_random_state, seeded

# The bytes of a copy that are worth the time of a garbage collection.
_LARGE = 2**26
_FIXED = "The first axis of its input, usually the batch, is fixed at the example's size."
# Runs a saved model on positional and keyword arguments, and returns its output.
Runner = Callable[[Arguments], Any]


@dataclass(frozen=True)
class Verdict:
    """What is known about a saved model, in whole sentences."""

    text: str = ""
    # Whether the user must be told, since it is less than what saving promises.
    is_doubtful: bool = False

    def __str__(self) -> str:
        return self.text

    def adding(self, text: str, *, is_doubtful: bool = False) -> "Verdict":
        return Verdict(f"{self.text} {text}".strip(), self.is_doubtful or is_doubtful)


class CannotCheck(Exception):
    """The saved model cannot be run here, which says nothing against it. The text is a clause."""


@dataclass(frozen=True)
class Saved:
    """How to load a draft, and what to expect of it."""

    # Returns a module, or else a function that runs it.
    load: Callable[[], nn.Module | Runner]
    # Whether it has the model's tensors under the same names, to be compared without an example.
    has_tensors: bool = False
    # An exporter may fix the batch size, and rearranges the arithmetic.
    is_exported: bool = False


def check(model: nn.Module, example: Any, saved: Saved) -> Verdict:
    """Compare a draft with its model. A difference raises a TableError."""
    if example is None and not saved.has_tensors:
        return Verdict("It was not checked, since there is no example.")
    size, device = size_of(_tensors(model).values()), model_placement(model).device
    try:
        for place in {CPU, device}:
            require_memory(size, place, "a second copy of the weights needs", "")
        with (
            keep_random_state(devices_of(model.modules())),
            warnings.catch_warnings(action="ignore"),
            recovering_memory(),
        ):
            return _compare(model, example, saved)
    except (OutOfMemory, CannotCheck) as error:
        has_run_out = isinstance(error, OutOfMemory) and error.__cause__
        cause = "there is not enough memory" if has_run_out else first_line(error).rstrip(". ")
        return Verdict(f"It was saved without a check, since {cause}.", is_doubtful=True)
    finally:
        # The copy may be part of a cycle. If it maps the draft, Windows cannot move that.
        if size > _LARGE or sys.platform == "win32":
            gc.collect()


def _compare(model: nn.Module, example: Any, saved: Saved) -> Verdict:
    with _failing("it does not load again"):
        copy = saved.load()
    if isinstance(copy, nn.Module):
        if saved.has_tensors:
            with in_eval_mode(model):  # As the copy is.
                _require_same_tensors(model, copy)
        _place_like(copy, model)
    if example is None:
        return Verdict("It loads again with the same weights. There is no example to run.")
    arguments = call_arguments(example, model)
    try:
        expected = outputs_of(model, arguments)
    except TableError as error:
        raise CannotCheck(f"the model fails on the example: {first_line(error)}") from None
    if not expected:
        raise CannotCheck("the model returns no tensors")
    with _failing("it fails on the example"):
        found = outputs_of(copy, arguments)
    verdict = _judge(model, arguments, expected, found, saved, "the example")
    if not saved.is_exported or (larger := with_other_batch(model, arguments)) is None:
        return verdict
    try:
        found = outputs_of(copy, larger)
    except Exception as error:  # It refuses the size, as an exported program may.
        if is_out_of_memory(error):
            raise
        return verdict.adding(_FIXED, is_doubtful=True)
    _judge(model, larger, outputs_of(model, larger), found, saved, "a batch of another size")
    return verdict.adding("So do those for another batch size.")


def _judge(
    model: nn.Module,
    arguments: Arguments,
    expected: Sequence[Tensor],
    found: Sequence[Tensor],
    saved: Saved,
    batch: str,
) -> Verdict:
    shapes = [", ".join(format_shape(t.shape) for t in each) for each in (found, expected)]
    weights = list(_tensors(model).values())
    dtypes = {t.dtype for t in (*weights, *expected)} & TOLERANCES.keys() or {torch.float32}
    device = model_placement(model).device or CPU
    precision = Precision(device, max(dtypes, key=TOLERANCES.__getitem__))
    limit = precision.tolerance(model, weights)
    limit = max(limit, 10 * TOLERANCES[torch.float32]) if saved.is_exported else limit
    if shapes[0] != shapes[1]:
        raise _refusal(f"its outputs for {batch} are {shapes[0]} instead of {shapes[1]}")
    if (error := precision.difference(expected, found).error) <= limit:
        agree = f"agree to {error:.0e}" if error else "are the same"
        return Verdict(f"It was loaded again, and its outputs for {batch} {agree}.")
    again = outputs_of(model, arguments, seed=1)
    if saved.is_exported and precision.difference(expected, again).error > limit:
        raise CannotCheck("the model's outputs are random")
    raise _refusal(f"its outputs for {batch} differ from the model's, by {error:.2g} of their size")


def _refusal(clause: str) -> TableError:
    cause = f"The model was not saved, since the result was checked and {clause.rstrip('.')}."
    return TableError(cause, code=ErrorCode.CHECK_FAILED)


@contextmanager
def _failing(clause: str) -> Iterator[None]:
    """Another library's loader, or the user's own code, may raise any kind of error."""
    try:
        yield
    except (OutOfMemory, CannotCheck):
        raise
    except Exception as error:
        if is_out_of_memory(error.__cause__ or error):
            raise CannotCheck("there is not enough memory") from None
        raise _refusal(f"{clause}: {first_line(error)}") from error


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = chain(model.named_parameters(), model.named_buffers())
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named}


def _require_same_tensors(model: nn.Module, copy: nn.Module) -> None:
    listings = copy.named_parameters, copy.named_buffers
    loaded = {name: t for listing in listings for name, t in listing(remove_duplicate=False)}
    for name, tensor in _tensors(model).items():
        found = loaded.get(name)
        if found is None or found.is_meta or found.shape != tensor.shape:
            raise _refusal(f"it loads without {name}, or with another shape for it")
        is_plain = type(tensor.data) is Tensor and tensor.layout is torch.strided
        if is_plain and not (torch.equal(tensor.cpu(), found.cpu()) or are_close(tensor, found)):
            raise _refusal(f"it loads with other values in {name}")


def _place_like(copy: nn.Module, model: nn.Module) -> None:
    """Give the copy the model's device, and the dtypes that its library may have dropped."""
    tensors = _tensors(model)
    if device := model_placement(model).device:
        nn.Module.to(copy, device)
    for name, tensor in _tensors(copy).items():
        if name in tensors and tensors[name].dtype != tensor.dtype:
            tensor.data = tensor.data.to(tensors[name].dtype)


@contextmanager
def in_eval_mode(model: nn.Module, example: Any = None) -> Iterator[Sandbox]:
    """Isolate a model in eval mode. A `train` of the user's own may write, as to merge weights."""
    homes = (type(module).train.__module__.partition(".")[0] for module in model.modules())
    copies: Copies = "buffers" if {*homes} <= {"torch", "transformers"} else "all"
    with isolate(model, copies, example) as sandbox:
        model.eval()
        yield sandbox


def outputs_of(model: nn.Module | Runner, arguments: Arguments, seed: int = 0) -> list[Tensor]:
    """The tensors that a model returns in eval mode. The model and the arguments do not change."""
    args, kwargs = map_tensors(torch.clone, arguments)
    with seeded(seed, {tensor.device for tensor in tensors_in(arguments)}), torch.no_grad():
        if not isinstance(model, nn.Module):
            return tensors_in(model((args, kwargs)))
        with in_eval_mode(model, (args, kwargs)) as sandbox:
            output = run(sandbox, Verbatim(args, kwargs), tensors="shared").output
            return [tensor.clone() for tensor in tensors_in(output)]


def runs_on(model: nn.Module, arguments: Arguments) -> bool:
    try:
        outputs_of(model, arguments)
    except TableError:
        return False
    return True


def with_other_batch(model: nn.Module, arguments: Arguments) -> Arguments | None:
    """The arguments with more samples along the first axis, if the model takes those."""
    size = batch_size(arguments)
    # An example of one sample is exported with two.
    larger = resized(arguments, 0, max(size + 1, 3)) if size else None
    return larger if larger and runs_on(model, larger) else None


def batch_size(arguments: Arguments, axis: int = 0) -> int:
    """The size of that axis in the first tensor that has it, or 0."""
    return next((t.shape[axis] for t in tensors_in(arguments) if t.ndim > axis), 0)


def resized(arguments: Arguments, axis: int, size: int) -> Arguments:
    """The arguments with their samples repeated, in each tensor that has the batch's size."""
    old = batch_size(arguments, axis)

    def resize(tensor: Tensor) -> Tensor:
        if tensor.ndim <= axis or tensor.shape[axis] != old:
            return tensor
        return tensor.index_select(axis, torch.arange(size, device=tensor.device) % old)

    found: Arguments = map_tensors(resize, arguments)
    return found
