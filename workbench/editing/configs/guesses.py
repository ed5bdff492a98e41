"""Proposes changes to a config that might explain how the edited model differs from it.

They are only guesses. The search tests each by constructing the model again.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench import conventions
from workbench.editing.configs.libraries import Values
from workbench.editing.configs.outline import Difference, DifferenceKind

# The keys and positions that lead to one value in a config.
Key = tuple[str | int, ...]
Changes = Mapping[Key, Any]


def guess_changes(values: Values, differences: Iterable[Difference]) -> list[Changes]:
    """Changes to try, the likeliest first: those that use the live model's value as it is."""
    entries = [
        (key, v) for key, v in _entries(values, ()) if not _key_matches(conventions.TOKEN_KEY, key)
    ]
    pairs = Counter(move for difference in differences for move in _value_pairs(difference))
    found: dict[str, Changes] = {}
    for rule in (_exact, _indirect):
        for (kind, live, built), _ in pairs.most_common():
            singles = [
                (key, new)
                for key, old in entries
                for new in rule(key, old, kind, live, built)
                if new != old
            ]
            for changes in _grouped(singles):
                found.setdefault(repr(changes), changes)
    return list(found.values())


def with_changes(values: Any, changes: Changes, key: Key = ()) -> Any:
    """A copy of the config's values with the changes made. Unchanged parts are shared."""
    if key in changes:
        return changes[key]
    if not any(changed[: len(key)] == key for changed in changes):
        return values
    if isinstance(values, dict):
        return {name: with_changes(v, changes, (*key, name)) for name, v in values.items()}
    return type(values)(with_changes(v, changes, (*key, at)) for at, v in enumerate(values))


def _entries(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Every scalar in the config, with its key."""
    if type(value) in (dict, list, tuple):
        for name, item in value.items() if type(value) is dict else enumerate(value):
            yield from _entries(item, (*key, name))
    elif value is None or type(value) in (bool, int, float, str):
        yield key, value


def _key_matches(pattern: Any, key: Key) -> bool:
    return bool(pattern.fullmatch(_name(key)))


def _name(key: Key) -> str:
    return next(part for part in reversed(key) if isinstance(part, str))


def _value_pairs(difference: Difference) -> Iterator[tuple[DifferenceKind, Any, Any]]:
    """The live and the built value of a difference. Tuples are compared entry by entry."""
    _, kind, _, live, built = difference
    # An attribute such as `in_features` says the same as its weight's size.
    kind = DifferenceKind.SIZE if kind is DifferenceKind.ATTRIBUTE else kind
    if type(live) is type(built) is tuple and len(live) == len(built):
        pairs = list(zip(live, built, strict=True))
    else:
        pairs = [(live, built)]
    for one, other in pairs:
        if one != other and not isinstance(one, list | dict | set | tuple):
            yield kind, one, None if isinstance(other, list | dict | set | tuple) else other


def _exact(key: Key, old: Any, kind: DifferenceKind, live: Any, built: Any) -> Iterator[Any]:
    """New values for a key that the constructor uses as it is, and that now holds `old`."""
    if kind in (DifferenceKind.TENSOR, DifferenceKind.TIE):
        if type(old) is bool and _key_matches(conventions.TENSOR_SWITCH_KEY, key):
            yield not old
    elif kind is DifferenceKind.CLASS and live and built:
        if type(old) is str and _key_matches(conventions.ACTIVATION_KEY, key):
            yield from conventions.ACTIVATION_NAMES.get(live.__name__, [live.__name__.lower()])
        elif live.__name__ == "Identity" and _key_matches(conventions.CLASS_COUNT, key):
            yield 0
    elif old is not None and old == built and (type(old) is bool) == (type(built) is bool):
        yield from [live] if live is None or type(live) in (bool, int, float, str) else []


def _indirect(key: Key, old: Any, kind: DifferenceKind, live: Any, built: Any) -> Iterator[Any]:
    """New values for a key that enters a formula, such as `heads * head_dim` or `classes + 1`."""
    if not (type(live) is type(built) is int and live > 0 and built > 0):
        return
    if old is None:
        is_length = kind is DifferenceKind.LENGTH
        if _key_matches(conventions.DEPTH_KEY if is_length else conventions.OPTIONAL_SIZE_KEY, key):
            yield live
    elif type(old) is int and old > 0:
        if (
            0 < built - old <= 2
            and built - old < live
            and _key_matches(conventions.OFFSET_KEY, key)
        ):
            yield live - (built - old)
        is_heads = _key_matches(conventions.HEADS_KEY, key)
        if kind is DifferenceKind.SIZE and (is_heads or conventions.may_be_width(_name(key))):
            if built % old == 0 and old * live % built == 0:
                yield old * live // built
            if is_heads and old * built % live == 0:
                yield old * built // live
    if (
        type(old) in (int, float)
        and kind is DifferenceKind.SIZE
        and _key_matches(conventions.RATIO_KEY, key)
    ):
        ratio = old * live / built
        yield int(ratio) if type(old) is int and ratio.is_integer() else ratio


def _grouped(singles: list[tuple[Key, Any]]) -> Iterator[Changes]:
    """Each change alone, and then the changes to the entries of one list together."""
    lists: dict[Key, dict[Key, Any]] = {}
    for key, new in singles:
        yield {key: new}
        if isinstance(key[-1], int):
            lists.setdefault(key[:-1], {})[key] = new
    yield from lists.values()
