"""`vanishing` and `exploding`: gradients that shrink or grow through the depth."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Fix, named

VANISHING = 1e-4
# Where the activations grow as much; and where they do not, as batch norms make gradients grow.
EXPLODING, EXPLODING_ALONE = 1e2, 1e5


class Level(NamedTuple):
    """A row's output, in the order in which rows return. The model's input has no path."""

    path: str | None
    has_weights: bool
    # Its root mean square, and its gradient's norm.
    size: float
    gradient: float


# Gives the fix for one row that is to blame or, without a path, for all.
Cure = Callable[[str | None], Fix | None]


def vanishing(start: Sequence[Level], end: Sequence[Level], cure: Cure) -> Finding | None:
    """A steady fall counts at once, and a single drop, such as a small head makes, if it stays."""
    if not (levels := _with_gradients(start)):
        return None
    reach = _reach(levels)
    steps = [before / after for before, after in pairwise(reach)]
    ratio, later = reach[0] / reach[-1], _reach(_with_gradients(end))
    is_steady = ratio / min(steps, default=1) < VANISHING
    is_lasting = ratio < VANISHING and bool(later) and later[0] / later[-1] < VANISHING
    if not (is_steady or is_lasting):
        return None
    at = max(at for at, size in enumerate(reach) if size < VANISHING * reach[-1]) + 1
    first = next(level for level in levels if level.has_weights)
    said = (
        f"The gradient at {named([first.path or ''])} is {first.gradient / reach[-1]:.1e} of that "
        "at the last layer, so the early rows hardly learn. Going backwards, this is the row where "
        f"it falls under 1/{1 / VANISHING:,.0f}."
    )
    path, is_sudden = levels[at].path or "", ratio / min(steps) > math.sqrt(VANISHING)
    return Finding(path, "vanishing", "warning", said, cure(path if is_sudden else None))


def exploding(start: Sequence[Level], cure: Cure) -> Finding | None:
    levels = _with_gradients(start)
    weighted = [at for at, level in enumerate(levels) if level.has_weights]
    if not weighted:
        return None
    first, last = levels[0], levels[weighted[-1]]
    ratio, growth = first.gradient / last.gradient, last.size / (first.size or math.inf)
    grows = growth > EXPLODING and last.size > EXPLODING / 3
    limit = EXPLODING if grows else EXPLODING_ALONE
    if ratio <= limit:
        return None
    if grows:
        at = next(at for at, level in enumerate(levels) if level.size > 10 * max(first.size, 0.1))
    else:
        at = (
            max(at for at, level in enumerate(levels) if level.gradient > limit * last.gradient) + 1
        )
    said = f"The gradient at the first layer is {ratio:.1e} times that at the last."
    said += f" The activations grow too, from {first.size:.3g} to {last.size:.3g}." * grows
    said += " Smaller weights, a norm, or a scale on residual branches would hold it."
    path, is_sudden = levels[at].path or "", grows and last.size < 3 * levels[at].size
    return Finding(path, "exploding", "warning", said, cure(path if is_sudden else None))


def _with_gradients(levels: Sequence[Level]) -> list[Level]:
    """From just before the first layer. An exact 0 is a closed branch, not a small gradient."""
    kept = [level for level in levels if 0 < level.gradient < math.inf]
    weighted = [at for at, level in enumerate(kept) if level.has_weights]
    return kept[max(weighted[0] - 1, 0) : weighted[-1] + 1] if weighted else []


def _reach(levels: Sequence[Level]) -> list[float]:
    """The most that gets at least that far back, which follows the trunk past a weak branch."""
    return list(accumulate((level.gradient for level in levels), max))


def balanced(layers: Sequence[str], squashes: Sequence[str], activation: str) -> Fix | None:
    """Weights that keep a signal's size, with ReLUs for the `squashes`, which cannot."""
    swap = fixes.replace(squashes, "relu") if squashes and len(layers) > 1 else None
    if swap or activation not in ("sigmoid", "tanh", ""):
        return fixes.together(swap, fixes.initialise(layers, "kaiming_normal"))
    gain = {"gain": 4.0} if activation == "sigmoid" else {}
    return fixes.initialise(layers, "xavier_normal", **gain)
