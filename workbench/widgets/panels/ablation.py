"""The Ablate tab: the loss and the output with and without the selected rows' outputs."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from html import escape

from torch import Tensor

from workbench.analysis.ablation import Ablation, AblationResult
from workbench.errors import TableError
from workbench.session.session import Session
from workbench.widgets import ui
from workbench.widgets.charts.colours import BLUE, GREY
from workbench.widgets.charts.figures import Plot, compact_plot
from workbench.widgets.charts.pictures import feature_maps, to_float
from workbench.widgets.source import Source
from workbench.widgets.views import Chart, button, hide_label, set_class

ABLATE = "Ablate"

_WELCOME = "Ablate runs the batch with the selected rows' outputs replaced. It edits nothing."
_STALE = "From before the last change."
_UNITS = (("the whole output", ""), ("channels", "channel"), ("attention heads", "head"))
_WAYS = (("with zeros", "zero"), ("with the mean", "mean"))
_RANGE = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")
_MOST_EARLIER = 12
_MOST_VALUES = 256


class AblationPanel:
    """Shows the latest ablation in full, and those before it in a line each."""

    def __init__(self, session: Session, source: Source, command: Callable[..., object]) -> None:
        self._session, self._source = session, source
        self._is_open, self._path = False, ""
        # By ablation of the model as it is, the latest last: its call, and its effect in a line.
        self._done: dict[Ablation, tuple[str, str]] = {}
        self._unit = hide_label(ui.Dropdown(options=_UNITS, tooltip="What to replace"))
        self._indices = ui.Text(continuous_update=False, tooltip="Which ones, as in 0, 4-7")
        self._way = hide_label(ui.Dropdown(options=_WAYS, tooltip="What to replace it with"))
        self._unit.observe(lambda _: self._show_range(), "value")
        self._indices.observe(lambda change: change["new"] and command("ablate"), "value")
        start = button("ablate", command, ABLATE, f"{_WELCOME} (Ctrl+Delete)", "eye-slash")
        controls = [start.add_class("wb-once"), self._unit, hide_label(self._indices), self._way]
        self._note, self._text, self._earlier = (ui.HTML() for _ in range(3))
        self._chart = Chart()
        self._outcome = ui.VBox([self._note, self._text, self._chart, self._earlier])
        parts = [ui.HBox(controls).add_class("wb-toolbar"), self._outcome]
        self.widget = ui.VBox(parts).add_class("wb-what-if")
        self._outcome.add_class("wb-outcome")
        self._note.value = _WELCOME
        self._show_range()

    def set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        self._show_range()

    def follow(self, path: str) -> None:
        """This is the first of the selected rows now."""
        self._path = path
        self._show_range()

    def ablate(self, paths: Sequence[str]) -> None:
        if not paths:
            raise TableError("Select the rows to ablate first.")
        unit = self._unit.value or None
        indices = _parse_indices(self._indices.value, unit) if unit else ()
        ablation = Ablation(tuple(paths), self._way.value, unit, indices)
        # Leaving the field for the button asks twice.
        if ablation != next(reversed(self._done), None):
            self._show(ablation, self._session.whatif.ablate(ablation))

    def outdate(self) -> None:
        if self._done:
            self._done, self._note.value = {}, _STALE
            self._outcome.add_class("wb-outdated")

    def _show(self, ablation: Ablation, result: AblationResult) -> None:
        call = f"<code>{escape(self._source.on_bench(ablation.source))}</code>"
        self._done.pop(ablation, None)
        earlier = list(reversed(self._done.values()))[:_MOST_EARLIER]
        self._done[ablation] = call, _effect(result)
        lines = "".join(f"<tr><td>{each}</td><td>{effect}</td></tr>" for each, effect in earlier)
        self._earlier.value = f"<table><caption>Earlier</caption>{lines}</table>" if lines else ""
        sentences = f'<p role="status">{_loss(result)}<br>{escape(str(result.drift))}</p>'
        self._text.value = call + sentences + _predictions(result)
        self._chart.show([] if result.predictions else _output_charts(*result.outputs))
        self._note.value = ""
        self._outcome.remove_class("wb-outdated")

    def _show_range(self) -> None:
        unit, text = self._unit.value, ""
        set_class(self._indices, "wb-hidden", not unit)
        if unit and self._is_open:
            with suppress(TableError):  # Ablating says what is wrong.
                count = self._session.whatif.units(self._path).get(unit)
                text = f"0 to {count - 1}" if count else "this row has none"
        self._indices.placeholder = text


def _parse_indices(text: str, unit: str) -> tuple[int, ...]:
    ranges = [
        _RANGE.fullmatch(part) for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split()
    ]
    ends = [(int(found[1]), int(found[2] or found[1])) for found in ranges if found]
    if not ends or len(ends) < len(ranges) or any(first > last for first, last in ends):
        raise TableError(f"Type the numbers of the {unit}s, such as 3, or 0, 4-7.")
    return tuple(sorted({at for first, last in ends for at in range(first, last + 1)}))


def _loss(result: AblationResult) -> str:
    if result.loss is None:
        return "There is no loss, as the batch has no targets."
    before, after = result.loss
    change = f"{after - before:+.3g} in {escape(result.objective)}"
    return f"Loss: <b>{before:.4g} → {after:.4g}</b>, or {change}."


def _effect(result: AblationResult) -> str:
    moved = f"outputs {100 * result.drift.relative:.3g}%"
    return f"loss {result.loss[1] - result.loss[0]:+.3g}, {moved}" if result.loss else moved


def _predictions(result: AblationResult) -> str:
    if not result.predictions:
        return ""
    lines = ("".join(map(_prediction, pair)) for pair in zip(*result.predictions, strict=True))
    head = '<tr><th colspan="2">Before</th><th colspan="2">After</th></tr>'
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table><caption>Top predictions for the first sample</caption>{head}{body}</table>"


def _prediction(entry: tuple[object, float]) -> str:
    label, probability = entry
    bar = f'class="wb-share" style="--wb-share: {probability:.1%}"'
    return f"<td {bar}>{escape(str(label))}</td><td>{probability:.1%}</td>"


def _output_charts(before: Tensor, after: Tensor) -> list[Plot]:
    """Pictures of an output that is one, and else the first values as two lines."""
    sides = {"Before": before, "After": after}
    if pictures := [p for name, side in sides.items() if (p := feature_maps(side, name))]:
        return pictures
    lines = [
        {
            "type": "scatter",
            "name": name,
            "y": to_float(side).flatten()[:_MOST_VALUES].numpy(),
            "line": {"color": colour},
        }
        for (name, side), colour in zip(sides.items(), (GREY, BLUE), strict=True)
    ]
    title = "The output's values" + f", the first {_MOST_VALUES}" * (before.numel() > _MOST_VALUES)
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"}
    return [compact_plot(lines, title, 150, showlegend=True, legend=legend, margin={"l": 44})]
