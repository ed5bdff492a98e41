"""Builds the fixes that findings offer, from ordinary edits."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import nn

from workbench.diagnostics.finding import Fix, named
from workbench.editing.edits.draft import Edit
from workbench.editing.edits.options import SetOptions
from workbench.editing.edits.structure import Insert, Remove, Replace, Wrap
from workbench.editing.edits.training import Initialise, SetLR
from workbench.editing.initialise import own_reset
from workbench.rows.options import format_options
from workbench.rows.row import join, parent_path

# By path.
Modules = Mapping[str, nn.Module]


def remove_row(modules: Modules, path: str) -> Fix:
    """Remove a row from a Sequential, or an operation. Any other row becomes an identity."""
    if path not in modules or _is_in_sequence(modules, path):
        return Fix(f"Remove {named([path])}", (Remove([path]),))
    return replace([path], "identity")


def insert_beside(
    modules: Modules,
    side: Literal["before", "after"],
    paths: Sequence[str],
    kind: str,
    options: Mapping[str, Any] | None = None,
) -> Fix:
    """Insert a new row next to each path, first wrapping those that are in no Sequential."""
    edits: list[Edit] = []
    for path in reversed(paths):  # An insertion renumbers the rows after it.
        if not _is_in_sequence(modules, path):
            edits.append(Wrap(path, "sequential"))
            path = join(path, "0")
        edits.append(Insert(kind, options, place={side: path}))
    return Fix(f"Insert {kind} {side} {named(paths)}", tuple(edits))


def replace(paths: Sequence[str], kind: str, options: Mapping[str, Any] | None = None) -> Fix:
    edit = Replace(list(paths), kind, options)
    return Fix(f"Replace {named(paths)} with {kind}", (edit,))


def set_options(paths: Sequence[str], **options: Any) -> Fix:
    edit = SetOptions(list(paths), options)
    return Fix(f"Set {format_options(options)} on {named(paths)}", (edit,))


def initialise(paths: Sequence[str], scheme: str = "default", **settings: Any) -> Fix | None:
    if not (paths := list(dict.fromkeys(paths))):
        return None
    how = "afresh" if scheme == "default" else f"by {scheme}"
    return Fix(f"Initialise {named(paths)} {how}", (Initialise(paths, scheme, settings),))


def reset(modules: Modules, paths: Sequence[str]) -> Fix | None:
    """Initialise each row as its constructor did or, failing that, by Xavier's scheme."""
    able = [path for path in paths if own_reset(modules[path])]
    others = [path for path in paths if path not in able and has_matrix(modules[path])]
    return together(initialise(others, "xavier_uniform"), initialise(able))


def set_rate(lr: float) -> Fix:
    return Fix(f"Set the learning rate to {lr:g}", (SetLR(lr),))


def together(*fixes: Fix | None) -> Fix | None:
    """One fix that applies these in order, or None if there are none."""
    if not (parts := list(filter(None, fixes))):
        return None
    first, *rest = (fix.summary for fix in parts)
    summary = ", then ".join([first, *(text[0].lower() + text[1:] for text in rest)])
    return Fix(summary, tuple(edit for fix in parts for edit in fix.edits))


def has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _is_in_sequence(modules: Modules, path: str) -> bool:
    return bool(path) and type(modules[parent_path(path)]).forward is nn.Sequential.forward
