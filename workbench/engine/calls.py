"""Follows a forward pass from row to row."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.engine import interrupts
from workbench.engine.nested import shape_of
from workbench.engine.read import children_of
from workbench.engine.recurrent import portable_rnns
from workbench.rows.extent import require_depth
from workbench.rows.row import is_within, join

# Where `Module.compile` puts what is called in the module's stead.
_SLOT = "_compiled_call_impl"


class Call(NamedTuple):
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
            require_depth(path.count(".") + 1, path)
            for name, child in children_of(module).items() if module._modules else ():
                visit(join(path, name), child)

    visit("", model)
    return found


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
    """Reports the calls of a model's modules during one pass."""

    def __init__(
        self,
        rows: Sequence[tuple[str, nn.Module]],
        on_output: Callable[[Call, Any], None] | None = None,
        on_input: Callable[..., Any] | None = None,
    ) -> None:
        """Where `on_input` gives something, that is the output, and the module does not run."""
        # The calls under way. After an error, the last one is where it arose.
        self.stack: list[Call] = []
        self._model, self._modules = rows[0][1], list({id(m): m for _, m in rows}.values())
        self._on_output, self._on_input = on_output, on_input
        self._paths = Paths(rows)

    @property
    def running(self) -> str | None:
        """The path of the row whose own code is running, if any is."""
        return self.stack[-1].path if self.stack else None

    @interrupts.held()
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One forward pass. Later calls, such as a checkpoint's recomputation, are not reported."""
        # Without gradients, torch runs an attention layer as one operation that hides its rows.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        # A pair of hooks on each module would cost twice the time.
        slots = [(vars(module), vars(module).get(_SLOT)) for module in self._modules]
        for module in self._modules:
            vars(module)[_SLOT] = partial(self._call, module)
        try:
            with portable_rnns(self._modules), interrupts.released():
                return self._model(*args, **kwargs)
        finally:
            for attributes, compiled in slots:
                if compiled is None:
                    del attributes[_SLOT]
                else:
                    attributes[_SLOT] = compiled
            torch.backends.mha.set_fastpath_enabled(fused)

    def failed(self, example: Any) -> Call:
        """The call in which the pass raised an error."""
        return self.stack[-1] if self.stack else Call("", self._model, shape_of(example))

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        depth = len(self.stack)
        path = self._paths.next_of(id(module), self.stack[-1].path if depth else "")
        call = Call(path, module, shape_of((*args, *kwargs.values())))
        if self._on_input and (known := self._on_input(call, args, kwargs)) is not None:
            return known
        self.stack.append(call)
        output = module._call_impl(*args, **kwargs)
        del self.stack[depth:]  # With any calls that ended in an error which the model caught.
        if self._on_output:
            self._on_output(call, output)
        return output
