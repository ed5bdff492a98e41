"""Rewraps copied source to 88 columns, the width that formatters assume by default."""

import ast
from collections.abc import Callable

from workbench.files.python.syntax import INDENT, Group, fits, render

_SKIP = "  # fmt: skip"


def reflow(text: str) -> str:
    """Break the long statements that have one evident layout, and mark the rest to be left."""
    lines, tree = text.split("\n"), ast.parse(text)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    for node in sorted(statements, key=lambda node: -node.lineno):
        first, end = node.lineno - 1, _header_end(node, lines)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or all(map(fits, lines[first:end])):
            continue
        code, _, comment = lines[first].partition("  # ")
        if comment and fits(code) and end == first + 1:
            broken = [f"{' ' * node.col_offset}# {comment}", code]
        else:
            broken = _broken(node, text).split("\n")
        attempt = [*lines[:first], *broken, *lines[end:]]
        if all(map(_is_final, broken)) and _parses_to(attempt, tree):
            lines = attempt
        else:
            lines[end - 1] += _SKIP
    return "\n".join(lines)


def _header_end(node: ast.stmt, lines: list[str]) -> int:
    """The last line of a simple statement, or of a compound one's first clause."""
    if not hasattr(node, "body"):
        return node.end_lineno or node.lineno
    numbers = range(node.lineno, len(lines) + 1)
    return next(n for n in numbers if lines[n - 1].partition("  #")[0].endswith(":"))


def _is_final(line: str) -> bool:
    return fits(line) or line.lstrip().startswith(('"', 'f"', "#"))


def _parses_to(lines: list[str], tree: ast.Module) -> bool:
    """Whether the lines still mean the same. A layout may have lost an operand's brackets."""
    try:
        return ast.dump(ast.parse("\n".join(lines))) == ast.dump(tree)
    except SyntaxError:
        return False


def _broken(node: ast.stmt, text: str) -> str:
    """The statement or its first clause on several lines, or "" if no layout is known."""

    def source(part: ast.AST) -> str:
        return ast.get_source_segment(text, part) or ""

    after = ""
    match node:
        case ast.FunctionDef(name=name, args=args, returns=ast.expr() as returns):
            before, after = f"def {name}", f" -> {source(returns)}:"
            group: Group | None = _group("(", _parameters(args, source), ")", comma=",")
        case ast.Raise(exc=ast.Call() as value, cause=cause):
            before, after = "raise ", f" from {source(cause)}" if cause else ""
            group = _expression(value, source)
        case ast.Assign(value=value) | ast.Return(value=ast.expr() as value):
            before, group = source(node).removesuffix(source(value)), _expression(value, source)
        case _:
            return ""
    return render(group, before, after, depth=node.col_offset // len(INDENT)) if group else ""


def _group(opening: str, items: list[str], closing: str, comma: str = "") -> Group:
    return Group(opening, tuple(("", item) for item in items), closing, True, comma)


def _parameters(args: ast.arguments, source: Callable[[ast.AST], str]) -> list[str]:
    defaults = [""] * (len(args.args) - len(args.defaults))
    defaults += [f" = {source(default)}" for default in args.defaults]
    return [source(arg) + default for arg, default in zip(args.args, defaults, strict=False)]


def _expression(node: ast.expr, source: Callable[[ast.AST], str]) -> Group | None:
    match node:
        case ast.Call(func=function) if "(" in source(function):
            return None
        case ast.Call(func=function, args=[ast.GeneratorExp() as generator], keywords=[]):
            return _group(f"{source(function)}(", _clauses(generator, source), ")")
        case ast.Call(func=function, args=args, keywords=keywords):
            return _group(f"{source(function)}(", [*map(source, (*args, *keywords))], ")", ",")
        case ast.ListComp() | ast.GeneratorExp():
            return _group(source(node)[0], _clauses(node, source), source(node)[-1])
        case ast.Tuple(elts=items):
            return Group("(", tuple(("", source(item)) for item in items), ")")
        case ast.IfExp(body=body, test=test, orelse=other):
            return _group("(", [source(body), f"if {source(test)}", f"else {source(other)}"], ")")
        case ast.BoolOp(op=operator, values=[first, *rest]):
            word = type(operator).__name__.lower()
            return _group("(", [source(first), *(f"{word} {source(part)}" for part in rest)], ")")
    return None


def _clauses(node: ast.ListComp | ast.GeneratorExp, source: Callable[[ast.AST], str]) -> list[str]:
    clauses = [source(node.elt)]
    for loop in node.generators:
        clauses.append(f"for {source(loop.target)} in {source(loop.iter)}")
        clauses += [f"if {source(test)}" for test in loop.ifs]
    return clauses
