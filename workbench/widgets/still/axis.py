"""An axis of a still picture: where values go, and its ticks."""

from collections.abc import Sequence
from html import unescape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.widgets.charts.figures import Plot
from workbench.widgets.charts.ticks import linear_ticks, log_ticks, tick_labels


class Axis:
    """Follows a plotly axis that is linear, logarithmic or of categories."""

    def __init__(self, layout: Plot, series: Sequence[Any], start: int, end: int) -> None:
        """`series` are the traces' values. `start` and `end` are the axis's ends, in pixels."""
        self._layout, self._start, self._end = layout, start, end
        self._rows = {label: at for at, label in enumerate(layout.get("categoryarray", ()))}
        self._is_log = layout.get("type") == "log"
        values = np.concatenate([self._scaled(each) for each in series])
        values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        low, high = layout.get("range") or (float(values.min()), float(values.max()))
        margin = (low == high) * (0.5 if self._is_log else abs(low) / 2 or 0.5)
        self._low, self._high = low - margin, high + margin

    @property
    def is_of_rows(self) -> bool:
        return bool(self._rows)

    def place(self, values: Any) -> NDArray[np.float64]:
        """The values' positions in pixels, with NaN for those that cannot be drawn."""
        shares = (self._scaled(values) - self._low) / (self._high - self._low)
        places: NDArray[np.float64] = self._start + shares * (self._end - self._start)
        return places

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Each tick's position and label."""
        if "tickvals" in self._layout:
            every = max(-(-len(self._layout["tickvals"]) // most), 1)
            values = self._layout["tickvals"][::every]
            labels = list(map(unescape, self._layout["ticktext"][::every]))
        else:
            values = (log_ticks if self._is_log else linear_ticks)(self._low, self._high, most)
            if self._layout.get("dtick") == 1 and not self._is_log:
                values = [value for value in values if float(value).is_integer()]
            is_share = self._layout.get("tickformat", "").endswith("%")
            labels = [f"{value:.0%}" for value in values] if is_share else tick_labels(values)
        first, last = sorted([self._start, self._end])
        ticks = zip(self.place(values).tolist(), labels, strict=True)
        return [(at, label) for at, label in ticks if first - 1 <= at <= last + 1]

    def _scaled(self, values: Any) -> NDArray[np.float64]:
        numbers = np.array([self._rows[v] for v in values] if self._rows else values, float)
        with np.errstate(all="ignore"):
            scaled = np.log10(numbers) if self._is_log else numbers
        return np.where(np.isfinite(scaled), scaled.clip(-1e300, 1e300), np.nan)
