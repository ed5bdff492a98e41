"""The report that every edit returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.analysis.drift import Drift
from workbench.errors import TableError
from workbench.rows.options import format_value
from workbench.rows.row import Row, join, walk

# By field of a report: the heading under which its tensors are listed.
_HEADINGS = {
    "resized": "Resized",
    "refitted": "Refitted",
    "fresh": "Made afresh",
    "dropped": "Dropped",
    "untied": "No longer tied",
}


@dataclass(frozen=True, repr=False)
class Report:
    """What an edit did, in words, and what became of the model's tensors.

    Attributes:
        summary: The edit in one sentence.
        resized: The paths of the tensors that changed size and kept what values they could.
        fresh: The paths of the tensors that have new values.
        dropped: The old paths of the tensors and hooks that are gone.
        untied: The old paths of the tensors that are no longer shared with another row.
        kept: The paths of all the other tensors.
        followed: By row, the options that changed because they are tied to the edited one.
        notes: Anything else that is worth knowing, such as why the outputs move.
        refitted: The paths of the tensors that were fitted to the data, to make up for lost units.

    Examples:
        >>> bench = wb.Workbench(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), torch.ones(1, 4))
        >>> bench.set("0", out_features=5).followed
        {'1': {'in_features': 5}}
    """

    summary: str
    resized: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    untied: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    followed: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    refitted: tuple[str, ...] = ()
    measure: Callable[[], Drift] | None = field(default=None, compare=False)

    def drift(self) -> Drift:
        """Measure how far the edit moved the outputs on the example. This takes two real passes.

        Returns:
            The difference between the outputs just before the edit and just after it.

        Examples:
            >>> bench = wb.Workbench(nn.Sequential(nn.Linear(4, 3)), torch.ones(1, 4))
            >>> bench.insert("identity").drift().relative
            0.0
        """
        if self.measure is None:
            raise TableError("This report is of no edit, so there is nothing to compare.")
        return self.measure()

    def __repr__(self) -> str:
        rows = [f"{path or 'root'} ({_settings(o)})" for path, o in self.followed.items()]
        lists = {"Followed": rows} | {head: getattr(self, name) for name, head in _HEADINGS.items()}
        details = [f"{heading}: {few(items)}." for heading, items in lists.items() if items]
        if self.kept and (self.resized or self.fresh):
            many = f"the other {len(self.kept)} tensors"
            details.append(f"Kept: {few(self.kept) if len(self.kept) < 3 else many}.")
        return " ".join([self.summary, *details, *self.notes])


def _settings(values: Mapping[str, Any]) -> str:
    """Unlike option text, this is never parsed, so a name such as `config.n_layer` stays plain."""
    return ", ".join(f"{name}={format_value(value)}" for name, value in values.items())


def joined(summaries: Sequence[str]) -> str:
    """One summary for several. Of more than three, only the first is spelt out."""
    if len(summaries) > 3:
        return f"{summaries[0]} And {len(summaries) - 1} more edits."
    return " ".join(summaries)


def combine(reports: Sequence[Report]) -> Report:
    """One report for several edits that were made as one."""
    summaries = [report.summary for report in reports if report.summary] or ["Nothing changed."]
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(item for report in reports for item in getattr(report, name)))
        for name in (*_HEADINGS, "notes")
    }
    followed: dict[str, dict[str, Any]] = {}
    for path, options in (item for report in reports for item in report.followed.items()):
        followed.setdefault(path, {}).update(options)
    return Report(joined(summaries), followed=followed, **lists)


def dropped_and_untied(before: Row, after: Row) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The old paths of the tensors and hooks that an edit dropped, and of those that it untied."""
    now = {id(row.live): row for row in after.subtree() if row.tensors}
    present = {id(row.live) for row in after.subtree()}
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


def few(items: Sequence[str]) -> str:
    """`a, b` for a short list, and `a, b, c and 9 more` for a long one."""
    if len(items) <= 4:
        return ", ".join(items)
    return f"{', '.join(items[:3])} and {len(items) - 3} more"
