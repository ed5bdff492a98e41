"""The table of versions: each one's edit, size and FLOPs, and what was measured on it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import pandas as pd

from workbench.analysis.trace import Trace, trace
from workbench.errors import TableError
from workbench.model import progress
from workbench.model.read import unwrap
from workbench.model.writes import CopyValues, perform, tentatively
from workbench.out_of_memory import recovering_memory
from workbench.session.history import History, Step
from workbench.session.inputs import Setup
from workbench.session.quality import Quality
from workbench.session.versions import Versions


class VersionTable:
    """FLOPs are counted when they are first asked for, so that no edit waits for a pass."""

    def __init__(self, setup: Setup, history: History, versions: Versions, quality: Quality):
        self._setup, self._history = setup, history
        self._versions, self._quality = versions, quality
        self._flops = WeakKeyDictionary[Step, float]()

    def forget_flops(self) -> None:
        """There is another example."""
        self._flops.clear()

    def frame(self, present: Callable[[], Trace]) -> pd.DataFrame:
        """`present` gives the trace of the model as it is."""
        frame = self._versions.frame(with_digest=self._quality.has_figures)
        versions = self._history.versions
        self._flops[self._history.current] = _flops_of(present())
        if missing := [step for step in versions.values() if step not in self._flops]:
            with progress.task("Counting FLOPs", len(missing), "version") as advance:
                self._count(missing, advance)
        frame.insert(2, "flops", [self._flops[step] for step in versions.values()])
        measured = self._quality.table({version.number: version.digest for version in versions})
        for at, name in enumerate(measured, 3):
            frame.insert(at, name, measured[name])
        frame.attrs |= measured.attrs
        return frame

    def _count(self, targets: Sequence[Step], advance: Callable[[], object]) -> None:
        """Give the model the rows of other steps for a while. No values are copied.

        It goes from each straight on to the next, so that no step is reversed again and again.
        """
        setup, here, counted = self._setup, self._history.current, dict.fromkeys(targets, math.nan)
        flipped: set[Step] = set()
        with tentatively():
            for target in reversed(targets) if setup.example is not None else ():
                # Other code may have rearranged the rows, so that the way there is closed.
                with suppress(TableError), recovering_memory():
                    for step, reached in self._history.route(target, here):
                        step.sync_mode(setup.model)
                        writes = [w for w in step.model_writes if not isinstance(w, CopyValues)]
                        perform(writes[::-1] if step in flipped else writes)
                        flipped ^= {step}
                        here = reached
                    counted[target] = _flops_of(trace(unwrap(setup.model), setup.example))
                advance()
        self._flops.update(counted)


def _flops_of(found: Trace) -> float:
    is_whole = found.spans and found.failure is None
    return sum(op.flops for op in found.ops) if is_whole else float("nan")
