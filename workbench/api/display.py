"""A bench or a run where widgets cannot run: as text, and as static HTML."""

import math
import sys
from html import escape
from importlib.util import find_spec

import pandas as pd

from workbench.monitoring.timeline import Timeline
from workbench.rows.columns import COLUMNS
from workbench.rows.options import format_shape
from workbench.rows.row import Row, walk
from workbench.session.labels import describe


def widgets_can_run() -> bool:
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
            (*line, last) for line, last in zip(lines, ["output", *_results(shapes)], strict=True)
        ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def html_table(root: Row, shapes: pd.DataFrame) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        marked = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(marked)}</tr>"

    body = []
    for (_, depth, row), result in zip(walk(root), _results(shapes), strict=True):
        # GitHub strips styles, so the tree is indented with spaces that do not collapse.
        body.append(line("td", (*_cells(depth, row, "\u00a0" * 4), result)))
    head = line("th", (*COLUMNS, "output"))
    # The class keeps MathJax away from names with dollar signs.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def run_summary(timeline: Timeline) -> str:
    """`120 steps, 14 recorded · loss 0.31`."""
    latest = [f"{name} {series.points[-1][1]:.4g}" for name, series in timeline.metrics.items()]
    steps = f"{timeline.steps:,} step{'s' * (timeline.steps != 1)}"
    parts = [f"{steps}, {len(timeline.records)} recorded", *latest[:8]]
    faults = [
        (step, name)
        for name, series in timeline.metrics.items()
        for step, value in series.points
        if not math.isfinite(value)
    ]
    fault = next((record for record in timeline.records if not record.is_finite), None)
    if is_earlier := faults and (fault is None or min(faults)[0] < fault.step):
        parts.append(f"{min(faults)[1]} first NaN or inf at step {min(faults)[0]:,}")
    if fault:
        path, _, what = fault.first_fault()
        where = f"the {what.replace('_', ' ')} of {path or 'the root'}"
        when = "also at" if is_earlier else "from"
        parts.append(f"NaN or inf {when} step {fault.step:,}, first in {where}")
    return " · ".join(parts)


def run_text(timeline: Timeline) -> str:
    return "\n".join([f"<Run of {run_summary(timeline)}>", *timeline.notes])


def run_html(timeline: Timeline) -> str:
    return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(run_text(timeline))}</pre>'


def _results(shapes: pd.DataFrame) -> list[str]:
    return [
        f"⚠ {problem}" if problem else "" if output is None else format_shape(output)
        for output, problem in zip(shapes["output"], shapes["problem"], strict=True)
    ]


def _cells(depth: int, row: Row, indent: str) -> tuple[str, ...]:
    label = describe(row)
    options = label.options if len(label.options) <= 80 else f"{label.options[:79]}…"
    return str(depth), indent * depth + label.module, row.name, options, label.parms, label.buffers
