"""What an edit says about itself."""

from collections.abc import Sequence
from dataclasses import dataclass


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


def _few(paths: Sequence[str]) -> str:
    return (
        ", ".join(paths) if len(paths) <= 4 else f"{', '.join(paths[:3])} and {len(paths) - 3} more"
    )
