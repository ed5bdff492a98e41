"""Shows a background loop in a corner of the page, whenever no training bar of it is on show."""

from functools import cache

from workbench.session import loops
from workbench.widgets.run_summary import place_text
from workbench.widgets.views import LoopIndicator, close_all


class _Indicators:
    """Keeps a widget for each background loop. It belongs to no output, so none can clear it."""

    def __init__(self) -> None:
        self._widgets: dict[str, LoopIndicator] = {}

    def loop_changed(self, loop: loops.Loop, *, has_halted: bool) -> None:
        if not isinstance(loop, loops.BackgroundLoop):
            return
        with loops.lock:
            progress, widget = loop.progress, self._widgets.get(loop.id)
            if progress.is_under_way:
                if widget is None:
                    widget = self._widgets[loop.id] = LoopIndicator(model_id=loop.id, loop=loop.id)
                    widget.on_msg(lambda *_: loop.stop())
                state = "is paused" if progress.state == "paused" else "is training"
                name = type(loop.training.model).__name__
                widget.text = f"{name} {state} · {place_text(progress)}"
            elif widget:
                close_all(self._widgets.pop(loop.id))


@cache
def show_indicators() -> _Indicators:
    loops.observe(indicators := _Indicators())
    return indicators
