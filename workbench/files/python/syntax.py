"""Lays out calls and literals as `ruff format` would. All user text goes through `quote`."""

from __future__ import annotations

import keyword
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

WIDTH = 88
INDENT = "    "


@dataclass(frozen=True)
class Group:
    """Items in brackets: on one line if they fit, and else on a line each."""

    opening: str
    items: tuple[Item, ...]
    closing: str
    # Whether the items may share one line between the brackets, as a call's arguments may.
    shares_line: bool = False
    comma: str = ","

    @cached_property
    def inside(self) -> str:
        text = f"{self.comma} ".join(before + flat(item) for before, item in self.items)
        return text + "," * self.is_single_tuple

    @property
    def is_single_tuple(self) -> bool:
        return (self.opening, self.comma, len(self.items)) == ("(", ",", 1)

    @cached_property
    def height(self) -> int:
        """How deeply its brackets nest."""
        heights = [item.height for _, item in self.items if isinstance(item, Group)]
        return 1 + max(heights, default=0)


# A str is code that cannot be broken, such as a name.
Expr = str | Group
# An expression, and what stands before it: `bias=`, `"key": ` or `*`.
Item = tuple[str, Expr]


def flat(expr: Expr) -> str:
    """An expression on one line."""
    return expr if isinstance(expr, str) else expr.opening + expr.inside + expr.closing


def width(text: str) -> int:
    """The columns that text takes. Accents take none, and East Asian characters two."""
    if text.isascii():
        return len(text)
    visible = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in visible)


def fits(line: str) -> bool:
    return len(line) <= 4 * WIDTH and width(line) <= WIDTH


def render(expr: Expr, before: str = "", after: str = "", *, depth: int = 0) -> str:
    """The lines of `before + expr + after`, at `depth` levels of indentation."""
    margin = INDENT * depth
    line = margin + before + flat(expr) + after
    if isinstance(expr, str) or not expr.items or fits(line):
        return line
    if expr.shares_line and fits(margin + INDENT + expr.inside):
        inside = [margin + INDENT + expr.inside]
    else:
        comma = expr.comma * (len(expr.items) > 1 or expr.is_single_tuple)
        inside = [render(item, start, comma, depth=depth + 1) for start, item in expr.items]
    return "\n".join([margin + before + expr.opening, *inside, margin + expr.closing + after])


def assignment(target: str, expr: Expr, *, depth: int = 0) -> str:
    """`target = expr`. The value gets parentheses if it cannot start on the target's line."""
    text = render(expr, f"{target} = ", depth=depth)
    if fits(text.partition("\n")[0]) or not fits(INDENT * (depth + 1) + flat(expr)):
        return text
    return render(Group(f"{target} = (", (("", expr),), ")"), depth=depth)


def is_name(text: Any) -> bool:
    """Whether text may stand bare in code, where Python would read a ligature as two letters."""
    is_word = type(text) is str and text.isidentifier() and unicodedata.is_normalized("NFKC", text)
    return is_word and not keyword.iskeyword(text) and text != "__debug__"


def quote(text: str) -> str:
    """Text as a string literal."""
    mark = "'" if text.count('"') > text.count("'") else '"'
    return mark + "".join("\\" + c if c == mark else repr(c)[1:-1] for c in text) + mark


def call(callee: str, args: Iterable[Expr] = (), named: Mapping[str, Expr] | None = None) -> Group:
    """`callee(*args, **named)`. The keys keep their order, and may be any text."""
    items: list[Item] = [("", arg) for arg in args]
    if named and all(map(is_name, named)):
        items += [(f"{key}=", value) for key, value in named.items()]
    elif named:
        items.append(("**", string_keyed(named)))
    return Group(f"{callee}(", tuple(items), ")", shares_line=True)


def sequence(items: Iterable[Expr], brackets: str = "[]") -> Group:
    return Group(brackets[0], tuple(("", item) for item in items), brackets[1])


def mapping(pairs: Iterable[tuple[Expr, Expr]]) -> Group:
    return Group("{", tuple((f"{flat(key)}: ", value) for key, value in pairs), "}")


def string_keyed(items: Mapping[str, Expr]) -> Group:
    return mapping((quote(key), value) for key, value in items.items())


def literal(value: Any, other: Callable[[Any], Expr] | None = None) -> Expr:
    """A plain value as code; a dtype needs `import torch`. `other` writes all that is not plain."""
    cls = type(value)
    if cls is str:
        return quote(value)
    if cls is float:
        text = repr(value).replace("e+", "e")
        return text if math.isfinite(value) else call("float", [quote(text)])
    if value is None or cls in (bool, int):
        return repr(value)
    if cls in (list, tuple):
        return sequence((literal(item, other) for item in value), "[]" if cls is list else "()")
    if cls is dict:
        return mapping((literal(k, other), literal(v, other)) for k, v in value.items())
    if other:
        return other(value)
    if cls is torch.dtype:
        return str(value)
    raise TypeError(f"A {cls.__name__} is not a literal.")
