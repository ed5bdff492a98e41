"""Keeps results that were measured by path, such as a profile, and knows when they are stale."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from workbench.model.devices import Placement, model_placement
from workbench.session.digest import Digest
from workbench.session.events import Events, Measured
from workbench.session.inputs import Setup
from workbench.session.view import Measurement


class Measurements:
    """The latest result of each name. An edit, a new input or new weights make it stale."""

    def __init__(
        self, setup: Setup, events: Events, keys_of: Callable[[Iterable[str]], dict[str, str]]
    ) -> None:
        self._setup, self._events, self._keys_of = setup, events, keys_of
        self.results: dict[str, Measurement] = {}
        # The model as each result that is still current saw it.
        self._digests: dict[str, tuple[Digest, Placement]] = {}

    def keep(self, name: str, frame: pd.DataFrame, about: str = "", details: Any = None) -> None:
        """Store a frame whose index has the paths of the model's rows and operations."""
        found = Measurement(frame.copy(), self._keys_of(frame.index), about, details=details)
        self.results = self.results | {name: found}
        self._digests[name] = self._state(thorough=True)
        self._events.emit(Measured(name))

    def discard(self, name: str) -> None:
        self.results = {other: kept for other, kept in self.results.items() if other != name}
        self._digests.pop(name, None)
        self._events.emit(Measured(None))

    def check_model(self) -> None:
        """Notice what training or the user's own code has done to the model."""
        now = self._state() if self._digests else None
        self._outdate(name for name, seen in self._digests.items() if seen != now)

    def outdate(self) -> None:
        self._outdate(self._digests)

    def _state(self, *, thorough: bool = False) -> tuple[Digest, Placement]:
        """With the device, since the same weights take another time on another."""
        return self._setup.digest(thorough=thorough), model_placement(self._setup.model)

    def _outdate(self, names: Iterable[str]) -> None:
        if stale := {name: replace(self.results[name], is_stale=True) for name in names}:
            self.results = self.results | stale
            for name in stale:
                del self._digests[name]
            self._events.emit(Measured(None))
