"""Tells the user of a watched run's warnings and errors: under the cell, or in the log."""

import logging
import os
import sys
from collections import defaultdict
from contextlib import nullcontext, suppress
from functools import cache
from multiprocessing.util import Finalize
from weakref import WeakSet

from torch import distributed as dist

from workbench.diagnostics.finding import Finding
from workbench.model.distributed import is_distributed
from workbench.notebook import current_shell
from workbench.session.runs import Recording
from workbench.widgets.finding_text import as_html, as_text

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING}
_logger = logging.getLogger("workbench.findings")
_reported: WeakSet[Recording] = WeakSet()


def report_findings(recording: Recording) -> None:
    """Show each finding once, as soon as it is sure, and else when the cell or the process ends.

    One that has gone is shown again if a later edit, such as an undo, brings it back.
    """
    shown: defaultdict[str, set[str]] = defaultdict(set)
    # By rule that finds nothing any more, the step of the last edit before it fell silent.
    gone_since: dict[str, int] = {}
    timeline = recording.timeline
    was_first = _is_first_rank()  # The process group may be gone by the end.

    def show_new(findings: list[Finding]) -> None:
        edited_at = timeline.marks[-1][0] if timeline.marks else -1
        rules = {finding.rule for finding in findings}
        for rule in list(shown):
            if rule not in rules:
                gone_since.setdefault(rule, edited_at)
            elif gone_since.pop(rule, edited_at) != edited_at:
                del shown[rule]
        for finding in findings if was_first and _is_first_rank() else ():
            paths = shown[finding.rule]
            # Later evidence may put the same fault on another row, which is nothing new.
            count = sum(f.rule == finding.rule and f.severity in _LEVELS for f in findings)
            if finding.severity in _LEVELS and finding.path not in paths and len(paths) < count:
                paths.add(finding.path)
                _show(finding)

    recording.findings.listen(show_new)
    _reported.add(recording)
    _settle_at_exit(os.getpid())
    if shell := current_shell():
        shell.events.register("post_run_cell", _settle_all)  # It registers a function only once.


def _is_first_rank() -> bool:
    return dist.get_rank() == 0 if is_distributed() else os.environ.get("RANK", "0") == "0"


def _show(finding: Finding) -> None:
    if not _logger.isEnabledFor(level := _LEVELS[finding.severity]):
        return
    # This takes any progress bars off their lines, and draws them again below.
    bars = sys.modules.get("tqdm")
    with bars.tqdm.external_write_mode(sys.stderr) if bars else nullcontext():
        if hasattr(current_shell(), "kernel"):
            from IPython.display import display

            html = as_html([finding], "Workbench")
            display({"text/plain": as_text(finding), "text/html": html}, raw=True)
        else:
            _logger.log(level, "%s", as_text(finding))


@cache
def _settle_at_exit(process: int) -> None:
    # Unlike `atexit`, this also runs in a process that multiprocessing has started.
    Finalize(None, _settle_all, exitpriority=0)


def _settle_all(result: object = None) -> None:
    for recording in list(_reported):
        with suppress(Exception):  # A device may have failed, which the user has been told.
            recording.inspect()
        recording.findings.settle()
