"""Follows a forward pass from row to row."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.engine.nested import shape_of
from workbench.engine.read import children_of
from workbench.rows.row import is_within, join


@dataclass(frozen=True)
class Call:
    path: str
    module: nn.Module
    input: Any


def module_paths(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The table's paths with their modules. A shared module's children are listed once."""
    found: list[tuple[str, nn.Module]] = []
    seen: set[int] = set()

    def visit(path: str, module: nn.Module) -> None:
        found.append((path, module))
        if id(module) not in seen:
            seen.add(id(module))
            for name, child in children_of(module).items():
                visit(join(path, name), child)

    visit("", model)
    return found


class CallTracker:
    """Hooks every module of a model. Use it in a sandbox, which takes the hooks away again."""

    def __init__(self, model: nn.Module, on_output: Callable[[Call, Any], None]) -> None:
        # The calls under way. After an error, the last one is where it arose.
        self.stack: list[Call] = []
        self._model = model
        self._on_output = on_output
        self._running = False
        self._paths: dict[int, list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        for path, module in module_paths(model):
            if id(module) not in self._paths:
                module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(self._leave)
            self._paths[id(module)].append(path)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One forward pass. Later calls, such as a checkpoint's recomputation, are not reported."""
        self._running = True
        try:
            return self._model(*args, **kwargs)
        finally:
            self._running = False

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._running:
            self.stack.append(Call(self._path_of(module), module, shape_of((args, kwargs))))

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        # Calls above this one ended in an error that the model itself caught.
        while self._running and self.stack:
            call = self.stack.pop()
            if call.module is module:
                self._on_output(call, output)
                return

    def _path_of(self, module: nn.Module) -> str:
        """A shared module's calls go in turn to its rows below the row that is calling."""
        paths = self._paths[id(module)]
        caller = self.stack[-1].path if self.stack else ""
        path = min(
            [p for p in paths if is_within(p, caller)] or paths, key=self._counts.__getitem__
        )
        self._counts[path] += 1
        return path
