"""Keeps the history of a model whose tab has been closed, for as long as the user has the model."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from workbench.session.inputs import Inputs
from workbench.session.session import Session
from workbench.widgets.after_cells import AfterCells
from workbench.widgets.namespace import variables


class _Kept(NamedTuple):
    """A suspended session, and its model if an edit has put that in the place of the user's."""

    session: Session
    new_root: nn.Module | None


class SuspendedSessions:
    """Sessions by their models, which they do not keep alive."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[nn.Module, _Kept] = WeakKeyDictionary()
        self._after_cells = AfterCells(self.forget_deleted)

    def keep(self, model: nn.Module, session: Session) -> None:
        root = session.suspend()
        self._kept[model] = _Kept(session, None if root is model else root)
        self.forget_deleted()

    def resume(self, model: nn.Module) -> Session:
        """The model's earlier session, or else a new one."""
        if (kept := self._kept.pop(model, None)) is None:
            return Session(model, Inputs())
        kept.session.resume(model if kept.new_root is None else kept.new_root)
        return kept.session

    def forget_deleted(self) -> None:
        """A history can lead back to its model, through a hook or a root that was replaced."""
        held = set(map(id, variables().copy().values())) if self._kept else set()
        for model in [model for model in self._kept if id(model) not in held]:
            del self._kept[model]
