"""Gives a page that loads a consistent picture of the widgets, even while a model is training."""

from typing import Any

import ipywidgets as widgets
from comm import get_comm_manager
from ipywidgets.widgets.widget import _instances

from workbench.model.lock import model_lock


def answer_reloads_between_steps() -> None:
    """Hold the model's lock while ipywidgets collects the state of all widgets for a page.

    The training thread makes and closes widgets under that lock. One that goes meanwhile would be
    missing from the state while its parent lists it, and the page would then show none of them.
    """
    get_comm_manager().register_target("jupyter.widget.control", _opened)


def _opened(comm: Any, message: dict[str, Any]) -> None:
    widgets.Widget.handle_control_comm_opened(comm, message)
    answer = comm.handle_msg

    @model_lock()
    def answer_whole(request: dict[str, Any]) -> None:
        drop_closed_children()
        answer(request)

    comm.handle_msg = answer_whole


def drop_closed_children() -> None:
    """With one closed child in any box, as `bench.close()` leaves, a page could load no widget."""
    for box in [each for each in _instances.values() if isinstance(each, widgets.Box)]:
        box.children = tuple(child for child in box.children if child.comm)
