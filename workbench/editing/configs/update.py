"""After an edit, updates a model's config, or blocks saving if no config describes the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from workbench.editing.configs.libraries import Config, Values
from workbench.editing.configs.outline import (
    Difference,
    Outline,
    differences,
    eval_differences,
    outline,
)
from workbench.editing.configs.search import ConfigSearch, built_outline
from workbench.editing.metadata.writer import MetadataWriter
from workbench.editing.settings import Setting, assign
from workbench.errors import describe_row
from workbench.rows.row import ancestors, is_within, join


class ConfigSnapshot:
    """A model and its config, as both were before an edit.

    If the model `is_edited` already, what its config constructs stands for its earlier state.
    """

    def __init__(self, config: Config, *, is_edited: bool) -> None:
        self.config = config
        self.module: nn.Module = config.module
        self._values = config.values()
        self._outline = (is_edited and built_outline(config, self._values)) or outline(self.module)
        self._guarded = config.guarded_places()

    def update(self, path: str, inner_models: Mapping[str, Config], writer: MetadataWriter) -> None:
        """Update the config. `inner_models` are those inside that use it too, by path."""
        live = outline(self.module)
        is_same = not any(differences(live, self._outline)) and self.config.values() == self._values
        if is_same and self.config.guarded_places() == self._guarded:
            return
        if original := built_outline(self.config, self._values):
            known = differences(self._outline, original)
            ignored = [d for d in known if d.place not in (self._guarded or ())]
            mismatches, stale = self._fit(path, live, original, ignored, writer)
        else:  # The constructor fails, so only the unedited model is known to load.
            mismatches, stale = eval_differences(live, self._outline), []
            if self._guarded is not None and not mismatches:
                return
        writer.write(self.config.extra_settings(path))
        places = {d.place for d in (*mismatches, *stale)}
        _set_guard(self.config, path, path, mismatches, places, writer)
        for inner_path, inner in inner_models.items():
            below = [d for d in mismatches if is_within(_below(path, d.path), inner_path)]
            _set_guard(inner, inner_path, path, below, places, writer)

    def _fit(
        self,
        path: str,
        live: Outline,
        original: Outline,
        ignored: Sequence[Difference],
        writer: MetadataWriter,
    ) -> tuple[list[Difference], list[Difference]]:
        """Store the best config. Returns the mismatches and the stale attributes that remain."""

        def may_change_outputs(part: str, name: str) -> bool:
            return writer.may_change_outputs(_below(path, live[part].row), name)

        def as_setting(found: Difference) -> Setting:
            part = live[found.path]
            return Setting(_below(path, part.row), vars(part.module), found.name, found.built)

        search = ConfigSearch(self.config, live, original, ignored, may_change_outputs)
        best, closest = search.run(self._values)
        # A layer's attributes are left alone while the config does not describe that layer.
        mismatched = {path for d in best.mismatches for path in (d.path, *ancestors(d.path))}
        ready = [d for d in best.stale if d.path not in mismatched or not d.path]
        if not writer.keeps_outputs(list(map(as_setting, ready))):
            return [*best.mismatches, *best.read_by_forward], best.stale
        same_head = self._has_same_modules(live)
        writer.report(path, dict(_changes("config", self._values, best.values)))
        writer.write(self.config.settings(path, best.values, same_head=same_head))
        writer.write_attributes(list(map(as_setting, ready)))
        if best.training and not best.mismatches:
            writer.notes.append(
                f"Its config cannot say that {best.training[0].describe(path)}. That matters only "
                f"in training, so {self.config.save_method} leaves it out. wb.save keeps it."
            )
        # What even the closest config gets wrong comes first, since the user can act on that.
        return [*closest.mismatches, *best.mismatches], [d for d in best.stale if d not in ready]

    def _has_same_modules(self, live: Outline) -> bool:
        """Whether no module was replaced, so that a classifier's classes keep their meaning."""
        return all(p in live and live[p].module is x.module for p, x in self._outline.items())


def _below(root: str, path: str) -> str:
    return join(root, path) if path else root


def _changes(name: str, old: Any, new: Values) -> Iterator[tuple[str, Any]]:
    """The values that differ, by dotted key, for the edit's report."""
    for key, value in new.items():
        if type(value) is dict and type(old.get(key)) is dict:
            yield from _changes(f"{name}.{key}", old[key], value)
        elif value is not old.get(key) and value != old.get(key):
            yield f"{name}.{key}", value


def _set_guard(
    config: Config,
    path: str,
    root: str,
    mismatches: Sequence[Difference],
    places: set[str],
    writer: MetadataWriter,
) -> None:
    """Block saving if there are `mismatches`, whose paths start at `root`, or else allow it."""
    was_guarded = config.guarded_places() is not None
    if mismatches:
        reason = f"{mismatches[0].describe(root)}, which its config cannot describe"
        assign([config.guard(path, reason, places)])
    elif was_guarded:
        assign([config.unguard(path)])
    if was_guarded != bool(mismatches) and not writer.notes:
        method = config.save_method + (f" of {describe_row(path)}" if path else "")
        writer.notes.append(
            f"Its config cannot describe this edit, so {method} now refuses. Use wb.save."
            if mismatches
            else f"Its config describes the model again, so {method} works."
        )
