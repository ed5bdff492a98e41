"""Chooses what a new child is given, and how it keeps the effect of writes in place."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from torch import nn

from workbench.analysis.trace import Trace
from workbench.catalog.registry import kind_of
from workbench.editing.operations.aliases import Aliases
from workbench.editing.operations.probe import Operand, probe
from workbench.editing.operations.targets import Target
from workbench.errors import TableError
from workbench.model.forward.edits import AFTER, BEFORE, REPLACE, ForwardEdit


class Wiring:
    """Probes the targets once, and then gives the edit for each, without its place and child."""

    def __init__(self, trace: Trace, targets: Sequence[Target]) -> None:
        aliases = Aliases(trace)

        def those(test: Callable[..., bool]) -> set[Target]:
            return {each for each in targets if any(test(call.span) for call in each.calls)}

        self._in_place = those(aliases.is_in_place)
        self._written = those(aliases.is_result_written_later)
        self._operand_written = those(aliases.is_operand_written_later)
        self._written_views = those(aliases.is_view) & self._written
        self._operands = probe(trace, targets, self._in_place | self._written_views)
        # One probe's clone hides an alias from the next, so all writes are kept if one must be.
        self._keeps_writes = any(map(self._is_write_needed, self._in_place))

    def _is_write_needed(self, target: Target) -> bool:
        """Whether other code sees the target's write in place without using its result."""
        source, node = target.locations[0][:2]
        statements = (each for each in ast.walk(source.tree) if isinstance(each, ast.Expr))
        is_discarded = any(statement.value is node for statement in statements)
        return is_discarded or any(each.is_read_later for each in self._operands[target][:1])

    def edit(self, target: Target, action: str, cls: type[nn.Module] | None) -> ForwardEdit:
        """`cls` is the new child's class, or None if the operation is being removed."""
        if target not in self._operands:
            return ForwardEdit((), action)
        operands = self._operands[target]
        if target in self._written_views and any(each.is_read_later for each in operands[:1]):
            raise TableError(
                f"Later code writes through the view {target.code} into its input, which it could "
                "not do through a row."
            )
        edit = ForwardEdit((), action)
        if action == REPLACE and cls:
            edit = self._given_to(cls, target, edit)
        elif action != AFTER:
            edit = edit._replace(operands=(self._only_input(target, action).position,))
        if target in self._in_place and self._keeps_writes and operands:
            return edit._replace(overwrites=operands[0].position, clones=action == BEFORE)
        # The child may return its input, or keep its output for the backward pass.
        if action == BEFORE:
            clones = target in self._in_place | self._written_views
        else:
            clones = target in self._written or (
                action == REPLACE and target in self._operand_written
            )
        output = target.calls[0].span.output
        is_tensor = isinstance(output, tuple) and all(isinstance(size, int) for size in output)
        return edit._replace(clones=clones and (is_tensor or action == BEFORE))

    def _choices(self, target: Target) -> Iterator[list[Operand]]:
        """The operands that come from the model's input, those without masks, and then all."""
        operands = self._operands[target]
        data = [each for each in operands if each.follows_input]
        yield from filter(None, (data, [each for each in data if each.is_float]))
        yield operands

    def _only_input(self, target: Target, action: str) -> Operand:
        for choice in self._choices(target):
            if len(choice) == 1 and not choice[0].is_list:
                return choice[0]
        what = "a removal would keep" if action == REPLACE else "the new row would take"
        if not (inputs := next(self._choices(target))):
            raise TableError(f"{target.code} takes no tensor that {what}.")
        advice = (
            "To keep the first, replace it by passthrough."
            if action == REPLACE
            else "Insert it after the row or the operation that gives that input."
        )
        cause = f"{target.code} has {_count(inputs)} inputs, so it is unclear which {what}."
        raise TableError(f"{cause} {advice}")

    def _given_to(self, cls: type[nn.Module], target: Target, edit: ForwardEdit) -> ForwardEdit:
        for choice in self._choices(target):
            edit = edit._replace(operands=tuple(each.position for each in choice))
            if _takes(cls, _count(choice)):
                return edit._replace(unpacked=tuple(e.position for e in choice if e.is_list))
            if kind_of(cls) is None and _takes(cls, len(choice)):
                return edit
        count = _count(next(self._choices(target)))
        inputs = "one input" if count == 1 else f"{count} inputs"
        raise TableError(f"{target.code} has {inputs}, which {cls.__name__}.forward cannot take.")


def _count(operands: Sequence[Operand]) -> int:
    return sum(each.tensors for each in operands)


def _takes(cls: type[nn.Module], inputs: int) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(cls.forward).bind(*range(1 + inputs)))
    return False
