"""Proposes changes to a config that might explain how the edited model differs from it.

They are only guesses. The search tests each by constructing the model again.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench import conventions
from workbench.editing.configs.libraries import Values
from workbench.editing.configs.outline import Aspect, Difference

# The keys and positions that lead to one value in a config.
Key = tuple[str | int, ...]
Changes = Mapping[Key, Any]


def guess_changes(values: Values, differences: Iterable[Difference]) -> list[Changes]:
    """Changes to try, the likeliest first: those that use the live model's value as it is."""
    entries = [pair for pair in _entries(values, ()) if not _is_a(pair[0], conventions.TOKEN_KEY)]
    entries.sort(key=lambda entry: not conventions.is_width(_name(entry[0])))
    pairs = Counter(move for difference in differences for move in _value_pairs(difference))
    found: dict[str, Changes] = {}
    for rule in (_exact, _indirect):
        for (aspect, live, built), _ in pairs.most_common():
            singles = [
                (key, new)
                for key, old in entries
                for new in rule(key, old, aspect, live, built)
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


def _is_a(key: Key, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(_name(key)))


def _name(key: Key) -> str:
    return next(part for part in reversed(key) if isinstance(part, str))


def _value_pairs(difference: Difference) -> Iterator[tuple[Aspect, Any, Any]]:
    """The live and the built value of a difference. Tuples are compared entry by entry."""
    _, aspect, _, live, built = difference
    # An attribute such as `in_features` says the same as its weight's size.
    aspect = Aspect.SIZE if aspect is Aspect.ATTRIBUTE else aspect
    if type(live) is type(built) is tuple and len(live) == len(built):
        pairs = list(zip(live, built, strict=True))
    else:
        pairs = [(live, built)]
    for one, other in pairs:
        if one != other and not isinstance(one, list | dict | set | tuple):
            yield aspect, one, None if isinstance(other, list | dict | set | tuple) else other


def _exact(key: Key, old: Any, aspect: Aspect, live: Any, built: Any) -> Iterator[Any]:
    """New values for a key that the constructor uses as it is, and that now holds `old`."""
    if aspect in (Aspect.TENSOR, Aspect.TIE):
        if type(old) is bool and _is_a(key, conventions.TENSOR_SWITCH_KEY):
            yield not old
    elif aspect is Aspect.CLASS and live and built:
        if type(old) is str and _is_a(key, conventions.ACTIVATION_KEY):
            yield from conventions.ACTIVATION_NAMES.get(live.__name__, [live.__name__.lower()])
        elif live.__name__ == "Identity" and _is_a(key, conventions.CLASS_COUNT):
            yield 0
    elif old is not None and old == built and (type(old) is bool) == (type(built) is bool):
        yield from [live] if live is None or type(live) in (bool, int, float, str) else []


def _indirect(key: Key, old: Any, aspect: Aspect, live: Any, built: Any) -> Iterator[Any]:
    """New values for a key that enters a formula, such as `heads * head_dim` or `classes + 1`."""
    if not (type(live) is type(built) is int and live > 0 and built > 0):
        return
    if old is None:
        is_length = aspect is Aspect.LENGTH
        if _is_a(key, conventions.DEPTH_KEY if is_length else conventions.OPTIONAL_SIZE_KEY):
            yield live
    elif type(old) is int and old > 0:
        if 0 < built - old <= 2 and built - old < live and _is_a(key, conventions.OFFSET_KEY):
            yield live - (built - old)
        is_heads = _is_a(key, conventions.HEADS_KEY)
        if aspect is Aspect.SIZE and (is_heads or conventions.may_be_width(_name(key))):
            if built % old == 0 and old * live % built == 0:
                yield old * live // built
            if is_heads and old * built % live == 0:
                yield old * built // live
    if type(old) in (int, float) and aspect is Aspect.SIZE and _is_a(key, conventions.RATIO_KEY):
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
