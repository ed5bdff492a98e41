"""Tries an edit with children that only pass values on, to see what an expression is given.

Torch's functions reorder and fill in their arguments, so a call does not show which expression in
the source gave which tensor.
"""

import ast
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.analysis.dataflow import Node
from workbench.analysis.trace import Trace, trace_pass
from workbench.editing.operations.aliases import Aliases
from workbench.editing.operations.targets import Target
from workbench.errors import TableError, blame
from workbench.execution.calls import module_paths
from workbench.execution.fake import aten
from workbench.execution.operations import OperationNames
from workbench.model.forward.classes import SetEditedClass, class_with, edits_of
from workbench.model.forward.edits import AFTER, BEFORE, ForwardEdit
from workbench.model.forward_source import names_its_children
from workbench.model.nested import tensors_in
from workbench.model.read import children_of
from workbench.model.writes import ChildSwap, perform, tentatively


class Operand(NamedTuple):
    """An operand that is a tensor, or a list of them."""

    position: int
    tensors: int
    is_list: bool
    follows_input: bool
    is_float: bool
    # Whether other code reads its memory after the operation, by another way than the result.
    is_read_later: bool


class _Probe(nn.Module):
    """Marks each tensor with one operation, which is `detach` for those in a list.

    A clone parts a tensor from its other readers.
    """

    def __init__(self, *, clones: bool = False) -> None:
        super().__init__()
        self.clones = clones

    def forward(self, value: Any) -> Any:
        if self.clones and isinstance(value, Tensor):
            return value.clone()
        for tensor in tensors_in(value):
            (aten.alias if tensor is value else aten.detach)(tensor)
        return value


def probe(
    before: Trace, targets: Sequence[Target], cloned: Container[Target]
) -> dict[Target, list[Operand]]:
    """The operands of each target. Only the `cloned` ones tell whether they are read later.

    Raises:
        TableError: An edit there would not run once for each call, or would change other calls.
    """
    if not targets:
        return {}
    probes: dict[Target, dict[int | None, _Probe]] = defaultdict(dict)
    numbers = count()
    with tentatively():
        for target in targets:
            module, edits, added = target.module, [*edits_of(target.module)], {}
            given = [a for a, x in enumerate(target.operands) if not isinstance(x, ast.Constant)]
            for position in (*given, None):
                name = f"_probe_{next(numbers)}"
                clones = position is not None and target in cloned
                added[name] = probes[target][position] = _Probe(clones=clones)
                how = (AFTER, name, ()) if position is None else (BEFORE, name, (position,))
                edits += (ForwardEdit(place, *how) for place in target.places)
            with blame(target.path):
                set_class = SetEditedClass(module, class_with(module, tuple(edits)))
                perform([set_class, ChildSwap(module, module._modules | added)])
        rows = module_paths(before.rows[0][1])
        after = trace_pass(rows, before.example, before.kind, operations=OperationNames())
    assert after.dataflow
    calls: dict[nn.Module, list[Node]] = defaultdict(list)
    for node in after.dataflow.nodes.values():
        calls[node.call.module].append(node)
    for target in targets:
        _require_one_call_each(before, target, [calls[each] for each in probes[target].values()])
    _require_same_calls(before, after, targets)
    aliases = Aliases(after)
    return {
        target: [
            operand
            for position, each in probes[target].items()
            if position is not None
            and (operand := _operand(aliases, position, calls[each], calls[probes[target][None]]))
        ]
        for target in targets
    }


def _operand(
    aliases: Aliases, position: int, calls: Sequence[Node], results: Sequence[Node]
) -> Operand | None:
    values = [[op.operands[0] for op in aliases.ops_of(node.span)] for node in calls]
    if not any(values):
        return None
    pairs = zip(results, values, strict=False)
    return Operand(
        position,
        tensors=max(map(len, values)),
        is_list=any(op.name == "detach" for node in calls for op in aliases.ops_of(node.span)),
        follows_input=any(node.follows_input for node in calls),
        is_float=any(value.meta.dtype.is_floating_point for given in values for value in given),
        is_read_later=any(aliases.is_read_after(r.span, v) for r, given in pairs for v in given),
    )


def _require_one_call_each(before: Trace, target: Target, calls: list[list[Node]]) -> None:
    runs, wanted = max(map(len, calls)), len(target.calls)
    name = type(target.module).__name__
    if runs == wanted or (before.failure and runs):
        return
    if runs > wanted:
        cause = _runs_every_child(name)
    elif runs:
        cause = f"An edit of {target.code} would reach only {runs} of its {wanted} calls."
    else:
        cause = (
            f"An edit of {target.code} would have no effect, since {name} reaches that code "
            "through a stored function or an autograd.Function."
        )
    raise TableError(cause, row=target.path)


def _require_same_calls(before: Trace, after: Trace, targets: Sequence[Target]) -> None:
    old, new = (
        [span.call.path for span in trace.spans if not isinstance(span.call.module, _Probe)]
        for trace in (before, after)
    )
    if (old == new and not after.failure) or (before.failure and old == new[: len(old)]):
        return
    for target in targets:
        if not names_its_children(type(target.module), children_of(target.module)):
            raise TableError(_runs_every_child(type(target.module).__name__), row=target.path)
    what = after.failure.describe() if after.failure else "It would call other rows."
    cause = f"Its forward does not run as before once it calls a new row there. {what}"
    raise TableError(cause, row=targets[0].path)


def _runs_every_child(name: str) -> str:
    return f"{name} runs all of its children in turn, so it cannot be given one for this place."
