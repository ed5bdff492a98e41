"""Keeps an index true where an edited window makes the example's pass fail, or cures it.

The shapes after the window are blanked, and kept aside. If the window comes to give the same result
again, they are put back, so that neither a mistake nor its undo takes a pass of the whole model.
"""

import pandas as pd

from workbench.analysis.trace import Trace
from workbench.editing.local.changes import Piece
from workbench.editing.local.windows import Window, is_plain_chain
from workbench.editing.model_index import BeforeFailure, Failure, ModelIndex, OutsideSubmodel

# The facts that a pass gives a row, with their values in a row that it does not reach.
_UNREACHED = {
    **dict.fromkeys(("input", "output", "problem", "given", "gives", "call")),
    "flops": 0,
    "memory": 0,
    "is_called": False,
}
_OF_RESULT = ("output", "gives", "memory")


def follow(
    before: ModelIndex, index: ModelIndex, piece: Piece, window: Window, found: Trace, alone: bool
) -> bool:
    """Check a window that was spliced into `index`, given its trace, and follow its failure.

    `alone` says that no other window has changed. Returns whether all later shapes have changed.
    """
    old, failure = piece.window, Failure.of(found)
    had_failure, unchanged = old.holds_failure(before), len(before.rows) - piece.core.stop
    if _problems(before, old.span) > had_failure or _problems(index, window.span) > bool(failure):
        raise OutsideSubmodel  # Such problems are found in the pass as a whole.
    if saved := index.before_failure:
        index.before_failure = saved._replace(unchanged=min(saved.unchanged, unchanged))
    result = index.facts.gives[window.tops(index)[-1]]
    if not (failure or had_failure):
        is_reached = bool(found.spans)
        if is_reached and (result is None or result != before.facts.gives[old.tops(before)[-1]]):
            raise OutsideSubmodel
        if is_reached and before.failure and not before.failure.is_plain:
            raise OutsideSubmodel
        return False
    has_others = _problems(before, slice(None)) > bool(before.failure)
    if has_others or not (alone and is_plain_chain(before, old)):
        raise OutsideSubmodel
    if failure is None:
        _resume(index, window, result, saved)
    elif not (failure.is_plain and _has_context(index, window, found)):
        raise OutsideSubmodel
    else:
        index.failure = failure
        if not had_failure:
            state = before.facts, before.ids, before.paths, before.failure
            index.before_failure = BeforeFailure(*state, unchanged)
            _stop(index, window)
    for at in reversed(window.above(index)):
        index.facts.flops[at] = index.facts.flops[index.children(at)].sum()
    return not (failure and had_failure)


def require_untouched(
    before: ModelIndex, index: ModelIndex, old: Window, window: Window, is_on_one_side: bool
) -> None:
    """For a window of a graph: it has no problem, and has no bearing on a failure elsewhere.

    `is_on_one_side` says that the pass reaches all the windows that have changed, or none.
    """
    if _problems(before, old.span) or _problems(index, window.span):
        raise OutsideSubmodel
    index.before_failure = None
    if failure := before.failure:
        is_reached = before.facts.is_called[old.start]
        is_earlier = old.stop <= before.paths.index(failure.path)
        # The words for a failure name the row that ran just before it.
        is_next = is_reached and before.paths[old.stop : old.stop + 1] == [failure.path]
        if is_next or is_reached != is_earlier or not (is_on_one_side and failure.is_plain):
            raise OutsideSubmodel


def _problems(index: ModelIndex, span: slice) -> int:
    return int(pd.notna(index.facts.problem[span]).sum())


def _has_context(index: ModelIndex, window: Window, found: Trace) -> bool:
    """Whether the window has the earlier rows that the words for its failure depend on."""
    assert found.failure
    is_after_a_row = index.facts.gives[window.start] is not None
    return window.start == 1 or (is_after_a_row and found.failure.features is not None)


def _stop(index: ModelIndex, window: Window) -> None:
    above = window.above(index)
    for name, value in _UNREACHED.items():
        getattr(index.facts, name)[window.stop :] = value
    for name in _OF_RESULT:
        getattr(index.facts, name)[above] = _UNREACHED[name]


def _resume(index: ModelIndex, window: Window, result: object, saved: BeforeFailure | None) -> None:
    count = len(index.rows) - window.stop
    if not saved or count > saved.unchanged or (saved.failure and saved.paths != index.paths):
        raise OutsideSubmodel
    start, above = len(saved.ids) - count, window.above(index)
    was_above = [int((saved.ids == index.ids[at]).argmax()) for at in above]
    if window.stop == index.end(window.parent):
        expected = (saved.facts.gives[was_above[-1]],)
    else:
        expected = saved.facts.given[start]
    if result is None or expected != (result,) or any(saved.ids[was_above] != index.ids[above]):
        raise OutsideSubmodel
    for name in _UNREACHED:
        getattr(index.facts, name)[window.stop :] = getattr(saved.facts, name)[start:]
    for name in _OF_RESULT:
        getattr(index.facts, name)[above] = getattr(saved.facts, name)[was_above]
    index.failure, index.before_failure = saved.failure, None
