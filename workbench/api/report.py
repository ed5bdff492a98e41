"""What an edit says about itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.rows.row import Row, join, walk


@dataclass(frozen=True, repr=False)
class Report:
    """An edit in words, and the tensors that it did not simply keep, by path."""

    summary: str
    resized: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    untied: tuple[str, ...] = ()

    def __repr__(self) -> str:
        fates = {
            "Resized": self.resized,
            "Made afresh": self.fresh,
            "Dropped": self.dropped,
            "No longer tied": self.untied,
        }
        details = (f"{fate}: {_few(paths)}." for fate, paths in fates.items() if paths)
        return " ".join([self.summary, *details])


def combine(reports: Sequence[Report]) -> Report:
    """One report for several edits that were made as one."""
    summaries = [report.summary for report in reports]
    if len(summaries) > 3:
        summaries = [summaries[0], f"And {len(summaries) - 1} more edits."]
    fates = (
        tuple(path for report in reports for path in getattr(report, fate))
        for fate in ("resized", "fresh", "dropped", "untied")
    )
    return Report(" ".join(summaries), *fates)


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


def _few(paths: Sequence[str]) -> str:
    return (
        ", ".join(paths) if len(paths) <= 4 else f"{', '.join(paths[:3])} and {len(paths) - 3} more"
    )
