"""Gives a page that loads a consistent picture of the widgets, even while a model is training."""

from typing import Any

import ipywidgets as widgets
from comm import get_comm_manager

from workbench.model.lock import model_lock


def answer_reloads_between_steps() -> None:
    """Hold the model's lock while ipywidgets collects the state of all widgets for a page.

    The training thread makes and closes widgets under that lock. One that goes meanwhile would be
    missing from the state while its parent lists it, and the page would then show none of them.
    """
    get_comm_manager().register_target("jupyter.widget.control", _opened)


def _opened(comm: Any, message: dict[str, Any]) -> None:
    widgets.Widget.handle_control_comm_opened(comm, message)
    comm.handle_msg = model_lock()(comm.handle_msg)
