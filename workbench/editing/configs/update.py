"""After an edit, updates a model's config, or blocks its way of saving if no config would do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from workbench.editing.configs.libraries import Config, Values
from workbench.editing.configs.outline import Aspect, Difference, Outline, differences, outline
from workbench.editing.configs.search import Search, built_outline
from workbench.editing.metadata.writer import MetadataWriter
from workbench.editing.settings import Setting
from workbench.errors import describe_row
from workbench.rows.row import ancestors, is_within, join


class ConfigSnapshot:
    """A module with a config, as both were before an edit.

    If it `is_edited` already, it is taken to have been what its config builds.
    """

    def __init__(self, config: Config, *, is_edited: bool) -> None:
        self.config = config
        self.module: nn.Module = config.module
        self._values = config.values()
        self._outline = (is_edited and built_outline(config, self._values)) or outline(self.module)
        self._guarded = config.guarded_places()

    def update(self, path: str, sharers: Mapping[str, Config], writer: MetadataWriter) -> None:
        """`sharers` are the models within this one that use the same config, by path."""
        live = outline(self.module)
        is_same = not any(differences(live, self._outline)) and self.config.values() == self._values
        if is_same and self.config.guarded_places() == self._guarded:
            return
        if original := built_outline(self.config, self._values):
            known = differences(self._outline, original)
            ignored = [d for d in known if d.place not in (self._guarded or ())]
            faults, records = self._fit(path, live, original, ignored, writer)
        else:  # Without a constructor to ask, only the unedited model is known to load.
            faults = [
                d for d in differences(live, self._outline) if d.aspect is not Aspect.TRAINING
            ]
            records = []
            if self._guarded is not None and not faults:
                return
        writer.write(self.config.repairs(path), affects_forward=True)
        places = {d.place for d in (*faults, *records)}
        _set_guard(self.config, path, path, faults, places, writer)
        for inner_path, inner in sharers.items():
            below = [d for d in faults if is_within(_below(path, d.path), inner_path)]
            _set_guard(inner, inner_path, path, below, places, writer)

    def _fit(
        self,
        path: str,
        live: Outline,
        original: Outline,
        ignored: Sequence[Difference],
        writer: MetadataWriter,
    ) -> tuple[list[Difference], list[Difference]]:
        """Write the best config. Returns the faults that remain, and the outdated attributes."""

        def may_change_outputs(part: str, name: str) -> bool:
            return writer.may_change_outputs(_below(path, live[part].row), name)

        def as_setting(found: Difference) -> Setting:
            part = live[found.path]
            return Setting(_below(path, part.row), vars(part.module), found.name, found.built)

        search = Search(self.config, live, original, ignored, may_change_outputs)
        best, closest = search.run(self._values)
        # What a layer records stays while the config does not describe that layer.
        faulty = {p for fault in best.faults for p in (fault.path, *ancestors(fault.path))}
        ready = [d for d in best.outdated if d.path not in faulty or not d.path]
        if not writer.keeps_outputs(list(map(as_setting, ready))):
            return [*best.faults, *best.doubtful], best.outdated
        same_head = self._has_same_modules(live)
        writer.report(path, dict(_changes("config", self._values, best.values)))
        writer.write(
            self.config.settings(path, best.values, same_head=same_head), affects_forward=True
        )
        writer.write_attributes(list(map(as_setting, ready)))
        # What even the closest config gets wrong is the reason that the user can act on.
        return [*closest.faults, *best.faults], [d for d in best.outdated if d not in ready]

    def _has_same_modules(self, live: Outline) -> bool:
        return all(p in live and live[p].module is x.module for p, x in self._outline.items())


def _below(root: str, path: str) -> str:
    return join(root, path) if path else root


def _changes(name: str, old: Any, new: Values) -> Iterator[tuple[str, Any]]:
    for key, value in new.items():
        if type(value) is dict and type(old.get(key)) is dict:
            yield from _changes(f"{name}.{key}", old[key], value)
        elif value is not old.get(key) and value != old.get(key):
            yield f"{name}.{key}", value


def _set_guard(
    config: Config,
    path: str,
    root: str,
    faults: Sequence[Difference],
    places: set[str],
    writer: MetadataWriter,
) -> None:
    """The paths of the `faults` start at `root`."""
    was_guarded = config.guarded_places() is not None
    if faults:
        reason = f"{faults[0].describe(root)}, which its config cannot describe"
        writer.write([config.guard(path, reason, places)], affects_forward=False)
    elif was_guarded:
        writer.write([config.unguard(path)], affects_forward=False)
    if was_guarded != bool(faults) and not writer.notes:
        writer.notes.append(guard_note(config.saver, path, is_blocked=bool(faults)))


def guard_note(saver: str, path: str, *, is_blocked: bool) -> str:
    saver += f" of {describe_row(path)}" if path else ""
    if is_blocked:
        return f"Its config cannot describe this edit, so {saver} now refuses. Use wb.save."
    return f"Its config describes the model again, so {saver} works."
