"""Initialises the children that a kind makes itself, such as a transformer's layers.

Their values come from the kind's own constructor, which may initialise them in its own way.
"""

from collections.abc import Callable
from functools import cache, reduce

from torch import nn

from workbench.catalog.kind import Kind
from workbench.catalog.registry import kind_of
from workbench.rows.options import same_options
from workbench.rows.row import Row, ancestors


class Owners:
    """The rows whose kinds make their own children. Each is constructed at most once."""

    def __init__(self) -> None:
        self._owners: dict[str, tuple[nn.Module, Callable[[], nn.Module]]] = {}

    def add(self, path: str, kind: Kind, row: Row, blank: nn.Module) -> None:
        """Register the row at `path`. `blank` is its module on the meta device."""
        self._owners[path] = blank, cache(lambda: kind.construct(row.plain_options))

    def find(self, path: str, fits: Callable[[nn.Module], bool], *, real: bool) -> nn.Module | None:
        """The module that the outermost owner puts at `path`, if it `fits`.

        With `real` it has initialised weights. Otherwise it is on the meta device.
        """
        for above in reversed([path, *ancestors(path)]):
            if above in self._owners:
                blank, construct = self._owners[above]
                names = [name for name in path[len(above) :].split(".") if name]
                if (part := _below(blank, names)) is not None and fits(part):
                    return _below(construct(), names) if real else part
        return None

    def construct(self, path: str, kind: Kind, row: Row, blank: nn.Module) -> nn.Module:
        """The row's module with initialised weights, from its owner if it has one."""

        def fits(part: nn.Module) -> bool:
            return part is blank or (
                kind_of(type(part)) is kind
                and same_options(kind.read_options(part), kind.read_options(blank))
            )

        found = self.find(path, fits, real=True)
        return kind.construct(row.plain_options) if found is None else found


def _below(module: nn.Module | None, names: list[str]) -> nn.Module | None:
    return reduce(
        lambda part, name: None if part is None else part._modules.get(name), names, module
    )
