"""A document's unsaved edits, which the browser keeps in case the kernel dies."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from workbench.errors import TableError
from workbench.execution.calls import module_paths
from workbench.files import definition
from workbench.model.read import read
from workbench.rows.notes import with_notes
from workbench.rows.row import SHARED, Row, walk
from workbench.session.session import Session
from workbench.widgets.lab.lines import TextRow


class Draft:
    """`lines` are all the rows, or None for the file's. `patch` replaces some, by position."""

    def __init__(self, session: Session, sources: Mapping[str, str | None] | None = None) -> None:
        """Without `sources`, the file has each row's weights under the path that it has now."""
        self._session = session
        self._sources: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()
        for path, module in reversed(module_paths(session.model)):
            self._sources[module] = path if sources is None else sources.get(path)
        self._patch: dict[int, TextRow] = {}

    def news(self) -> dict[str, Any]:
        """What the last edit has changed in it. That is little, if it was made in an excerpt."""
        survey = self._session.survey
        with suppress(TableError):
            if survey and survey.news:
                extent, root, _ = survey.news
                lines = self._lines(root)[extent.start - extent.stop :]
                if not any("'@same'" in line.options for line in lines):  # Its ids are its own.
                    self._patch.update(enumerate(lines, extent.start))
                    return {"patch": self._patch}
        return self.whole()

    def whole(self) -> dict[str, Any]:
        try:
            lines = self.lines()
        except TableError:  # It has a large tensor as an attribute, which text cannot hold.
            return {}
        self._patch = {}
        return {"lines": lines, "patch": self._patch}

    def lines(self) -> list[TextRow]:
        return self._lines(read(self._session.model))

    def _lines(self, root: Row) -> list[TextRow]:
        lines = []
        for (_, _, row), (depth, *cells) in zip(
            walk(with_notes(root)), definition.cells(root).values(), strict=True
        ):
            source = (
                None if row.module == SHARED or row.live is None else self._sources.get(row.live)
            )
            lines.append(TextRow(str(depth), *cells)._replace(source=source).with_notes(row.notes))
        return lines
