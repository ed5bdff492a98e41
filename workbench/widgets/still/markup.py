"""A still picture as HTML that sanitisers let through: paragraphs, a table and images."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from html import escape
from typing import Final

from workbench.monitoring.record import StepFigures
from workbench.monitoring.timeline import Timeline
from workbench.session.view import Snapshot
from workbench.widgets.charts.figures import Plot
from workbench.widgets.grid.records import patch_note
from workbench.widgets.protocol.grid import Cell, ColumnInfo, RowRecord
from workbench.widgets.run_summary import run_summary
from workbench.widgets.still.svg import panels_as_svg

_MOST_ROWS = 170
_MOST_CHARACTERS = 80
_TYPED = ("module", "name", "options")
_MEASURED: Final = ("parms", "output", "activation", "gradient")
_BARS = "▁▂▃▄▅▆▇█"
_CAPTION = "A still picture. To get the live view, run the cell again."


def bench_text(
    rows: Sequence[RowRecord],
    snapshot: Snapshot | None,
    run: Timeline | None,
    columns: Sequence[ColumnInfo] = (),
) -> str:
    """The table, with lines that say what its statistics are of. `columns` are of measurements."""
    lines = [f"Latest run: {run_summary(run)}"] if run else []
    if snapshot:
        result = snapshot.result
        source = f"step {result.step:,}" if isinstance(result, StepFigures) else "one batch"
        when = ", from before the last change" * snapshot.stale
        lines.append(
            f"Activations and gradients are of {source}{when}. {patch_note(result)}".strip()
        )
    if len(rows) > _MOST_ROWS:
        lines.append(f"The table leaves out the deepest {len(rows) - _MOST_ROWS:,} rows.")
        depths = [row["depth"] for row in rows]
        kept = sorted(range(len(rows)), key=depths.__getitem__)[:_MOST_ROWS]
        rows = [rows[at] for at in sorted(kept)]
    measured = 4 if snapshot else 2
    head = _line("th", (*_TYPED, *_MEASURED[:measured], *(c["title"] for c in columns)))
    cells = (_cells(row)[: len(_TYPED) + measured] + _figures(row, columns) for row in rows)
    body = "".join(_line("td", each) for each in cells)
    table = f'<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table>'
    return _block(f'<div style="max-height:440px;overflow:auto">{table}</div>', lines)


def run_text(run: Timeline, step: int | None = None) -> str:
    lines = [f"Run of {run_summary(run)}", *run.notes[:5]]
    if record := run.nearest(step):
        lines.append(f"Activations and gradients are of step {record.step:,}.")
    return _block("", lines)


def charts(figures: Mapping[str, Plot]) -> str:
    """Images, in which no script runs. Sanitisers would remove an SVG element."""
    images = (
        f'<img alt="{escape(name)}" src="data:image/svg+xml;base64,{_encoded(svg)}">'
        for name, figure in figures.items()
        for svg in panels_as_svg(figure, name)
    )
    return f'<p style="margin-top:12px">{" ".join(images)}</p>'


def _encoded(svg: str) -> str:
    return b64encode(svg.encode(errors="replace")).decode()


def _block(html: str, lines: list[str]) -> str:
    text = "".join(f"<div>{escape(line)}</div>" for line in lines)
    # The classes keep MathJax away from names with dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><i>{_CAPTION}</i></p>{html}{text}</div>'


def _cells(row: RowRecord) -> tuple[str, ...]:
    options = row["expression"]["text"] if "expression" in row else row["options"]
    # GitHub strips styles, so the tree is indented with spaces that do not collapse.
    cells = ["\u00a0" * 3 * row["depth"] + row["label"], row["name"], _shortened(options)]
    cells[2] += "".join(f" {badge['text']}" for badge in row.get("badges") or ())
    cells += [_text(row[column]) for column in _MEASURED]
    if problem := row.get("problem"):
        cells[len(_TYPED) + _MEASURED.index("output")] = f"⚠ {problem}"
    return tuple(cells)


def _figures(row: RowRecord, columns: Sequence[ColumnInfo]) -> tuple[str, ...]:
    cells = row.get("measured") or {}
    return tuple(cells[c["id"]]["text"] if c["id"] in cells else "" for c in columns)


def _text(cell: Cell | None) -> str:
    if cell is None or cell.get("absent"):
        return ""
    bars = cell.get("bars", [])
    heights = map(max, bars[::2], bars[1::2])
    return "".join(_BARS[round(7 * height)] for height in heights) or _shortened(cell["text"])


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 1]}…"


@lru_cache(4 * _MOST_ROWS)
def _line(tag: str, cells: tuple[str, ...]) -> str:
    styles = (
        ' style="text-align:left"' * (at < len(_TYPED) and bool(cell))
        for at, cell in enumerate(cells)
    )
    marked = (
        f"<{tag}{style}>{escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True)
    )
    return f"<tr>{''.join(marked)}</tr>"
