"""What an edit says about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.analysis.drift import Drift
from workbench.errors import TableError
from workbench.rows.options import format_options
from workbench.rows.row import Row, join, walk

_FATES = {
    "resized": "Resized",
    "fresh": "Made afresh",
    "dropped": "Dropped",
    "untied": "No longer tied",
}


@dataclass(frozen=True, repr=False)
class Report:
    """An edit in words, and what became of the model's tensors, by path."""

    summary: str
    resized: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    untied: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    # By row: the options that changed because they are tied to the edited one.
    followed: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    measure: Callable[[], Drift] | None = field(default=None, compare=False)

    def drift(self) -> Drift:
        """How far the edit moved the outputs on the example. This takes two real passes."""
        if self.measure is None:
            raise TableError("This report is of no edit, so there is nothing to compare.")
        return self.measure()

    def __repr__(self) -> str:
        rows = [f"{path or 'root'} ({format_options(o)})" for path, o in self.followed.items()]
        lists = {"Followed": rows} | {word: getattr(self, fate) for fate, word in _FATES.items()}
        details = [f"{word}: {few(items)}." for word, items in lists.items() if items]
        if self.kept and (self.resized or self.fresh):
            many = f"the other {len(self.kept)} tensors"
            details.append(f"Kept: {few(self.kept) if len(self.kept) < 3 else many}.")
        return " ".join([self.summary, *details, *self.notes])


def joined(summaries: Sequence[str]) -> str:
    if len(summaries) > 3:
        return f"{summaries[0]} And {len(summaries) - 1} more edits."
    return " ".join(summaries)


def combine(reports: Sequence[Report]) -> Report:
    """One report for several edits that were made as one."""
    summaries = [report.summary for report in reports if report.summary] or ["Nothing changed."]
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(item for report in reports for item in getattr(report, name)))
        for name in (*_FATES, "notes")
    }
    followed: dict[str, dict[str, Any]] = {}
    for path, options in (item for report in reports for item in report.followed.items()):
        followed.setdefault(path, {}).update(options)
    return Report(joined(summaries), followed=followed, **lists)


def losses(before: Row, after: Row) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The tensors and hooks that an edit dropped, and the ties that it cut, by their old paths."""
    now = {id(row.live): row for _, _, row in walk(after) if row.tensors}
    present = {id(row.live) for _, _, row in walk(after)}
    kept = {id(tensor) for row in now.values() for tensor in row.tensors.values()}
    first_owner: dict[int, tuple[Row | None, str]] = {}
    dropped, untied = [], []
    for path, _, row in walk(before):
        successor = now.get(id(row.live))
        if "@hooks" in row.options and id(row.live) not in present:
            dropped.append(f"the hooks of {path or 'the root'}")
        for name, tensor in row.tensors.items():
            new = successor.tensors.get(name) if successor else None
            if new is None and id(tensor) not in kept:
                dropped.append(join(path, name))
            owner, key = first_owner.setdefault(id(tensor), (successor, name))
            if new is not None and owner and owner.tensors.get(key, new) is not new:
                untied.append(join(path, name))
    return tuple(dropped), tuple(untied)


def few(paths: Sequence[str]) -> str:
    return (
        ", ".join(paths) if len(paths) <= 4 else f"{', '.join(paths[:3])} and {len(paths) - 3} more"
    )
