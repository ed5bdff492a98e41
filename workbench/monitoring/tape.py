"""Records how a loop gets from its calls of the model to its loss, so that this can be repeated.

A torch function mode is on from the return of the model until `backward`. It notes only the calls
that use what the model returned. Each tensor refers to the call that made it, so the record of
anything that the loop drops is freed with it. Once nothing is left, the mode is switched off at the
next call of a module or reading of the run. It cannot take itself off, nor can a finaliser safely.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from workbench import _torch
from workbench.execution.calls import ROW_CALL
from workbench.execution.source_lines import SourceLine, is_library_code
from workbench.model.nested import map_tensors, tensors_in
from workbench.model.read import is_compiled
from workbench.monitoring import hooks
from workbench.monitoring.facts import Place, is_users
from workbench.monitoring.wrapping import Function, Wrapping

# A longer chain of calls starts afresh, so that a running total keeps only so many batches alive.
_MAX_DEPTH = 2000
# It marks the places of tensors among a call's arguments.
_BLANK = torch.empty(0, device="cpu")
_LOSSES = ("cross_entropy", "kl_div", "_loss", "_with_logits")
# These take a tensor's values out of the graph, as Python's or NumPy's numbers or as a tensor.
_ESCAPES = (Tensor.item, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__float__)
_DETACHES = (Tensor.detach, vars(Tensor.__bases__[0])["data"].__get__)
_numbers = count()


class Caller(NamedTuple):
    """The innermost frame of the user's code, and whether it made a call itself."""

    code: CodeType
    offset: int
    is_direct: bool

    @property
    def place(self) -> Place:
        return Place.of(SourceLine.at(self.code, self.offset))


def caller_of(frame: FrameType | None, end: tuple[str, ...]) -> Caller | None:
    """It is None if a frame of a module whose name starts as one of `end` comes first."""
    is_direct = True
    while frame is not None:
        is_library = is_library_code(code := frame.f_code)
        if not is_library and is_users(code):
            return Caller(code, frame.f_lasti, is_direct)
        if str(frame.f_globals.get("__name__")).startswith(end):
            return None
        is_direct = is_direct and is_library and code is not ROW_CALL
        frame = frame.f_back
    return None


def is_loss_function(function: Any) -> bool:
    """Whether it is one of the losses in `torch.nn.functional`."""
    is_torchs = getattr(function, "__module__", None) == "torch.nn.functional"
    return is_torchs and function.__name__.endswith(_LOSSES)


class Constant:
    """An operand from outside the record, such as a batch. A parameter is not kept alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.has_graph = tensor.requires_grad
        self.is_new_leaf = self.has_graph and not self.is_parameter and tensor.grad_fn is None
        self.original = weakref.ref(tensor)
        # The shape of the tensor that it is a view of, if its values are in the same order.
        self.base_shape: tuple[int, ...] = ()
        if (base := tensor._base) is not None and not (base.is_nested or tensor.is_nested):
            is_in_order = (
                base.layout is torch.strided and base.is_contiguous() and tensor.is_contiguous()
            )
            self.base_shape = tuple(base.shape) if is_in_order else ()
        self._alias = None if self.is_parameter else tensor.detach()

    @property
    def tensor(self) -> Tensor:
        if (found := self.original() if self._alias is None else self._alias) is None:
            raise ReferenceError("A parameter that the loss used has been freed.")
        return found


class Value(NamedTuple):
    """One of the tensors that a recorded call returned."""

    entry: "Entry"
    position: int


Operand = Value | Constant


@dataclass(eq=False, slots=True)
class Entry:
    """One call of a function of torch, or of a row, for which `function` is a weak reference."""

    function: Any
    # The positional and keyword arguments, with a blank for each of the operands.
    template: tuple[tuple[Any, ...], dict[str, Any]]
    operands: list[Operand]
    caller: Caller | None
    device: torch.device
    # For a row, the state of the device's random generator before the call.
    random_state: Tensor | None = None
    depth: int = 0
    number: int = field(default_factory=_numbers.__next__)
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = None
    # Whether a result requires a gradient, and whether values had left the graph before the call.
    is_differentiable: bool = False
    follows_escape: bool = False

    @property
    def is_row(self) -> bool:
        return isinstance(self.function, weakref.ref)

    @property
    def row(self) -> nn.Module:
        if (module := self.function()) is None:
            raise ReferenceError("A row that the loop called has been freed.")
        return cast(nn.Module, module)

    def arguments(self, resolve: Callable[[Operand], Any]) -> tuple[Any, dict[str, Any]]:
        operands = iter(self.operands)
        args, kwargs = map_tensors(lambda _: resolve(next(operands)), self.template)
        return args, kwargs

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """Restore the call's random state and autocast. Use it only in isolation."""
        if self.random_state is not None and self.device.type == "cpu":
            torch.set_rng_state(self.random_state)
        elif self.random_state is not None:
            torch.get_device_module(self.device).set_rng_state(self.random_state, self.device)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            yield


def entries_behind(value: Value) -> list[Entry]:
    """The calls that a value depends on, in the order in which they were made."""
    found, seen = [value.entry], {value.entry}
    for entry in found:
        for operand in entry.operands:
            if isinstance(operand, Value) and operand.entry not in seen:
                seen.add(operand.entry)
                found.append(operand.entry)
    return sorted(found, key=lambda entry: entry.number)


def data_of(entries: Iterable[Entry]) -> list[Constant]:
    """The constants of some calls, without parameters."""
    operands = (operand for entry in entries for operand in entry.operands)
    return [each for each in operands if isinstance(each, Constant) and not each.is_parameter]


