"""Axes that are labelled with the tokens of a text."""

from torch import Tensor

from workbench.analysis.token_labels import Labels
from workbench.widgets.charts.figures import Plot, text

# The pixels that one label needs, and the most characters that it shows.
LABEL_SIZE, _LONGEST = 9, 16


def without_padding(
    values: Tensor, dim: int, labels: Labels | None
) -> tuple[Tensor, list[str] | None]:
    """The values at the real tokens, and those tokens."""
    tokens = {at: label for at, label in enumerate(labels or ()) if label is not None}
    if not tokens:
        return values, None
    return values.movedim(dim, 0)[list(tokens)].movedim(0, dim), list(tokens.values())


def token_axis(tokens: list[str], pixels: int) -> Plot:
    """The axis stays one of positions. As categories, repeated tokens would fall together."""
    labels = [text(t if len(t) <= _LONGEST else f"{t[: _LONGEST - 1]}…") for t in tokens]
    axis = {"automargin": True, "tickfont": {"size": LABEL_SIZE}, "hoverformat": "d"}
    if len(tokens) * LABEL_SIZE <= pixels:
        return axis | {"tickvals": list(range(len(labels))), "ticktext": labels}
    # Plotly then chooses the ticks that fit, and shows more of them as the user zooms in.
    aliases = {str(at): label for at, label in enumerate(labels)}
    return axis | {"labelalias": aliases, "tickformat": "d", "nticks": pixels // LABEL_SIZE}
