"""Makes the writes that update a model's metadata at the end of an edit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from workbench import conventions
from workbench.analysis.trace import Trace, retrace
from workbench.editing.settings import Setting, assign
from workbench.editing.widths.verify import same_computation
from workbench.model.forward_source import forward_uses
from workbench.model.read import module_at
from workbench.model.writes import tentatively
from workbench.rows.row import ancestors


class MetadataWriter:
    """Makes those writes, and collects what the edit's report needs.

    `current_pass` returns a trace of the model on `example`. Without those two, no attribute that a
    forward reads can be checked, and so none is changed.
    """

    def __init__(
        self, model: nn.Module, example: Any = None, current_pass: Callable[[], Trace] | None = None
    ) -> None:
        self._model, self._example, self._current_pass = model, example, current_pass
        self.followed: dict[str, dict[str, Any]] = defaultdict(dict)
        self.notes: list[str] = []
        # Whether a trace from before the writes is still valid.
        self.keeps_pass = True

    def write(self, settings: Iterable[Setting]) -> None:
        """Make assignments that a forward may read."""
        if assign(settings):
            self.keeps_pass = False

    def report(self, path: str, values: Mapping[str, Any]) -> None:
        """List new values of the row at `path` in the edit's report."""
        if values:
            self.followed[path].update(values)

    def is_read(self, path: str, name: str) -> bool:
        """Whether the forward of the module at `path`, or of one above it, names the attribute."""
        modules = (module_at(self._model, row) for row in (path, *ancestors(path)))
        return any(forward_uses(type(module), name) for module in modules if module is not None)

    def may_change_outputs(self, path: str, name: str) -> bool:
        """Whether a new value of the attribute might change what the model computes."""
        return self.is_read(path, name) and not conventions.ALWAYS_FOLLOWS.fullmatch(name)

    def keeps_outputs(self, settings: Sequence[Setting]) -> bool:
        """Whether a trace shows that the model computes the same with these attributes."""
        if not (risky := [s for s in settings if self.may_change_outputs(s.path, s.name)]):
            return True
        before = self._current_pass and self._example is not None and self._current_pass()
        if not before or before.failure:
            return False
        with tentatively():
            assign(risky)
            return same_computation(before, retrace(before, self._example))

    def write_attributes(self, settings: Sequence[Setting]) -> None:
        """Assign attributes of modules, and report those that are integers."""
        # A function that is given the module may read any attribute but a plain record of a width.
        is_read = any(self.is_read(p, n) or not conventions.is_width(n) for p, _, n, _ in settings)
        assign(settings)
        self.keeps_pass &= not is_read
        for path, _, name, value in settings:
            self.report(path, {name: value} if type(value) is int else {})
