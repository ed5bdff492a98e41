"""Draws the lines, boxes and heat maps of our plotly figures as small SVG pictures.

Plotly's own export starts a browser and takes seconds. This takes a millisecond or two, so it can
keep up with a run. The background is transparent, and the text is readable on white and on black.
"""

import re
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape, unescape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.widgets.charts.colours import GREY, blend
from workbench.widgets.charts.figures import Plot
from workbench.widgets.still.axis import Axis

_WIDTH, _HEIGHT = 420, 204
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 404, 42, 178
# The width of a character, roughly.
_CHARACTER = 5.6
# The traces of a panel share this many points.
_MOST_POINTS = 400
_HEAT_SIZE, _HEAT_LEVELS = (56, 80), 24
_VIRIDIS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"]
_BOX = ("lowerfence", "upperfence", "q1", "q3")


def panels_as_svg(figure: Plot, title: str) -> Iterator[str]:
    """A picture for each of the figure's subplots. A figure with no data has none."""
    panels: dict[str, list[Plot]] = {}
    for trace in figure["data"]:
        if len(trace["x"]) and trace.get("line", {}).get("width") != 0:
            panels.setdefault(trace.get("yaxis", "y")[1:], []).append(trace)
    for suffix, traces in panels.items():
        layout = figure["layout"]
        yaxis = layout.get(f"yaxis{suffix}", {})
        heights = [trace[name] for trace in traces for name in ("y", *_BOX) if name in trace]
        x = Axis(layout[f"xaxis{suffix}"], [trace["x"] for trace in traces], _LEFT, _RIGHT)
        y = Axis(yaxis, heights, _BOTTOM, _TOP)
        subject = unescape(yaxis.get("title", {}).get("text", ""))
        heading = (
            subject if len(panels) > 1 else ": ".join(dict.fromkeys(filter(None, [title, subject])))
        )
        parts = [_text(2, 13, heading, 'font-weight="bold" font-size="12"'), *_axes(x, y)]
        for trace in traces:
            parts += _trace(trace, x, y, max(_MOST_POINTS // len(traces), 40))
        edits = x.place([s["x0"] for s in layout.get("shapes", ()) if s["xref"] == f"x{suffix}"])
        lines = "".join(f"M{at:.0f} {_TOP}V{_BOTTOM}" for at in edits if _LEFT <= at <= _RIGHT)
        parts += [_path(lines, GREY, 1, 'stroke-dasharray="2"'), *_legend(traces)]
        yield (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            f'font-family="sans-serif" font-size="10" fill="#7c7c7c">{"".join(parts)}</svg>'
        )


def _axes(x: Axis, y: Axis) -> Iterator[str]:
    rows = y.ticks(14 if y.is_of_rows else 6)
    yield _path("".join(f"M{_LEFT} {at:.0f}H{_RIGHT}" for at, _ in rows), "#8884", 1)
    for at, label in rows:
        label = label if len(label) <= 11 else f"…{label[-10:]}"
        yield _text(_LEFT - 4, at + 3, label, 'text-anchor="end"')
    end = 0.0
    for at, label in x.ticks(40 if x.is_of_rows else 6):
        half = len(label) * _CHARACTER / 2
        if end <= at - half and at + half <= _WIDTH:
            end = at + half + 8
            yield _text(at, _BOTTOM + 14, label, 'text-anchor="middle"')
    yield _text(2, _BOTTOM + 14, "" if x.is_of_rows else "step")


def _legend(traces: Sequence[Plot]) -> Iterator[str]:
    left = 2.0
    for trace in traces:
        name = unescape(trace.get("name", ""))
        if (
            name
            and trace.get("showlegend", True)
            and (right := left + (len(name) + 2) * _CHARACTER) <= _WIDTH
        ):
            yield _text(left, 30, f"● {name}", f'fill="{_colour(trace)}"')
            left = right + 6


def _trace(trace: Plot, x: Axis, y: Axis, most: int) -> Iterator[str]:
    if trace["type"] == "heatmap":
        yield from _heat_map(trace, x, y)
        return
    across, colour = x.place(trace["x"]), _colour(trace)
    if trace["type"] == "box":
        every = -(-len(across) // (most // 2))
        width = min(max((_RIGHT - _LEFT) * every / len(across) / 2, 1.5), 14)
        for low, high, thickness in ((*_BOX[:2], 0.7), (*_BOX[2:], width)):
            ends = np.array([across, y.place(trace[low]), y.place(trace[high])]).T[::every]
            yield _path("".join(f"M{a:.0f} {b:.0f}V{c:.0f}" for a, b, c in ends), colour, thickness)
        return
    down = y.place(trace["y"])
    kept = _extremes(down, most)
    points = [f"{across[at]:.0f} {down[at]:.0f}" for at in kept]
    if "lines" in trace["mode"]:
        # A line breaks where it has no value.
        breaks = np.diff(np.cumsum(np.isnan(down))[kept], prepend=-1)
        steps = "".join(f"{'M' if gap else ' '}{p}" for gap, p in zip(breaks, points, strict=True))
        is_dashed = trace.get("line", {}).get("dash", "solid") != "solid"
        yield _path(steps, colour, 1.3, 'stroke-dasharray="5 3"' * is_dashed)
    if trace["mode"] == "markers" or ("markers" in trace["mode"] and len(points) < 30):
        size = trace["marker"].get("size", 6) * 0.7
        yield _path("".join(f"M{p}h0" for p in points), colour, size, 'stroke-linecap="round"')


def _extremes(values: NDArray[Any], most: int) -> NDArray[np.intp]:
    """The positions of about `most` numbers: both ends, and the extremes of each stretch."""
    known = np.flatnonzero(~np.isnan(values))
    if len(known) <= most:
        return known
    stretches = np.arange(len(known)) * (most // 2) // len(known)
    order = known[np.lexsort((values[known], stretches))]
    starts = np.flatnonzero(np.diff(stretches, prepend=-1))
    return np.unique([*known[[0, -1]], *order[starts], *order[starts - 1]])


def _heat_map(trace: Plot, x: Axis, y: Axis) -> Iterator[str]:
    rows, columns = min(len(trace["y"]), _HEAT_SIZE[0]), _HEAT_SIZE[1]
    down = _nearest(y.place(trace["y"]), _TOP, _BOTTOM, rows)
    values = trace["z"][np.ix_(down, _nearest(x.place(trace["x"]), _LEFT, _RIGHT, columns))]
    low = trace.get("zmin", 0.0)
    span = trace.get("zmax", np.nan_to_num(values).max()) - low or 1.0
    yield _image((values - low) / span, _LEFT, _TOP, _RIGHT - _LEFT, _BOTTOM - _TOP)
    if bar := trace.get("colorbar"):
        yield _image(np.linspace(0, 1, _HEAT_LEVELS)[None], _LEFT, 32, _RIGHT - _LEFT, 5)
        for value, label in zip(bar["tickvals"], bar["ticktext"], strict=True):
            at = _LEFT + (value - low) / span * (_RIGHT - _LEFT)
            yield _text(at, 28, label, 'text-anchor="middle"')


def _nearest(places: NDArray[Any], start: int, end: int, count: int) -> NDArray[np.intp]:
    """For each of `count` pixels from `start` to `end`, the position of the nearest place."""
    centres = start + (np.arange(count) + 0.5) * (end - start) / count
    nearest: NDArray[np.intp] = np.abs(places - centres[:, None]).argmin(1)
    return nearest


def _image(shares: NDArray[Any], left: int, top: int, width: int, height: int) -> str:
    """Values from 0 to 1 as a PNG with a palette, whose first colour is transparent, for NaN."""
    levels = np.nan_to_num(np.rint(shares.clip(0, 1) * (_HEAT_LEVELS - 1)) + 1).astype(np.uint8)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *levels.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE\0\0\0" + blend(_VIRIDIS, np.linspace(0, 1, _HEAT_LEVELS)).tobytes(),
        b"tRNS\0",
        b"IDAT" + zlib.compress(np.pad(levels, ((0, 0), (1, 0))).tobytes()),
        b"IEND",
    ]
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    source = f"data:image/png;base64,{b64encode(png).decode()}"
    return (
        f'<image x="{left}" y="{top}" width="{width}" height="{height}" preserveAspectRatio="none" '
        f'style="image-rendering:pixelated" href="{source}"/>'
    )


def _colour(trace: Plot) -> str:
    return str((trace.get("marker", {}) | trace.get("line", {})).get("color", GREY))


def _path(steps: str, colour: str, width: float, more: str = "") -> str:
    style = f'fill="none" stroke="{colour}" stroke-width="{width:.2g}" {more}'
    return f'<path d="{steps}" {style}/>' if steps else ""


def _text(x: float, y: float, text: str, more: str = "") -> str:
    shown = re.sub("[\x00-\x1f\ufffe\uffff]", " ", text)  # XML has no way to write these.
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(shown)}</text>' if text else ""
