"""An edit to live modules as a list of reversible writes. It holds only what it displaced."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from workbench.rows.errors import TableError

_ABSENT = object()


class Swap:
    """Makes a dict hold `wanted`, in its order. Calling it again puts everything back."""

    def __init__(self, target: dict[str, Any], wanted: Mapping[str, Any]) -> None:
        self._target = target
        self._order = list(wanted)
        self.held = {
            key: wanted.get(key, _ABSENT)
            for key in (*target, *wanted)
            if wanted.get(key, _ABSENT) is not target.get(key, _ABSENT)
        }

    def __bool__(self) -> bool:
        return bool(self.held) or self._order != list(self._target)

    def __call__(self) -> None:
        current = dict(self._target)
        merged = current | self.held
        keys = [*self._order, *merged]
        self.held = {key: current.get(key, _ABSENT) for key in self.held}
        self._order = list(current)
        self._target.clear()
        self._target.update((k, merged[k]) for k in keys if merged.get(k, _ABSENT) is not _ABSENT)


class ChildSwap(Swap):
    """A swap of a module's children, which refuses if other code has rearranged them since."""

    def __init__(self, parent: nn.Module, wanted: Mapping[str, nn.Module | None]) -> None:
        super().__init__(parent._modules, wanted)
        self._left = list(self._target.items())

    def __call__(self) -> None:
        if list(self._target.items()) != self._left:
            raise TableError("Other code has changed the same rows since, so this would lose work.")
        super().__call__()
        self._left = list(self._target.items())


class Freeze:
    """Turns a parameter's `requires_grad` over."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter

    def __call__(self) -> None:
        self._parameter.requires_grad_(not self._parameter.requires_grad)


class Retype:
    """Changes a module's class, to another of the same kind."""

    def __init__(self, module: nn.Module, cls: type[nn.Module]) -> None:
        self._module = module
        self._cls = cls

    def __call__(self) -> None:
        self._module.__class__, self._cls = self._cls, type(self._module)


Write = Swap | Freeze | Retype


def perform(writes: Sequence[Write]) -> list[Write]:
    """Make all the writes or none. Returns the writes that undo them."""
    done: list[Write] = []
    try:
        for write in writes:
            write()
            done.append(write)
    except BaseException:
        for write in reversed(done):
            write()
        raise
    return done[::-1]


def holdings(writes: Sequence[Write]) -> Iterator[dict[str, Any]]:
    """The displaced values that performing the writes would put back."""
    return (write.held for write in writes if isinstance(write, Swap))
