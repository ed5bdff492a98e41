"""Moves a model through its history, and saves the trained weights that a move leaves behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import pandas as pd
from torch import nn
from torch.optim import Optimizer

from workbench.editing.checksums import Checksums
from workbench.editing.live_optimizers import announce_steps_to
from workbench.editing.reversible import Trainee
from workbench.editing.saved_weights import SavedWeights
from workbench.errors import TableError
from workbench.session.history import History, Step, Version
from workbench.session.report import few


class Versions:
    """Knows which version the model is at, and whether it has been trained since it got there."""

    def __init__(self, history: History, model: Callable[[], nn.Module]) -> None:
        self._history, self._model = history, model
        # The latest that are known. An edit starts from them, and need not read every weight.
        self._checksums, self._is_outdated = Checksums({}), False
        announce_steps_to(self)

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_outdated = True

    def before_edit(self) -> None:
        if self._history.current.version.checksums is None:
            self._history.current.version.checksums = self._read()

    def record(self, step: Step, part: nn.Module | None) -> None:
        """Add an edit that has been made, and that has changed nothing outside `part`."""
        model, patched = self._model(), None
        step.measure(model, part)
        if part is not None and not self._is_outdated:
            patched = self._checksums.patched(part, _held_modules(step))
        self._checksums = patched or self._read(thorough=False)
        step.checksums = step.latest = self._checksums
        self._history.record(step, model)

    def frame(self) -> pd.DataFrame:
        now = self._observe()
        versions, current = self._history.versions, self._history.current.version
        counts = [(now if v is current else v.checksums or now).parameter_count for v in versions]
        columns = {
            "edit": [version.edit for version in versions],
            "parameters": counts,
            "saved": [version.weights is not None for version in versions],
            "current": [version is current for version in versions],
        }
        return pd.DataFrame(columns, pd.Index([v.number for v in versions], name="version"))

    def find(self, number: Any) -> Version:
        versions = {version.number: version for version in self._history.versions}
        if isinstance(number, bool) or not isinstance(number, Integral) or number not in versions:
            known = few(list(map(str, versions)))
            raise TableError(f"There is no version {number!r}. bench.versions has {known}.")
        return versions[int(number)]

    def is_at(self, version: Version) -> bool:
        self._observe()
        return version is self._history.current.version

    def step(self, optimizer: Optimizer | None, *, back: bool) -> list[Version]:
        """Undo or redo one step. Returns the saved version that it has left, if any."""
        history = self._history
        step = history.current if back else history.redoable[-1]
        left = self._walk([(step, step.parent if back and step.parent else step)], optimizer)
        history.redoable = [*history.redoable, step] if back else history.redoable[:-1]
        return left

    def restore(self, version: Version, optimizer: Optimizer | None) -> list[Version]:
        """Go to another version. Returns the saved ones that it has left."""
        self._observe(thorough=False)
        history = self._history
        target, tip = history.versions[version], next(iter(history.redoable), history.current)
        route = history.route(target)
        if version.weights is None:
            left = self._walk(route, optimizer)
        else:
            # Every weight is about to be overwritten, so trained or not, this state is saved.
            left = [self._save(optimizer)]
            with self._or_back(optimizer):
                self._reverse(route, optimizer)
                version.weights.load(self._model())
            target.version, version.checksums = version, self._read()
        line = list(tip.ancestry())
        history.redoable = line[: line.index(target)] if target in line else []
        if target not in line or any(step.is_settled for step in history.redoable):
            history.redoable = []
            history.kept.setdefault(tip.version, tip)
        for step, _ in route:
            step.measure(self._model())
        history.trim(target, self._model())
        return left

    def _walk(self, route: list[tuple[Step, Step]], optimizer: Optimizer | None) -> list[Version]:
        """Follow the route on today's weights."""
        history, left, now = self._history, [], self._observe(thorough=False)
        with self._or_back(optimizer):
            for hop in route:
                version = history.current.version
                if version.weights or not now.matches(version.checksums or now):
                    left.append(self._save(optimizer))
                self._reverse([hop], optimizer)
                now = self._checksums
                self._arrive(now, is_safe=version.weights is not None or version.is_derived)
        return left

    @contextmanager
    def _or_back(self, optimizer: Optimizer | None) -> Iterator[None]:
        """After a refusal, the model returns to the step that it is at now."""
        start = self._history.current
        try:
            yield
        except BaseException:
            self._reverse(self._history.route(start), optimizer)
            raise

    def _reverse(self, route: list[tuple[Step, Step]], optimizer: Optimizer | None) -> None:
        for step, reached in route:
            step.is_pristine &= self._checksums.matches(step.latest)
            step.reverse(self._model, optimizer)
            step.latest = self._checksums = self._checksums.updated(self._model(), read_tails=False)
            self._history.current = reached

    def _arrive(self, now: Checksums, *, is_safe: bool) -> None:
        step = self._history.current
        if step.version.checksums and now.matches(step.version.checksums):
            return
        if step.version.weights:
            step.version = self._history.new_version(step.version.edit, step.version.checksums)
        if is_safe:
            step.version.checksums, step.version.is_derived = now, True

    def _observe(self, *, thorough: bool = True) -> Checksums:
        """Read the weights. A saved version that has been trained further is a new one."""
        now, step = self._read(thorough=thorough), self._history.current
        if (old := step.version).weights and not now.matches(old.checksums or now):
            edit = f"Trained version {old.number} further."
            step.version = self._history.new_version(edit, old.checksums)
        return now

    def _read(self, *, thorough: bool = True) -> Checksums:
        known = Checksums({}) if thorough or self._is_outdated else self._checksums
        self._checksums, self._is_outdated = known.updated(self._model()), False
        return self._checksums

    def _save(self, optimizer: Optimizer | None) -> Version:
        history, model = self._history, self._model()
        version = history.current.version
        if version.weights is None:
            history.store.limit_memory(history.room)
            optimizers = Trainee.of(model, optimizer).optimizers
            version.weights = SavedWeights(model, optimizers, history.store)
            version.checksums, history.kept[version] = self._read(), history.current
        return version


def _held_modules(step: Step) -> Iterator[nn.Module]:
    for value in (value for write in step.writes for value in write.held()):
        if isinstance(value, nn.Module):
            yield from value.modules()
