"""Reads a function's source as a syntax tree, and checks that it is the code which is running."""

import __future__

import ast
import dis
import linecache
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

from workbench.catalog.edited_classes import compiled
from workbench.catalog.restoring import nested_code
from workbench.errors import ErrorCode, TableError
from workbench.model.forward.edits import Step

# What can be edited: an expression, or a statement such as `x += y`.
Node = ast.expr | ast.AugAssign

_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare})
_OPERATORS = ("UNARY_", "BINARY_", "IS_OP", "CONTAINS_OP", "LOAD_SMALL_INT")


def nodes_in(tree: ast.AST) -> list[Node]:
    """In an order that is the same for any copy of the tree."""
    return [node for node in ast.walk(tree) if isinstance(node, Node)]


class FunctionSource:
    """A function's `def` without its decorators, which means the same outside of its class.

    `shift` is the number of lines by which it has moved in its file since it was compiled.
    """

    def __init__(self, function: FunctionType, tree: ast.FunctionDef, shift: int) -> None:
        self.function, self.tree, self._shift = function, tree, shift
        self.nodes = nodes_in(tree)

    @cached_property
    def _by_code(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in sorted(self.nodes, key=attrgetter("lineno", "col_offset")):
            found[ast.unparse(node)].append(node)
        return dict(found)

    def node_at(self, span: Sequence[int | None]) -> Node | None:
        """The node of an instruction with this first line, last line, first and last column."""
        first, last = ((line or 0) + self._shift for line in span[:2])
        ending = [n for n in self.nodes if (n.end_lineno, n.end_col_offset) == (last, span[3])]
        exact = (node for node in ending if (node.lineno, node.col_offset) == (first, span[2]))
        # In a chain of methods over several lines, Python starts a call at the method's name.
        calls = (node for node in ending if isinstance(node, ast.Call) and node.lineno < first)
        return next(exact, None) or next(calls, None)

    def step_to(self, node: Node, function: str) -> Step:
        alike = self._by_code[code := ast.unparse(node)]
        return Step(function, code, alike.index(node) + 1, len(alike))

    def index_of(self, step: Step) -> int:
        """The position among `nodes` of the one that a step names."""
        alike = self._by_code.get(step.code, [])
        if len(alike) != step.total or not 0 < step.number <= step.total:
            name, code = self.function.__qualname__, f"`{step.code}`"
            fact = f"has {code} {len(alike)} times, not {step.total}" if alike else f"lacks {code}"
            raise changed_source(f"{name} {fact}")
        return self.nodes.index(alike[step.number - 1])


def changed_source(fact: str) -> TableError:
    return TableError(
        f"Its forward was edited in another version of its class: {fact}. Use the version of the "
        "code in which the edit was made.",
        code=ErrorCode.NO_SOURCE,
    )


def source_of(function: Any) -> FunctionSource:
    """The source of a plain function. It is refused if it is missing or stale."""
    if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
        raise TableError("Only the source of a `def` can be edited.", code=ErrorCode.NO_SOURCE)
    return _source_of(function, function.__code__)


@lru_cache(maxsize=256)
def _source_of(function: FunctionType, code: CodeType) -> FunctionSource:
    file, has_lines = code.co_filename, False
    for _ in range(2):
        lines = linecache.getlines(file, function.__globals__)
        has_lines |= bool(lines)
        for definition in _definitions("".join(lines), code):
            shift = _first_line(definition) - code.co_firstlineno
            if _compiles_to(definition, code):
                definition.decorator_list = []
                _spell_out_super(definition)
                return FunctionSource(function, definition, shift)
        linecache.checkcache(file)  # The Python module may have been loaded again.
    cause = (
        "has changed since Python ran it. Load that code again, and make the model anew."
        if has_lines
        else "is missing. Define the class in a file or in a notebook's cell."
    )
    raise TableError(f"The source of {function.__qualname__} {cause}", code=ErrorCode.NO_SOURCE)


def _definitions(text: str, code: CodeType) -> Iterator[ast.FunctionDef]:
    """The functions of this name in a file, the nearest to the code's own line first."""
    found: list[ast.FunctionDef] = []
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(text))
        found = [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name == code.co_name]
    for definition in sorted(found, key=lambda n: abs(_first_line(n) - code.co_firstlineno)):
        _mangle(definition, code.co_qualname)
        yield definition


def _first_line(definition: ast.FunctionDef) -> int:
    return min([definition.lineno, *(node.lineno for node in definition.decorator_list)])


def _mangle(definition: ast.FunctionDef, qualname: str) -> None:
    """Spell `self.__x` as Python does inside a class."""
    holder = ["<locals>", *qualname.split(".")][-2].lstrip("_")
    for node in ast.walk(definition) if holder != "<locals>" else ():
        field = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}.get(type(node), "")
        name = getattr(node, field, "")
        if name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{holder}{name}")


def _spell_out_super(definition: ast.FunctionDef) -> None:
    """A bare `super()` takes the first parameter, and an edit may put another before that."""
    parameters = [*definition.args.posonlyargs, *definition.args.args]
    for node in nodes_in(definition) if parameters else ():
        match node:
            case ast.Call(func=ast.Name(id="super") as name, args=[]):
                words = "__class__", parameters[0].arg
                node.args = [ast.copy_location(ast.Name(word, ast.Load()), name) for word in words]


def _compiles_to(definition: ast.FunctionDef, code: CodeType) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        again = compiled(definition, code.co_freevars, code.co_filename, flags)
    except SyntaxError:
        return False
    # pytest rewrites assertions, and `python -O` drops them.
    checks = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
    spans = (range(node.lineno, (node.end_lineno or 0) + 1) for node in checks)
    skipped = {line - again.co_firstlineno for span in spans for line in span}
    return _landmarks(again, skipped) == _landmarks(code, skipped)


def _landmarks(code: CodeType, skipped: Container[int]) -> set[tuple[Any, ...]]:
    """The names, constants and operators, each with where it ends within the function.

    The bytecode as a whole also depends on what else was compiled with the function.
    """
    found: set[tuple[Any, ...]] = {code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    for part in (code, *nested_code(code)):
        for step in dis.get_instructions(part):
            if step.opcode in dis.hasconst:
                value = part.co_consts[step.arg or 0]
            elif step.opname.startswith(_OPERATORS):
                value = step.opname, step.arg
            else:
                value = step.argval if step.opcode in _NAMING else None
            _, line, _, column = step.positions or (None,) * 4
            is_landmark = value is not None and not isinstance(value, CodeType)
            if is_landmark and line and (line := line - code.co_firstlineno) not in skipped:
                # The place of a call's keywords depends on whether its module was imported nearby.
                where = () if type(value) is tuple else (line, column)
                found.add((*where, value if type(value) is frozenset else repr(value)))
    return found
