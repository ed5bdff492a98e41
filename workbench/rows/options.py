"""Option text: `16, 32, kernel_size=3`. It is parsed and printed, never evaluated."""

import ast
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from workbench.errors import TableError
from workbench.library_errors import Symptom, has_symptom
from workbench.rows import limits
from workbench.rows.limits import (
    nested_values,
    require_count,
    require_plain,
    too_deep,
    too_many_digits,
)
from workbench.rows.names import importable_name
from workbench.rows.wires import Wires

Parsed = tuple[tuple[Any, ...], dict[str, Any]]

_WORDS = {
    "true": True,
    "false": False,
    "none": None,
    "null": None,
    "inf": math.inf,
    "infinity": math.inf,
    "nan": math.nan,
}
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_MAY_BE_HUGE = frozenset({list, tuple, dict, Wires, int})
_LITERALS = _MAY_BE_HUGE | {type(None), bool, float, str, torch.dtype}
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
_SHORT_TEXT = 1000

# A string or a comment. Nothing backtracks and no end is required, so a search takes linear time.
_STRING = (
    r"""(?P<quote>'{3}|"{3}|['"])(?:[^'"\\]++|\\[\s\S]?|(?!(?P=quote))['"])*+(?P=quote)?|#.*"""
)
# An f-string would hide any amount of code from the count.
_VALUE = re.compile(
    rf"""(?P<code>(?i:r?[ft]r?)['"])|{_STRING}|\d++\.?\d*+(?:e[+-]?\d++)?|\w++|[^\s,:=)\]}}-]"""
)
# Python's parser rejects keys such as `in`, `lambda` and `@frozen`, so keys are lifted out first.
# It also rejects the no-break spaces of text that was copied from a page.
_STRING_OR_KEY = re.compile(
    rf"{_STRING}|(?<![\w.])(?P<key>@?[^\W\d]\w*)\s*=(?!=)|(?P<space>[^\S\x00-\x7f])"
)
_CURLY_QUOTES = str.maketrans("‘’“”", "''\"\"")
_ONLY_PLAIN = "only plain values are allowed, with no calls or arithmetic"
_EXAMPLE = "Options look like: 16, 32, kernel_size=3, padding='same'"


def parse_options(text: str) -> Parsed:
    """Positional and named options from call-style text, or from a Python or JSON dict."""
    if len(text) > _SHORT_TEXT:
        return _parse(text)
    args, named, is_reusable = _parse_short(text)
    return (args, dict(named)) if is_reusable else _parse(text)


@lru_cache(maxsize=1024)
def _parse_short(text: str) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
    """The rows of a large model repeat a few texts. No two rows may share a list or a dict."""
    args, named = _parse(text)
    return args, named, are_immutable((*args, *named.values()))


def are_immutable(values: Iterable[Any]) -> bool:
    """Whether they are only numbers, words, dtypes and flat tuples of those, so need no copies."""
    for value in values:
        cls = type(value)
        if cls not in _SCALARS and not (cls is tuple and _SCALARS.issuperset(map(type, value))):
            return False
    return True


def _parse(text: str) -> Parsed:
    require_readable(text)
    source = text.strip()
    if not re.search("['\"]", source):
        source = source.translate(_CURLY_QUOTES)  # Spreadsheets curl quotes as they are typed.
    keys: list[str] = []

    def lift(match: re.Match[str]) -> str:
        if match["key"] is None:
            return " " if match["space"] else match[0]
        keys.append(match["key"])
        return f"_{len(keys)}="

    code = f"f({_STRING_OR_KEY.sub(lift, source)}\n)"
    try:
        call = _expression(code)
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise SyntaxError("unmatched ')'")
        args = tuple(_literal(node) for node in call.args)
        values = [_literal(keyword.value) for keyword in call.keywords]
        if len(values) != len(keys):
            raise SyntaxError("invalid syntax")
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        cause = str(getattr(error, "msg", error)).partition(". ")[0].rstrip(".?")
        # Python's parser has limits of its own, beyond ours.
        if isinstance(error, RecursionError) or has_symptom(error, Symptom.NESTED_TOO_DEEP):
            raise too_deep() from None
        if has_symptom(error, Symptom.TOO_MANY_DIGITS):
            raise too_many_digits() from None
        raise TableError(f"Cannot read {_brief(text)}: {cause}. {_EXAMPLE}") from None
    if source.startswith("{") and len(args) == 1 and not keys:
        if not isinstance(args[0], dict):
            raise TableError(f"Cannot read {_brief(text)} as a dict. {_EXAMPLE}")
        require_plain(args[0].values())
        return (), named_options(args[0])
    require_plain([*args, *values])
    if len(named := dict(zip(keys, values, strict=True))) < len(keys):
        raise TableError(f"The option {Counter(keys).most_common(1)[0][0]!r} is given twice.")
    return args, named


