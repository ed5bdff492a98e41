"""The state and the messages of the charts and the code panel."""

from typing import Literal, TypedDict


class ChartTraits(TypedDict):
    """The chart widget's synchronised state."""

    figures: list[str]
    """Plotly figures as JSON."""
    note: str
    """Text to show above the figures, or in their place."""
    marked: str | None
    """The path of the row to highlight."""


class RowAxis(TypedDict):
    """The `layout.meta` of a chart over all rows: which axis has the rows, and their paths."""

    axis: Literal["x", "y"]
    paths: list[str]


class ChartClick(TypedDict):
    """The user clicked a row's point in a chart."""

    path: str


class CodeListing(TypedDict):
    """One piece of Python source in the code panel."""

    title: str
    call: str
    """The Python call that returns the same text."""
    code: str
    note: str
    """Why there is no code, if there is none."""


class CodeTraits(TypedDict):
    """The code panel's synchronised state."""

    listings: list[CodeListing]


class IndicatorTraits(TypedDict):
    """The synchronised state of the indicator of a background training."""

    loop: str
    """The `data-wb-loop` of the training bars that show the same loop."""
    text: str
