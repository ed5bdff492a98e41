"""Makes the edits of one expression in a syntax tree."""

import ast
import copy
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.errors import TableError
from workbench.model.forward.edits import AFTER, BEFORE, OPTION, REPLACE, SIZE, ForwardEdit
from workbench.model.forward.source import Node

# The attribute of a copied node that has its position among the original function's nodes.
ORIGIN = "origin"


def operands(node: ast.AST) -> list[ast.expr]:
    """What an operation is applied to: a method's object first, and then the arguments."""
    match node:
        case ast.Call(func=function, args=args, keywords=keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            given = (arg.value if isinstance(arg, ast.Starred) else arg for arg in args)
            return [*receiver, *given, *(each.value for each in keywords if each.arg)]
        case (
            ast.BinOp(left=left, right=right)
            | ast.Compare(left=left, comparators=[right])
            | ast.AugAssign(target=left, value=right)
        ):
            return [left, right]
        case (
            ast.UnaryOp(operand=only)
            | ast.Attribute(value=only, ctx=ast.Load())
            | ast.Subscript(value=only, ctx=ast.Load())
        ):
            return [only]
    return []


def name(word: str) -> ast.Name:
    return ast.Name(word, ast.Load())


def attribute(value: ast.expr, word: str) -> ast.Attribute:
    return ast.Attribute(value, word, ast.Load())


def call(receiver: ast.expr, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(attribute(receiver, method), list(args), [])


class Substitution(ast.NodeTransformer):
    """Puts other nodes in the place of some."""

    def __init__(self, others: dict[ast.expr, ast.expr]) -> None:
        self._others = others

    def visit(self, node: Any) -> Any:
        return self._others.get(node) or self.generic_visit(node)


def edited(node: Node, edits: Sequence[ForwardEdit], owner: str, spare: str) -> Any:
    """What takes the node's place. `owner` names the module, and `spare` an unused variable."""
    if not isinstance(node, ast.AugAssign):
        return _expression(node, edits, owner, spare)
    current = copy.deepcopy(node.target)
    current.ctx = ast.Load()
    vars(current).pop(ORIGIN, None)
    if all(edit.action == AFTER and edit.overwrites is None for edit in edits):
        kept, value = [node], _expression(current, edits, owner, spare)
    else:
        operation = _in_place_of(node, ast.BinOp(current, node.op, node.value))
        kept, value = [], _expression(operation, edits, owner, spare)
    return [*kept, ast.copy_location(ast.Assign([copy.deepcopy(node.target)], value), node)]


def _expression(node: ast.expr, edits: Sequence[ForwardEdit], owner: str, spare: str) -> ast.expr:
    def operand(position: int) -> ast.expr:
        if position >= len(found := operands(node)):
            cause = f"Its {OPTION} names an operand that `{edits[0].place[-1].code}` lacks."
            raise TableError(cause, column="options")
        return found[position]

    def put(position: int, new: ast.expr) -> None:
        Substitution({operand(position): new}).visit(node)

    def child(edit: ForwardEdit, *args: ast.expr) -> ast.expr:
        made = call(name(owner), edit.child, *args) if edit.child else args[0]
        if edit.child and edit.action == REPLACE:
            _in_place_of(node, made)
        return call(made, "clone") if edit.clones else made

    # An operation whose write others count on works on a clone, which autograd may then keep.
    written: ast.expr | None = None
    for position in [edit.overwrites for edit in edits if edit.overwrites is not None][:1]:
        written = operand(position)
        if not isinstance(written, ast.Name):
            written = ast.NamedExpr(ast.Name(spare, ast.Store()), written)
        put(position, call(name(written.id if isinstance(written, ast.Name) else spare), "clone"))
    result = node
    for edit in edits:
        if edit.action == BEFORE:
            put(edit.operands[0], child(edit, operand(edit.operands[0])))
        elif edit.action == REPLACE:
            given = (_unpacked(operand(at), at in edit.unpacked) for at in edit.operands)
            result = child(edit, *(arg for part in given for arg in part))
        elif edit.action == SIZE:
            result = _in_place_of(node, ast.parse(repr(edit.size), mode="eval").body)
        else:
            result = child(edit, result)
    return result if written is None else call(written, "copy_", result)


def _unpacked(operand: ast.expr, is_list: bool) -> Iterable[ast.expr]:
    if is_list and isinstance(operand, ast.List | ast.Tuple):
        return operand.elts
    return [ast.Starred(operand, ast.Load()) if is_list else operand]


def _in_place_of(old: Node, new: ast.expr) -> ast.expr:
    """A later edit of the new node is one of the old node's place."""
    setattr(new, ORIGIN, getattr(old, ORIGIN, None))
    return new
