"""The grid's columns, from left to right. A new one is an entry here and a cell in `RowDetails`."""

from workbench.widgets.grid.measured import measured_columns
from workbench.widgets.protocol.grid import ColumnInfo

SHAPES, GRADIENTS = "Shapes", "Gradients"


def _column(key: str, priority: int, hint: str) -> ColumnInfo:
    return {"id": key, "title": key, "priority": priority, "hint": hint}


def _count(key: str, priority: int, hint: str) -> ColumnInfo:
    return {**_column(key, priority, hint), "look": "count", "ranks": True}


def _statistic(key: str, priority: int, hint: str) -> ColumnInfo:
    return {**_count(key, priority, hint), "look": "chart", "group": GRADIENTS, "measured": True}


COLUMNS: list[ColumnInfo] = [
    _column("depth", 52, "Level in the tree"),
    _column("module", 100, "Kind or class"),
    _column("name", 90, "Name in its parent"),
    _column("options", 80, "Constructor's arguments"),
    {**_count("parms", 62, "Parameters"), "cumulative": True},
    {**_count("buffers", 1, "Values in buffers"), "ranks": False},
    {**_column("input", 58, "Shape of the input"), "group": SHAPES},
    _column("output", 70, "Shape of the output"),
    {**_count("flops", 56, "Operations"), "title": "FLOPs", "group": SHAPES, "cumulative": True},
    {**_count("memory", 54, "Bytes of output"), "group": SHAPES},
    _statistic("activation", 75, "Histogram of the output"),
    _statistic("gradient", 85, "RMS of the output's gradient"),
    *measured_columns(),
]