def target_of(entries: Sequence[Entry]) -> Constant | None:
    """The target among the constants of a loss: that of one of torch's losses, or the first."""
    known = data_of(entry for entry in entries if is_loss_function(entry.function))
    return next((each for each in (*known, *data_of(entries)) if each.tensor.ndim), None)


class Tape(TorchFunctionMode):
    """The record of one model's calls, and of what has been computed from their outputs."""

    def __init__(self) -> None:
        super().__init__()
        # By a tensor's id. The weak reference removes the item when the tensor is freed.
        self._values: dict[int, tuple[Value, weakref.ref[Tensor]]] = {}
        # The thread that is between a call of the model and `backward`, or 0.
        self._thread = 0
        # The id of another module, which is running without the mode.
        self._paused_for = 0
        self._has_escaped = False
        self._random_state: Tensor | None = None
        self._device = torch.device("cpu")
        # The device's type, if autocast knows it.
        self._casts_on: str | None = "cpu"
        # The latest number that could be differentiated, which a loop may never get to do.
        self.latest: tuple[Value, Tensor] | None = None

    def value_of(self, tensor: Tensor) -> Value | None:
        found = self._values.get(id(tensor))
        return found[0] if found else None

    def pause(self) -> None:
        """Switch the mode off for a call of the model."""
        _torch.remove_function_mode(self)
        self._paused_for = -1

    def row_began(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            self._casts_on = device.type if torch.amp.is_autocast_available(device.type) else None
        self._random_state = None
        if self._casts_on == "cpu":
            self._random_state = torch.get_rng_state()
        elif device.type != "meta":
            self._random_state = torch.get_device_module(device).get_rng_state(device)

    def row_ended(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._paused_for, self._has_escaped = 0, False
        if torch.is_grad_enabled():
            entry = self._entry(weakref.ref(module), args, kwargs, sys._getframe())
            entry.random_state = self._random_state
            entry.caller = entry.caller and Caller(*entry.caller[:2], is_direct=False)
            self._note(entry, tensors_in(output))
            self._thread = threading.get_ident()
            hooks.listen(self)
            _backward.add(self)
        self.stop_if_idle()
        if self._thread == threading.get_ident():
            _torch.add_function_mode(self)

    def stop(self) -> None:
        """Switch the mode off until the model is next called."""
        self._thread = 0
        _torch.remove_function_mode(self)
        hooks.stop_listening(self)

    def stop_if_idle(self) -> None:
        """Stop if the loop has dropped all that the model returned, so that no loss can come."""
        if not self._values and self._thread == threading.get_ident():
            self.stop()

    def clear(self) -> None:
        """Forget how the tensors so far were made. Entries that have been handed out stay valid."""
        self._values.clear()
        self.latest = None

    def close(self) -> None:
        self.stop()
        self.clear()
        _backward.remove(self)

    def enter(self, module: nn.Module, args: Any) -> None:
        """Another model, such as a teacher, takes its fast paths only without a mode."""
        if not self._paused_for:
            self.stop_if_idle()
        if self._paused_for or self._thread != threading.get_ident():
            return
        is_derived = self._is_derived(args)
        if not torch.is_grad_enabled():
            self._has_escaped, is_derived = self._has_escaped or is_derived, False
        if is_compiled(module) or not (is_derived or type(module).__name__.endswith("Loss")):
            self._paused_for = id(module) * _torch.remove_function_mode(self)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._paused_for == id(module) and self._thread == threading.get_ident():
            self._paused_for = 0
            _torch.add_function_mode(self)

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        made = tensors_in(args[0] if func is Tensor.__setitem__ else result)
        if made and self._thread and (self._is_derived(args) or self._is_derived(kwargs)):
            self._note(self._entry(func, args, kwargs, sys._getframe(1)), made)
        elif func in _ESCAPES:
            self._has_escaped |= id(args[0]) in self._values or args[0].requires_grad
        elif func in _DETACHES:
            self._has_escaped |= args[0].requires_grad
        return result

    def _is_derived(self, arguments: Any) -> bool:
        return not self._values.keys().isdisjoint(map(id, tensors_in(arguments)))

    def _entry(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Entry:
        operands: list[Operand] = []
        depth = 0

        def blank(tensor: Tensor) -> Tensor:
            nonlocal depth
            if value := self.value_of(tensor):
                depth = max(depth, value.entry.depth)
            operands.append(value or Constant(tensor))
            return _BLANK

        template = map_tensors(blank, (args, kwargs))
        caller = caller_of(frame, ("workbench.training",))
        entry = Entry(function, template, operands, caller, self._device)
        entry.depth, entry.follows_escape = depth + 1, self._has_escaped
        if self._casts_on and torch.is_autocast_enabled(self._casts_on):
            entry.autocast = torch.get_autocast_dtype(self._casts_on)
        return entry

    def _note(self, entry: Entry, made: list[Tensor]) -> None:
        for position, tensor in enumerate(made):
            if entry.depth > _MAX_DEPTH or isinstance(tensor, nn.Parameter):
                self._values.pop(id(tensor), None)
                continue
            value, forget = Value(entry, position), partial(self._values.pop, id(tensor))
            self._values[id(tensor)] = value, weakref.ref(tensor, forget)
            entry.is_differentiable |= tensor.requires_grad
            if tensor.ndim == 0 and tensor.requires_grad:
                self.latest = value, tensor.detach()


def _wrap_backward(original: Function) -> Function:
    @_torch.never_compiled
    def backward(*args: Any, **kwargs: Any) -> Any:
        for tape in () if is_compiling() else _backward.listeners:
            if tape._thread == threading.get_ident():
                tape.stop()
        return original(*args, **kwargs)

    return backward


# A mode cannot be taken off while it handles a call, as it would handle this one.
_backward = Wrapping[Tape]({(Tensor, "backward"): _wrap_backward})
