"""Follows a forward pass from row to row, and from operation to operation."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench import _torch
from workbench.errors import ErrorCode, TableError, blame
from workbench.execution.in_place import InPlaceCall
from workbench.execution.observers import Observer, RowCall, Site
from workbench.execution.operations import (
    MAX_OPERATIONS,
    OperationNames,
    has_own_forward,
    operation_name,
)
from workbench.execution.source_lines import SourceLine, failing_line, frames_above, own_frames
from workbench.model.nested import shape_of
from workbench.model.read import children_of
from workbench.rows.extent import require_depth
from workbench.rows.patterns import split_operation
from workbench.rows.row import is_within, join

# Where `Module.compile` puts what is called in the module's stead.
_SLOT = "_compiled_call_impl"
# The stack that a pass takes beyond a plain one: some frames at each level, and hundreds for an
# import that torch makes in the deepest row.
_OWN_FRAMES = 1000

# By site or by path, a function from a row's output to the output that takes its place.
Patches = Mapping[Site | str, Callable[[Any], Any]]


def module_paths(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The table's paths with their modules. A shared module's children are listed once."""
    found = [("", model)]
    _add_children(model, "", found, set())
    return found


def _add_children(
    module: nn.Module, prefix: str, found: list[tuple[str, nn.Module]], seen: set[int]
) -> None:
    seen.add(id(module))
    require_depth(prefix.count(".") + 1, prefix[:-1])
    for name, child in children_of(module).items():
        found.append((prefix + name, child))
        if child._modules and id(child) not in seen:
            _add_children(child, f"{prefix}{name}.", found, seen)


def parameters_by_path(rows: Sequence[tuple[str, nn.Module]]) -> dict[str, nn.Parameter]:
    """Like `named_parameters`, but without the names that `torch.compile` puts between rows."""
    paths: dict[nn.Parameter, str] = {}
    for path, module in rows:
        for name, parameter in module.named_parameters(recurse=False):
            paths.setdefault(parameter, join(path, name))
    return {path: parameter for parameter, path in paths.items()}


class Paths(dict[int, list[str]]):
    """The paths of a model's rows, by the id of their module."""

    def __init__(self, rows: Sequence[tuple[str, nn.Module]]) -> None:
        self._counts: Counter[str] = Counter()
        for path, module in rows:
            self.setdefault(id(module), []).append(path)

    def next_of(self, module: int, caller: str) -> str:
        """A shared module's calls go in turn to its rows below the row that is calling."""
        paths = self[module]
        if len(paths) == 1:
            return paths[0]
        below = [path for path in paths if is_within(path, caller)]
        path = min(below or paths, key=self._counts.__getitem__)
        self._counts[path] += 1
        return path


