"""The columns that show a session's measurements. A new kind of result is an entry in MEASURED."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from workbench.memory import format_bytes
from workbench.session.profiles import PROFILE
from workbench.session.quality import SENSITIVITY
from workbench.session.view import Measurement
from workbench.widgets.charts.costs import format_seconds
from workbench.widgets.grid.records import format_size
from workbench.widgets.protocol.grid import Cell, ColumnInfo

COMPARE = "compare"

# An error's bar is full at 1, and empty this many powers of ten below.
_DECADES = 6
_STATUSES = {
    "same": "Its output agrees with that of {other}.",
    "differs": "Its inputs agree with those of {other}, and its output does not: this is a cause.",
    "follows": "It differs from {other} because its inputs, or rows inside it, do.",
    "unmatched": "The other model has no such row.",
}


class MeasuredColumn(NamedTuple):
    """A column, and the function that makes its cells, by path, from a measurement's frame."""

    info: ColumnInfo
    cells: Callable[[pd.DataFrame], Mapping[str, Cell]]


class Group(NamedTuple):
    """The columns of one measurement, and the label of the button that chooses them."""

    label: str
    columns: Sequence[MeasuredColumn]


def bar(
    column: str, priority: int, hint: str, format: Callable[[float], str], cumulative: bool = False
) -> MeasuredColumn:
    """One of the frame's columns, as text over a bar. `ColumnInfo` describes the arguments."""

    def cells(frame: pd.DataFrame) -> dict[str, Cell]:
        values = frame[column].dropna().astype(float)
        is_finite = values.abs() < float("inf")
        largest = float(values[is_finite].max()) if (values[is_finite] > 0).any() else 1.0
        found: dict[str, Cell] = {}
        for path, value, finite in zip(values.index, values.tolist(), is_finite, strict=True):
            if finite:
                text, level = format(value), round(max(value, 0) / largest, 3)
                found[path] = {"text": text, "hint": f"{hint}: {text}", "level": level}
                found[path]["value"] = value
            else:  # JSON has no infinity.
                found[path] = {"text": f"⚠ {value}", "hint": f"{hint}: {value}", "alarm": True}
        return found

    info: ColumnInfo = {"id": column, "title": column, "priority": priority, "hint": hint}
    return MeasuredColumn({**info, "look": "chart", "ranks": True, "cumulative": cumulative}, cells)


def _format_size(size: float) -> str:
    return format_bytes(size) if size else "0"


def _status_cells(frame: pd.DataFrame) -> dict[str, Cell]:
    found: dict[str, Cell] = {}
    for path, other, status in zip(frame.index, frame["other"], frame["status"], strict=True):
        hint = _STATUSES[status].format(other=f"the other model's {other or 'root'}")
        found[path] = {
            "text": {"differs": "≠ differs", "follows": "↳ follows"}.get(status, status),
            "hint": hint,
            "alarm": status == "differs",
            "absent": status in ("same", "unmatched"),
        }
    return found


_RISES = bar(SENSITIVITY, 88, "Rise of the loss without the row", "{:+.3g}".format)


def _sensitivity_cells(frame: pd.DataFrame) -> dict[str, Cell]:
    cells = dict(_RISES.cells(frame))
    for path, how in zip(frame.index, frame["how"], strict=True):
        if path in cells:
            cells[path]["hint"] += f"\nIt was {how}."
        else:
            cells[path] = {"text": "none", "hint": how, "absent": True}
    return cells


def _error_cells(frame: pd.DataFrame) -> dict[str, Cell]:
    found: dict[str, Cell] = {}
    for path, error, status in zip(
        frame.index, frame["error"].tolist(), frame["status"], strict=True
    ):
        if math.isinf(error):
            hint = "The outputs have different shapes, or only one of them is finite."
            found[path] = {"text": "∞", "hint": hint, "level": 1, "value": sys.float_info.max}
        elif not math.isnan(error):
            # A cause's error is often far smaller than those that follow from it.
            level = 0 if status == "same" else 1 + math.log10(error) / _DECADES
            found[path] = {
                "text": format_size(error),
                "hint": f"The relative error of its output is {error:.3g}.",
                "level": round(min(max(level, 0), 1), 2),
                "value": error,
            }
    return found


_ERROR: ColumnInfo = {
    "id": "error",
    "title": "error",
    "priority": 84,
    "hint": "Relative error of the output",
    "look": "chart",
    "ranks": True,
}
_STATUS: ColumnInfo = {
    "id": "status",
    "title": "status",
    "priority": 88,
    "hint": "Against the other model",
}

# By the name under which the session keeps the measurement.
MEASURED: dict[str, Group] = {
    PROFILE: Group(
        "Profile",
        [
            bar("forward", 86, "Time of the forward pass", format_seconds, cumulative=True),
            bar("backward", 84, "Time of the backward pass", format_seconds, cumulative=True),
            bar("saved", 82, "Memory that autograd keeps", _format_size, cumulative=True),
            bar("peak", 76, "Most memory in use while it runs", _format_size, cumulative=True),
        ],
    ),
    SENSITIVITY: Group("Sensitivity", [_RISES._replace(cells=_sensitivity_cells)]),
    COMPARE: Group(
        "Compare",
        [
            MeasuredColumn(_STATUS, _status_cells),
            MeasuredColumn(_ERROR, _error_cells),
        ],
    ),
}


def measured_columns() -> list[ColumnInfo]:
    return [{**c.info, "group": group.label} for group in MEASURED.values() for c in group.columns]


def measured_cells(measurements: Mapping[str, Measurement]) -> dict[str, dict[str, Cell]]:
    """By a row's key and a column's id."""
    found: dict[str, dict[str, Cell]] = defaultdict(dict)
    for name, measurement in measurements.items():
        for column in MEASURED[name].columns:
            for path, cell in column.cells(measurement.frame).items():
                if key := measurement.keys.get(path):
                    # An alarm also marks the folded rows above it, where it could not fade.
                    is_muted = measurement.is_stale and cell.get("alarm")
                    found[key][column.info["id"]] = {**cell, "alarm": False} if is_muted else cell
    return dict(found)