def require_readable(text: str) -> None:
    """Refuse text that Python's parser would need too much memory for."""
    if len(text) > limits.MAX_OPTION_TEXT:
        what, fix = f"Its options have {len(text):,} characters", "Keep large data in a buffer."
        raise limits.exceeded(what, limits.MAX_OPTION_TEXT, fix, column="options")
    if len(text) > limits.MAX_OPTION_VALUES:
        for count, match in enumerate(_VALUE.finditer(text), 1):
            if match.lastgroup == "code":
                raise TableError(f"Cannot read {_brief(text)}: {_ONLY_PLAIN}.")
            if count > limits.MAX_OPTION_VALUES:
                require_count(count)


def parse_value(text: str) -> Any:
    """One option's value. Several values make a tuple, so `3, 5` needs no brackets."""
    args, named = parse_options(f"({text}\n)")
    if named or len(args) != 1:
        raise TableError(f"Cannot read {_brief(text)} as one value.")
    return args[0]


def named_options(options: Mapping[Any, Any]) -> dict[str, Any]:
    """The mapping as a dict, whose keys must all be text."""
    for key in options:
        if not isinstance(key, str):
            raise TableError(f"An option's name must be text, not {brief_repr(key)}.")
    return dict(options)


def _expression(code: str) -> ast.expr:
    # The parser says that of its own stack, which must not be taken for a lack of memory.
    with suppress(MemoryError):
        return ast.parse(code, mode="eval").body
    raise RecursionError


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in _DTYPES:
            return _DTYPES[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_literal(operand)
        case ast.Tuple(elts=items):
            return tuple(map(_literal, items))
        case ast.List(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
    raise ValueError(_ONLY_PLAIN)


def _brief(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}…")


def brief_repr(value: Any) -> str:
    """A short repr for a message, which is safe for a value of any size and depth."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits.
        return f"<{type(value).__name__}>"


def is_literal(value: Any) -> bool:
    """Whether a value survives being printed and parsed."""
    # Most values are settled by their type, and this runs several times for each option.
    if type(value) not in _MAY_BE_HUGE or (type(value) is int and value.bit_length() < 64):
        return type(value) in _LITERALS
    try:
        return _LITERALS.issuperset(map(type, nested_values([value])))
    except TableError:
        return False


def same(a: Any, b: Any) -> bool:
    """Equality that is safe for any attribute: literals by value, all else by identity."""
    return a is b or (is_literal(a) and is_literal(b) and repr(a) == repr(b))


def same_options(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a.keys() == b.keys() and all(map(same, a.values(), map(b.__getitem__, a)))


def format_value(value: Any) -> str:
    """A value as option text. One that has no text gets a label in angle brackets."""
    if is_literal(value):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return f"<tensor {format_size(value)}>"
    if name := importable_name(value):
        return repr({"@name": name})
    return f"<{type(value).__name__}>"


def format_options(options: Mapping[str, Any], positional: tuple[str, ...] = ()) -> str:
    """Option text, with the `positional` keys first and unnamed."""
    if not all(key.removeprefix("@").isidentifier() for key in options):
        return format_dict(options)
    unnamed = [format_value(options[key]) for key in positional]
    named = [f"{k}={format_value(v)}" for k, v in options.items() if k not in positional]
    return ", ".join(unnamed + named)


def format_dict(options: Mapping[str, Any]) -> str:
    """Option text in the form of a dict, whose keys may be any text."""
    return f"{{{', '.join(f'{key!r}: {format_value(value)}' for key, value in options.items())}}}"


def format_shape(shape: Any) -> str:
    """`8×3×32×32`, or the same for each part of a nested shape."""
    if shape is None:
        return "None"
    if isinstance(shape, Mapping):
        return ", ".join(f"{key} {format_shape(part)}" for key, part in shape.items())
    if all(isinstance(size, int) for size in shape):
        return "×".join(map(str, shape)) or "scalar"
    return f"({', '.join(map(format_shape, shape))})"


def format_size(tensor: torch.Tensor) -> str:
    """A tensor's shape as text, which a lazy tensor does not have yet."""
    return "uninitialised" if torch.nn.parameter.is_lazy(tensor) else format_shape(tensor.shape)
