"""The part of the inspector that shows what feeds a row, and an operation's line of source."""

import linecache
from collections.abc import Callable, Mapping
from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.execution.operations import Operation
from workbench.execution.source_lines import SourceLine
from workbench.widgets.views import button, set_class

_MOST_FEEDERS = 12
# The lines of context on each side of the expression.
_CONTEXT = 2


class Origin:
    """Has a button for each row that feeds the selected one, which selects that row."""

    def __init__(self, command: Callable[..., object]) -> None:
        self._command = command
        self._label = widgets.HTML()
        tooltip = "This takes one more pass of the example"
        self._ask = button("feeders", command, "Show what feeds it", tooltip).add_class("wb-path")
        # They are reused, since making a widget is slow.
        self._buttons: list[widgets.Button] = []
        self._keys: list[str] = []
        self._feeders = widgets.Box([self._label, self._ask]).add_class("wb-feeders-list")
        self._source = widgets.HTML().add_class("wb-source")
        self.widget = widgets.VBox([self._feeders, self._source])

    def show_source(self, operation: Operation | None) -> None:
        self._source.value = _source_html(operation) if operation else ""

    def show_feeders(self, keys: Mapping[str, str] | None, *, is_called: bool) -> None:
        """The keys of the feeding rows by path, or None if that is not known yet."""
        set_class(self._feeders, "wb-hidden", not is_called)
        set_class(self._ask, "wb-hidden", keys is not None)
        paths, self._keys = list(keys or ())[:_MOST_FEEDERS], list((keys or {}).values())
        label = (
            f"Fed by {len(self._keys)} rows, first" if len(paths) < len(self._keys) else "Fed by"
        )
        self._label.value = "" if keys is None else label if keys else "No other row feeds it."
        for at in range(len(self._buttons), len(paths)):
            made = button("path", partial(self._locate, at), "", "Select this row")
            self._buttons.append(made)
            self._feeders.children += (made,)
        for each, path in zip(self._buttons, paths, strict=False):
            each.description = path or "the input"
        for at, each in enumerate(self._buttons):
            set_class(each, "wb-hidden", at >= len(paths))

    def _locate(self, at: int, _: str) -> None:
        for key in self._keys[at : at + 1]:  # The click may arrive after another selection.
            self._command("locate", {"key": key})


def _source_html(operation: Operation) -> str:
    *callers, line = operation.lines
    places = [f"{each.place} in {each.code.co_name}" for each in (line, *reversed(callers))]
    heading = f'<small title="{escape(line.code.co_filename)}">{escape(places[0])}</small>'
    listing = f"<pre>{_marked(line)}</pre>" if line.lines else "<small>It has no source.</small>"
    return heading + listing + "".join(f"<small>from {escape(p)}</small>" for p in places[1:])


def _marked(line: SourceLine) -> str:
    """The lines around an expression, with their numbers, and without their common indent."""
    source, span = linecache.getlines(line.code.co_filename), line.span
    first = max(span.lineno - _CONTEXT, line.code.co_firstlineno)
    numbers = range(min(first, span.lineno), min(span.end_lineno + _CONTEXT, len(source)) + 1)
    texts = {number: text for number in numbers if (text := source[number - 1].rstrip())}
    indent, shown = min((len(text) - len(text.lstrip()) for text in texts.values()), default=0), []
    for number, text in texts.items():
        before, expression, after = line.split(number, text)
        marked = f"<mark>{escape(expression)}</mark>" if expression else ""
        shown.append(f'<code data-line="{number}">{escape(before[indent:])}{marked}')
        shown.append(f"{escape(after)}</code>")
    return "".join(shown)
