"""Checks a spliced index with a pass that runs the hand-written forwards, but not their branches.

A library's `forward` may read its layers in any way, so only running it shows whether it notices
an edit. Its layers need not run for that, since the index knows what each gives for what it got.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from workbench.analysis.spans import CallSpan
from workbench.analysis.trace import trace_pass
from workbench.editing.local.calls import RecordedCall
from workbench.editing.local.row_facts import given_to
from workbench.editing.local.windows import is_separable
from workbench.editing.model_index import ModelIndex, writes_in_place
from workbench.execution.fake import FakeTensor
from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.ops import Value
from workbench.model.nested import tensors_in


def is_confirmed(index: ModelIndex, example: Any) -> bool:
    """Whether the example's pass makes just the calls that the index has, with the same shapes."""
    if index.is_provisional or index.failure or index.writes_in_place:
        return False
    facts, skipper = index.facts, _Skipper(index)
    rows = list(zip(index.paths, index.modules, strict=True))
    found = trace_pass(rows, example, "fake", others=[skipper])
    if found.failure or writes_in_place(found) or any(op.outputs is None for op in found.ops):
        return False
    is_called, flops = np.zeros_like(facts.is_called), sum(op.flops for op in found.ops)
    for span in found.spans:
        at = index.positions[span.call.path]
        if at in skipper.skipped:
            if is_called[at] or not _has_same_arguments(index, at, span):
                return False
            branch = slice(at, index.end(at))
            is_called[branch], flops = facts.is_called[branch], flops + facts.flops[at]
        elif not is_called[at]:
            if (span.call.input, span.output) != (facts.input[at], facts.output[at]):
                return False
            is_called[at] = True
    if flops != facts.flops[0] or not np.array_equal(is_called, facts.is_called):
        return False
    for call in filter(None, facts.call):
        call.is_repeated = False
    return True


def _has_same_arguments(index: ModelIndex, at: int, span: CallSpan) -> bool:
    call = RecordedCall(span.outline) if span.outline else None
    return bool(given_to(span) == index.facts.given[at] and call == index.facts.call[at])


class _Skipper(Observer):
    """Answers each separable branch's call with the index's result, if a real call gave that."""

    def __init__(self, index: ModelIndex) -> None:
        self._index, self.skipped = index, set[int]()

    def around_pass(self, execution: Execution) -> AbstractContextManager[Any]:
        assert execution.recorder
        self._recorder = execution.recorder
        return nullcontext()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index, given = self._index, tensors_in((args, kwargs))
        meta = index.facts.gives[at := index.positions[call.path]]
        if not (at and meta and given and call.module._modules and is_separable(index, at)):
            return None
        if (recorded := index.facts.call[at]) and recorded.is_repeated:
            return None
        self.skipped.add(at)
        result = FakeTensor(meta, given[0].device)
        self._recorder.bind(result, Value(result, meta, False, None))
        return result
