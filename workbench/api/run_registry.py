"""Holds the runs of `wb.watch`, so that one records without a variable.

A run that is released goes on only if the user holds it. No run keeps its model alive.
"""

from typing import TYPE_CHECKING

from torch import nn

from workbench.model.read import unwrap
from workbench.monitoring.stepping import parameter_ids
from workbench.monitoring.watcher import Watcher

if TYPE_CHECKING:
    from workbench.api.run import Run

# A sweep may keep all its models, and each live run has a history and hooks.
MAX_RUNS = 16

# The oldest first.
_held: "dict[Run, Watcher]" = {}


def hold(run: "Run", watcher: Watcher) -> None:
    """Hold a new run, and release those that it replaces or whose model is gone."""
    for old, old_watcher in list(_held.items()):
        if _replaces(watcher, old_watcher):
            del _held[old]
            # A cell's output or a Workbench would hold it, and keep it recording for good.
            if old._is_shown and not old._is_entered:
                old.close()
    _held[run] = watcher
    if len(_held) > MAX_RUNS:
        del _held[next(iter(_held))]


def runs(model: nn.Module | None) -> "list[Run]":
    """The held runs of a model, or of all models, the oldest first."""
    return [
        run for run, watcher in _held.items() if model is None or watcher.model() is unwrap(model)
    ]


def _replaces(new: Watcher, old: Watcher) -> bool:
    """Two watches of one model stand side by side if their optimisers train different parts."""
    model = old.model()
    if model is None or model is not new.model():
        return model is None
    if old.optimizer is None or new.optimizer is None:
        return True
    part = parameter_ids(old.optimizer).intersection(map(id, model.parameters()))
    return not part or not part.isdisjoint(parameter_ids(new.optimizer))
