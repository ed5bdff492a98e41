"""The colours of the charts. Each line's has a contrast of 3 to 1 on a white and a dark page."""

from collections.abc import Iterable
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Okabe and Ito's hues, which people with any kind of colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK = "#2f8fd0", "#cf7c00", "#009e73", "#c4679c"
RED, GREY, VIOLET = "#e04b2a", "#8c8c8c", "#8b6fe0"

_USUAL_METRICS = {
    "loss": BLUE,
    "val_loss": ORANGE,
    "accuracy": GREEN,
    "val_accuracy": PINK,
    "lr": VIOLET,
}
_OTHER_METRICS = ("#0f9aa8", "#a67c52", "#7d9618", "#e0556e", "#5f7ff0", "#b95fd6", "#a88c00")


def metric_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each metric, by its name. Of two that would share one, the first keeps it."""
    colours: dict[str, str] = {}
    for name in names:
        at = crc32(name.encode(errors="replace")) % len(_OTHER_METRICS)
        choices = [*_OTHER_METRICS[at:], *_OTHER_METRICS[:at]]
        free = (colour for colour in choices if colour not in colours.values())
        colours[name] = _USUAL_METRICS.get(name) or next(free, choices[0])
    return colours


def depth_colours(count: int) -> list[str]:
    """Colours that run from the first row to the last."""
    levels = blend([BLUE, GREEN, ORANGE, PINK], np.linspace(0, 1, count))
    return [f"#{level.tobytes().hex()}" for level in levels]


def blend(stops: list[str], places: ArrayLike) -> NDArray[np.uint8]:
    """The red, green and blue at each place, from 0 to 1, of a scale with evenly spaced stops."""
    channels = np.array([list(bytes.fromhex(stop[1:])) for stop in stops]).T
    known, wanted = np.linspace(0, 1, len(stops)), np.asarray(places, float)
    return np.stack([np.interp(wanted, known, each) for each in channels], -1).astype(np.uint8)
