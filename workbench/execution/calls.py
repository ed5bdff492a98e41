"""Follows a forward pass from row to row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.execution.observers import Observer, RowCall, Site
from workbench.model.nested import shape_of
from workbench.model.read import children_of
from workbench.rows.extent import require_depth
from workbench.rows.row import is_within

# Where `Module.compile` puts what is called in the module's stead.
_SLOT = "_compiled_call_impl"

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
        self._stack, self._observers, self._patches = stack, observers, patches
        self._paths = Paths(rows)
        self._counts: dict[str, int] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Route the modules' calls through the tracker. A pair of hooks would be twice as slow."""
        # Without gradients, torch runs an attention layer as one operation that hides its rows.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        slots = [(vars(module), vars(module).get(_SLOT)) for module in self.modules]
        for module in self.modules:
            vars(module)[_SLOT] = partial(self._call, module)
        try:
            yield
        finally:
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
            return module._call_impl(*args, **kwargs)
        stack = self._stack
        depth, caller = len(stack), stack[-1] if stack else None
        path = self._paths.next_of(id(module), caller.path if caller else "")
        number = self._counts[path] = self._counts.get(path, -1) + 1
        call = RowCall(path, number, module, shape_of((*args, *kwargs.values())), caller)
        try:
            for observer in self._observers:
                if (known := observer.enter(call, args, kwargs)) is not None:
                    return known
        except Exception as error:
            self.own_error = error
            raise
        stack.append(call)
        output = module._call_impl(*args, **kwargs)
        del stack[depth:]  # With any calls that ended in an error which the model caught.
        try:
            if self._patches and (patch := self._patches.get(call.site, self._patches.get(path))):
                output = patch(output)
            for observer in self._observers:
                observer.leave(call, output)
        except Exception as error:
            self.own_error = error
            raise
        return output
