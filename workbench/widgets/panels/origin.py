"""The part of the inspector that shows what feeds a row, and an operation's line of source."""

import linecache
from collections.abc import Callable, Mapping
from html import escape

from workbench.execution.operations import Operation
from workbench.execution.source_lines import SourceLine
from workbench.widgets import ui
from workbench.widgets.panels.row_links import RowLinks
from workbench.widgets.views import button, set_class

# The lines of context on each side of the expression.
_CONTEXT = 2


class Origin:
    """Has a button for each row that feeds the selected one, which selects that row."""

    def __init__(self, command: Callable[..., object]) -> None:
        tooltip = "This takes one more pass of the example"
        self._ask = button("feeders", command, "Show what feeds it", tooltip).add_class("wb-path")
        self._feeders = RowLinks(command, "the input")
        self._source = ui.HTML().add_class("wb-source")
        self.widget = ui.VBox([self._ask, self._feeders.widget, self._source])
        self.widget.add_class("wb-origin")

    def show_source(self, operation: Operation | None) -> None:
        self._source.value = _source_html(operation) if operation else ""

    def show_feeders(self, keys: Mapping[str, str] | None, *, is_called: bool) -> None:
        """The keys of the feeding rows by path, or None if that is not known yet."""
        set_class(self._ask, "wb-hidden", not is_called or keys is not None)
        set_class(self._feeders.widget, "wb-hidden", not is_called or keys is None)
        self._feeders.show("Fed by" if keys else "No other row feeds it.", keys or {})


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