class CallTracker:
    """Tells observers of the calls of a model's modules during one pass, and applies patches."""

    def __init__(
        self,
        rows: Sequence[tuple[str, nn.Module]],
        stack: list[RowCall],
        observers: Sequence[Observer],
        patches: Patches | None,
    ) -> None:
        self.modules = list({id(module): module for _, module in rows}.values())
        self.is_forward_over = False
        # What an observer or a patch has raised. The model is not to blame, and may even catch it.
        self.own_error: Exception | None = None
        self.stack, self._observers, self._patches = stack, observers, patches or {}
        self._paths = Paths(rows)
        self._counts: dict[str, int] = {}
        # Whether an observer or a patch is running, whose calls of torch are not the model's.
        self.is_observing = False
        self.on_first_call: Callable[[], object] = lambda: None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Route the modules' calls through the tracker. A pair of hooks would be twice as slow."""
        # Without gradients, torch runs an attention layer as one operation that hides its rows.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        slots = [(vars(module), vars(module).get(_SLOT)) for module in self.modules]
        for module in self.modules:
            vars(module)[_SLOT] = partial(self._call, module)
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _OWN_FRAMES)
        try:
            yield
        finally:
            if sys.getrecursionlimit() == limit + _OWN_FRAMES:  # Or an import has set its own.
                sys.setrecursionlimit(limit)
            for attributes, compiled in slots:
                if compiled is None:
                    del attributes[_SLOT]
                else:
                    attributes[_SLOT] = compiled
            torch.backends.mha.set_fastpath_enabled(fused)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_forward_over:
            for observer in self._observers:
                observer.rerun(module)
            try:
                output = module._call_impl(*args, **kwargs)
            finally:
                for observer in self._observers:
                    observer.end_rerun(module)
            is_recomputed = self._patches and _torch.current_backward_id() != -1
            return self._patched_again(module, output) if is_recomputed else output
        caller = self.stack[-1] if self.stack else None
        path = self._paths.next_of(id(module), caller.path if caller else "")
        call = RowCall(path, self.count(path), module, shape_of((*args, *kwargs.values())), caller)
        if not call.number:
            self.on_first_call()
        return self.follow(call, module._call_impl, args, kwargs)

    def _patched_again(self, module: nn.Module, output: Any) -> Any:
        """For a hand-written checkpoint, which does not tell which call it repeats."""
        paths = self._paths[id(module)]
        for key, patch in self._patches.items():
            path = key.path if isinstance(key, Site) else key
            if paths == [path] and (key == path or self._counts.get(path) == 1):
                return patch(output)
            if path in paths or (split_operation(path) or [None])[0] in paths:
                cause = "The model's own checkpointing runs it again, where it cannot be patched."
                raise TableError(f"{cause} Turn that checkpointing off.", row=path)
        return output

    def count(self, path: str) -> int:
        """The number of a row's next call."""
        number = self._counts[path] = self._counts.get(path, -1) + 1
        return number

    def follow(self, call: RowCall, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call between the observers' `enter` and `leave`, and patch its output."""
        # Each mode would cost the observers a Python call for every attribute that they read.
        tell = partial(self._observe, _torch.without_function_modes)
        if (known := tell(self._enter, call, args, kwargs)) is not None:
            return known
        patch = self._patches and (self._patches.get(call.site) or self._patches.get(call.path))
        if is_patched := callable(patch):
            in_place = self._observe(InPlaceCall, call, function, args, kwargs)
            args, kwargs = in_place.args, in_place.kwargs
        depth = len(self.stack)
        self.stack.append(call)
        output = function(*args, **kwargs)
        del self.stack[depth:]  # With any calls that ended in an error which the model caught.
        if is_patched:
            with blame(call.path):
                output = self._observe(in_place.patched, patch, output)
        return tell(self._leave, call, output)

    def _observe(self, tell: Callable[..., Any], *values: Any) -> Any:
        was_observing, self.is_observing = self.is_observing, True
        try:
            return tell(*values)
        except Exception as error:
            self.own_error = error
            raise
        finally:
            self.is_observing = was_observing

    def _enter(self, call: RowCall, args: Any, kwargs: Any) -> Any:
        for observer in self._observers:
            if (known := observer.enter(call, args, kwargs)) is not None:
                return known
        return None

    def _leave(self, call: RowCall, output: Any) -> Any:
        for observer in self._observers:
            if (other := observer.leave(call, output)) is not None:
                output = other
        return output


# The frames inside one of this are those of a row's own code.
ROW_CALL = CallTracker._call.__code__


def line_of(error: BaseException) -> SourceLine | None:
    """The line of a row's own code at which a pass failed. A kind has no such code."""
    return failing_line(error, ROW_CALL)


class OperationTracker(TorchFunctionMode):
    """Has a `CallTracker` follow what rows compute themselves, as calls of further rows."""

    def __init__(self, tracker: CallTracker, names: OperationNames) -> None:
        super().__init__()
        self._tracker, self._names = tracker, names
        self._owners = {id(module) for module in tracker.modules if has_own_forward(module)}
        self._total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stack = kwargs or {}, self._tracker.stack
        is_own = stack and id(stack[-1].module) in self._owners and not self._tracker.is_observing
        is_listed = self._total < MAX_OPERATIONS or self._names.lists_all
        name = operation_name(func, args) if is_own and is_listed else None
        frames = own_frames(frames_above(sys._getframe(1)), ROW_CALL) if name else []
        if not (name and frames):
            return func(*args, **kwargs)
        if stack[-1].operation:  # It ended in an error that the model caught.
            stack.pop()
        given = shape_of((*args, *kwargs.values()))
        if given is None:
            # Only the result tells `torch.zeros` from `torch.device`.
            if not isinstance(result := func(*args, **kwargs), torch.Tensor):
                return result
            func = partial(_constant, result)
        elif name == "setitem":
            func = _set_item
        owner = stack[-1]
        operation = self._names.find(owner.path, name, frames)
        number = self._count(operation.path)
        call = RowCall(operation.path, number, owner.module, given, owner, operation)
        return self._tracker.follow(call, func, args, kwargs)

    def _count(self, path: str) -> int:
        self._total += 1
        if self._total > MAX_OPERATIONS:
            self._tracker.own_error = error = TableError(
                f"The pass runs more than {MAX_OPERATIONS:,} operations, which is too many to "
                "list. Look at a part of the model, or give it a shorter example.",
                code=ErrorCode.TOO_MANY_OPERATIONS,
            )
            raise error
        return self._tracker.count(path)


def _constant(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    """An assignment's output is the tensor that it has changed."""
    tensor[index] = value
    return tensor
