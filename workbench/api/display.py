"""A bench or a run where widgets cannot run: as text, and as static HTML."""

import sys
from html import escape
from importlib.util import find_spec

import pandas as pd

from workbench.monitoring.timeline import Timeline
from workbench.rows.columns import COLUMNS
from workbench.rows.options import format_shape
from workbench.rows.row import Row, walk
from workbench.session.labels import describe
from workbench.widgets.run_summary import run_summary


def widgets_can_run() -> bool:
    """Whether the display libraries are installed, and a person is there to use a widget."""
    if not all(map(find_spec, ("ipywidgets", "anywidget", "plotly"))):
        return False
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    request = getattr(shell, "parent_header", None) or {}
    # nbconvert and papermill say that nobody is at the keyboard. Given a widget, nbconvert would
    # export it instead of the table, and it would be dead without a kernel.
    return bool(request.get("content", {}).get("allow_stdin", True))


def text_table(root: Row, shapes: pd.DataFrame | None = None) -> str:
    lines = [COLUMNS, *(_cells(depth, row, "  ") for _, depth, row in walk(root))]
    if shapes is not None:
        lines = [
            (*line, last)
            for line, last in zip(lines, ["output", *_output_cells(shapes)], strict=True)
        ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def html_table(root: Row, shapes: pd.DataFrame) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        marked = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(marked)}</tr>"

    body = []
    for (_, depth, row), result in zip(walk(root), _output_cells(shapes), strict=True):
        # GitHub strips styles, so the tree is indented with spaces that do not collapse.
        body.append(line("td", (*_cells(depth, row, "\u00a0" * 4), result)))
    head = line("th", (*COLUMNS, "output"))
    # The class keeps MathJax away from names with dollar signs.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def run_text(timeline: Timeline) -> str:
    return "\n".join([f"<Run of {run_summary(timeline)}>", *timeline.notes])


def run_html(timeline: Timeline) -> str:
    return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(run_text(timeline))}</pre>'


def _output_cells(shapes: pd.DataFrame) -> list[str]:
    return [
        f"⚠ {problem}" if problem else "" if output is None else format_shape(output)
        for output, problem in zip(shapes["output"], shapes["problem"], strict=True)
    ]


def _cells(depth: int, row: Row, indent: str) -> tuple[str, ...]:
    label = describe(row)
    options = label.options if len(label.options) <= 80 else f"{label.options[:79]}…"
    return str(depth), indent * depth + label.module, row.name, options, label.parms, label.buffers
