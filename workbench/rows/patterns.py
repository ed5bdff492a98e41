"""Paths of operations, and patterns that stand for several paths."""

import re
from collections.abc import Collection, Iterable

from workbench.errors import TableError, suggest

_OPERATION = re.compile(r"(.*):([^.:]+)", re.DOTALL)
_WILDCARD = re.compile(r"(\*+|\?|\[!?[\w-]+\])")


def split_operation(path: str) -> tuple[str, str] | None:
    """The owner and the name in a path such as `layer1.0:add`.

    A module's name may have a colon too, so look for a row with this very path first.
    """
    found = _OPERATION.fullmatch(path)
    return (found[1], found[2]) if found else None


def is_pattern(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def names_operations(paths: Iterable[str], rows: Collection[str]) -> bool:
    """Whether any of these paths and patterns is of operations, which only a pass can list."""
    suspects = (path for path in paths if path not in rows and split_operation(path))
    return not all(matching(path, rows) for path in suspects)


def expand(
    paths: Iterable[str], rows: Collection[str], operations: Collection[str] = ()
) -> list[str]:
    """The rows and operations that some paths and patterns name, without repeats.

    Raises:
        TableError: One of them names nothing.
    """
    found: list[str] = []
    for path in paths:
        matched = [path] if path in rows or path in operations else matching(path, rows)
        if not matched and split_operation(path):
            matched = matching(path, operations)
        if not matched:
            raise unknown_path(path, rows, operations)
        found += matched
    return list(dict.fromkeys(found))


def matching(pattern: str, known: Collection[str]) -> list[str]:
    """The known paths that a pattern stands for, in their order. The root is never among them.

    A `*` stays within one name, so that `layer.*.output` misses `layer.0.attention.output`. It
    spans levels at the start of a pattern, when it is doubled, or if nothing matches otherwise.
    """
    if not is_pattern(pattern):
        return []
    for star in ("[^.]*", ".*"):
        if found := list(filter(_compile(pattern, star).fullmatch, filter(None, known))):
            return found
    return []


def unknown_path(path: str, rows: Iterable[str], operations: Collection[str] = ()) -> TableError:
    is_operation = split_operation(path) is not None
    what = "operation" if is_operation else "row"
    index = "the index of `shapes` with operations=True" if is_operation else "the table's index"
    where = f"The paths are {index}."
    if is_pattern(path):
        return TableError(f"No {what} matches {path!r}. {where}")
    return TableError(f"There is no {what} {path!r}{suggest(path, [*rows, *operations], where)}")


def _compile(pattern: str, star: str) -> re.Pattern[str]:
    parts = []
    for at, part in enumerate(_WILDCARD.split(pattern)):
        if at % 2 == 0:
            parts.append(re.escape(part))
        elif part.startswith("*"):
            parts.append(".*" if len(part) > 1 or parts == [""] else star)
        else:
            parts.append("[^.]" if part == "?" else part.replace("!", "^"))
    if split_operation(pattern):  # `*:relu` means `:relu_2` as well.
        parts.append(r"(_\d+)?")
    try:
        return re.compile("".join(parts), re.DOTALL)
    except re.error as error:
        raise TableError(f"The pattern {pattern!r} has a {error.msg}.") from None
