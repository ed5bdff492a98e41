"""Translates workbench/widgets/protocol into src/protocol.ts. Run it with `make protocol`."""

import ast
import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "workbench/widgets/protocol"
TARGET = Path(__file__).parent / "src/protocol.ts"

_HEADER = "// Generated from workbench/widgets/protocol by `make protocol`. Do not edit.\n"
_NAMES = {"str": "string", "int": "number", "float": "number", "bool": "boolean", "Any": "unknown"}


def typescript() -> str:
    modules = (ast.parse(file.read_text(encoding="utf-8")) for file in sorted(SOURCE.glob("*.py")))
    return "\n".join([_HEADER, *(text for module in modules for text in _declarations(module))])


def _declarations(module: ast.Module) -> Iterator[str]:
    for node, doc in _with_docstrings(module.body):
        match node:
            case ast.ClassDef():
                yield _comment(ast.get_docstring(node)) + _interface(node)
            case ast.Assign(value=ast.Call(func=ast.Name(id="TypeVar"))):
                pass
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield f"{_comment(doc)}export type {name} = {_type(value)};\n"


def _interface(node: ast.ClassDef) -> str:
    is_total = all(ast.literal_eval(keyword.value) for keyword in node.keywords)
    bases = [_type(base) for base in node.bases if isinstance(base, ast.Name)]
    bases = [base for base in bases if base != "TypedDict"]
    generics = [_types(base.slice) for base in node.bases if isinstance(base, ast.Subscript)]
    fields = ""
    for field, doc in _with_docstrings(node.body):
        if isinstance(field, ast.AnnAssign):
            is_optional = not is_total or ast.unparse(field.annotation).startswith("NotRequired[")
            name = ast.unparse(field.target) + "?" * is_optional
            fields += f"{_comment(doc, '  ')}  {name}: {_type(field.annotation)};\n"
    if not fields:  # An empty interface would accept any object.
        return f"export type {node.name} = {' & '.join(bases) or 'Record<string, never>'};\n"
    parameters = f"<{', '.join(generics[0])}>" if generics else ""
    extends = f" extends {', '.join(bases)}" if bases else ""
    return f"export interface {node.name}{parameters}{extends} {{\n{fields}}}\n"


def _type(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return _NAMES.get(name, name)
        case ast.Constant() | ast.UnaryOp():
            return json.dumps(ast.literal_eval(node))
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return f"{_type(left)} | {_type(right)}"
        case ast.Subscript(value=ast.Name(id=name), slice=parameters):
            return _generic(name, _types(parameters))
    raise ValueError(f"There is no TypeScript for {ast.unparse(node)}, on line {node.lineno}.")


def _types(node: ast.expr) -> list[str]:
    return [_type(each) for each in (node.elts if isinstance(node, ast.Tuple) else [node])]


def _generic(name: str, parameters: list[str]) -> str:
    match name, parameters:
        case "Literal" | "NotRequired", _:
            return " | ".join(parameters)
        case "list" | "Sequence", [item]:
            return f"({item})[]" if " " in item else f"{item}[]"
        case "tuple", _:
            return f"[{', '.join(parameters)}]"
        case "dict" | "Mapping", ["string" | "number" | "unknown", value]:
            return f"Record<string, {value}>"  # JSON's keys are always strings.
        case "dict" | "Mapping", [key, value]:
            return f"Partial<Record<{key}, {value}>>"
    return f"{name}<{', '.join(parameters)}>"


def _with_docstrings(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, str | None]]:
    """Pairs each statement with the string that follows it, which documents a field or alias."""
    for node, following in zip_longest(body, body[1:]):
        match following:
            case ast.Expr(value=ast.Constant(value=str(doc))):
                yield node, doc
            case _:
                yield node, None


def _comment(doc: str | None, indent: str = "") -> str:
    return f"{indent}/** {' '.join(doc.split())} */\n" if doc else ""


if __name__ == "__main__":
    TARGET.write_text(typescript(), encoding="utf-8")
