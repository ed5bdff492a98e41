"""The weights that belong to a definition, in a .safetensors file beside it."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from torch import nn
from torch.nn.parameter import is_lazy

from workbench.editing.report import few
from workbench.errors import TableError, first_line
from workbench.files import state
from workbench.files.load_weights import encoding_of, fitting, load_weights
from workbench.model import interrupts, progress
from workbench.model.encoding import store_encoding
from workbench.model.lock import model_lock
from workbench.model.read import read
from workbench.model.trust import Trust
from workbench.rows.row import walk
from workbench.session.session import Session
from workbench.widgets.lab.notice import Notice

_NO_TRUST = Trust.of(())


def unused_name(definition: Path) -> Path:
    """`net.safetensors` for `net.model.csv`, or else `net-2.safetensors` and so on."""
    names = (f"{_stem(definition)}{f'-{n}' * (n > 1)}{state.SUFFIX}" for n in count(1))
    return next(file for file in map(definition.with_name, names) if not file.exists())


def _stem(definition: Path) -> str:
    return definition.stem.removesuffix(".model")


class WeightsNotice:
    """The strip that offers to load a definition's saved weights, or to save its trained ones.

    Attributes:
        own_file: The file that it saved them in, which is the only one that it overwrites.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.notice, self._save = Notice(), save
        self.reset()

    def reset(self) -> None:
        self.own_file: Path | None = None
        self._offered: tuple[_WeightsFile, Session] | None = None
        self._done = ""

    def offer(self, session: Session, definition: Path, remembered: str | None) -> None:
        """Look for weights beside the definition, whose model has just been built."""
        found = _WeightsFile.beside(definition, remembered)
        self._offered = (found, session) if found else None

    def note_save(self, file: Path) -> None:
        self.own_file, self._done = file, f"The model is in {file.name} with its weights."

    def show(self, definition: Path, *, at_risk: bool) -> None:
        """`at_risk` says that the model has trained weights that are in no file."""
        if at_risk:
            self._offered, self._done = None, ""
            said = f"{definition.name} holds no weights, so the trained ones go when it closes."
            self.notice.say(said, "Save weights", self._save)
        elif self._offered:
            said, fits = self._offered[0].describe(self._offered[1].view.model)
            self.notice.say(said, *(("Load weights", self._load) if fits else ("OK", self._end)))
        else:
            self.notice.say(self._done, "OK", self._end)
            self._done = ""  # The next edit makes it untrue.

    def _load(self) -> None:
        if self._offered:  # Otherwise this is the second click of a double one.
            found, session = self._offered
            with model_lock():
                found.load(session.view.model)
                session.check_for_changes()
            self._end(f"The model has the weights of {found.file.name}.")

    def _end(self, text: str = "") -> None:
        self._offered = None
        self.notice.say(text, "OK")


class _WeightsFile:
    """A file of weights, of which only the header is read until they are loaded."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with state.reading(file) as reader:
            self._root = reader.root

    @classmethod
    def beside(cls, definition: Path, remembered: str | None) -> Self | None:
        """The latest of those that have the definition's name, or were saved from it."""
        stem, folder = _stem(definition), definition.parent
        named = folder.glob(f"{glob.escape(stem)}*{state.SUFFIX}")
        files = [f for f in named if re.fullmatch(r"(-\d+|\.model)?", f.stem.removeprefix(stem))]
        files += [folder / remembered] if remembered else []
        for file in sorted(filter(Path.is_file, files), key=lambda f: -f.stat().st_mtime_ns):
            with suppress(TableError, OSError):  # Some other program's file.
                return cls(file)
        return None

    def describe(self, model: nn.Module) -> tuple[str, bool]:
        """What to tell the user, and whether the weights fit the model."""
        said = f"Saved weights lie beside this file, in {self.file.name}"
        try:
            fitting(model, self.file, _NO_TRUST, None)
        except (TableError, OSError) as error:
            return f"{said}, but they no longer fit the table: {_why(error)}.", False
        kinds = {path: row.module for path, _, row in walk(self._root)}
        rows = walk(read(model))
        built = ((p, row) for p, _, row in rows if not any(map(is_lazy, row.tensors.values())))
        others = [path or "the root" for path, row in built if kinds.get(path) != row.module]
        changed = f" The table has changed since, at {few(others)}." * bool(others)
        return f"{said}. The model has fresh ones.{changed}", True

    def load(self, model: nn.Module) -> None:
        """Give the model the values, all of them or none. Its rows stay as they are."""
        with interrupts.stoppable(), progress.task(f"Loading {self.file.name}"):
            encoding = encoding_of(self.file)
            load_weights(model, self.file, _NO_TRUST, None)
        store_encoding(model, encoding)


def _why(error: Exception) -> str:
    if not isinstance(error, TableError) or (table := error.facts.get("table")) is None:
        return first_line(error).rstrip(".")
    words = {"missing": "is missing", "unexpected": "has no row", "not tied": "is tied now"}
    return few(
        [
            f"{key} {words.get(problem, f'is {saved} instead of {wanted}')}"
            for key, problem, saved, wanted, _ in table.itertuples()
        ]
    )
