"""Reads a class's bytecode to tell which attributes and children its methods use."""

import dis
import inspect
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.model.attributes import closed_over, reaches
from workbench.model.read import children_of
from workbench.rows.row import Row, join

# Code that uses one of these names can reach children without naming them.
_LOOPS = frozenset({"children", "named_children", "modules", "named_modules", "_modules"})
_LOOKUPS = frozenset({"getattr", "get_submodule"})


def require_usable(
    cls: type, path: str, before: Collection[str], children: Sequence[Row], *, removals: bool = True
) -> None:
    """Refuse a change of children that the class's own `forward` would ignore, or fail on."""
    used, now = _forward_names(cls), [child.name for child in children]
    for name in before if removals else ():
        if name not in now and name in used:
            cause = f"{cls.__name__}.forward needs this row, under this name."
            raise _row_is_needed(cause, join(path, name))
    for position, name in enumerate(now if names_its_children(cls, before) else ()):
        if name not in before and name not in used:
            neighbour = next((n for n in (*now[:position][::-1], *now) if n in before), None)
            advice = wrap_advice(join(path, neighbour) if neighbour else path)
            cause = f"{cls.__name__}.forward would never call this row. {advice}"
            raise TableError(cause, row=join(path, name))


def _row_is_needed(cause: str, path: str) -> TableError:
    return TableError(
        f"{cause} To make it do nothing, replace it by identity: bench.replace({path!r}, "
        "'identity'). If it is given more than one input, replace it by passthrough.",
        row=path,
    )


def require_unreferenced(row: Row, path: str) -> None:
    """Refuse to remove or rename a child while an attribute of `row` refers to it."""
    assert row.live is not None
    old = children_of(row.live)
    now = {child.name: child.live for child in row.children}
    for name, module in old.items():
        if now.get(name) is module:
            continue
        stays = any(module is other for other in now.values())
        if name in now and not stays and not any(now[name] is other for other in old.values()):
            continue  # It was replaced, and references follow the new module.
        for key, value in row.plain_options.items():
            if _contains_name(value, name) or (not stays and reaches(value, module)):
                owner = type(row.live).__name__
                raise _row_is_needed(f"{owner}.{key} refers to this row.", join(path, name))


def _contains_name(value: Any, name: str) -> bool:
    """Whether a collection holds the name, as a feature extractor's list of layers does."""
    return isinstance(value, list | tuple | set | dict) and any(
        type(item) is str and item == name for item in value
    )


def optional_children(cls: type) -> set[str]:
    """The attributes that `forward` compares with None."""
    steps = (pair for code in _reachable_code(cls) for pair in pairwise(dis.get_instructions(code)))
    return {a.argval for a, b in steps if a.opname == "LOAD_ATTR" and b.opname.endswith("_NONE")}


def require_order_matters(parent: Row, path: str) -> None:
    """Refuse to move the row at `path` among siblings that `forward` calls by name."""
    is_container = parent.module in KINDS and KINDS[parent.module].container
    names = [child.name for child in parent.children]
    if parent.cls and not is_container and names_its_children(parent.cls, names):
        cause = f"{parent.cls.__name__}.forward decides the order, so moving it changes nothing."
        raise TableError(cause, row=path)


def wrap_advice(path: str) -> str:
    """How to add a row beside one that a `forward` calls by name."""
    return (
        "Wrap a row that it does call in a sequential, and add the new one there: "
        f"bench.wrap({path!r}), or Ctrl+G in the grid."
    )


def names_its_children(cls: type, children: Collection[str]) -> bool:
    """Whether `forward` calls children by name alone, so that their order means nothing."""
    used = _forward_names(cls)
    is_container = issubclass(cls, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if is_container or not used or used & _LOOPS:
        return False
    return all(name in used for name in children) or not used & _LOOKUPS


def forward_uses(cls: type, name: str) -> bool:
    """Whether `forward`, or a method that it leads to, uses an attribute of this name."""
    return name in _forward_names(cls)


@lru_cache(maxsize=256)
def _forward_names(cls: type) -> frozenset[str]:
    """All names and strings in `forward` and in the methods that it leads to."""
    return frozenset(name for code in _reachable_code(cls) for name in _names_in(code))


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in (nn.Module, object)]


def _reachable_code(cls: type, *methods: str) -> Iterator[CodeType]:
    """The code of these methods, by default `forward`, and of the methods that they name."""
    owners = _own_classes(cls)
    pending, followed = set(methods or ("forward", "__call__")), {"__init__"}
    while pending:
        followed.add(name := pending.pop())
        for member in (vars(owner).get(name) for owner in owners):
            for code in _code_of(member, set()):
                yield code
                pending |= _names_in(code) - followed


def _code_of(member: Any, seen: set[int]) -> Iterator[CodeType]:
    """The code of a method, of what it defines, and of what its decorators wrap."""
    if id(member) in seen:
        return
    seen.add(id(member))
    inner: list[Any] = []
    if isinstance(member, CodeType):
        yield member
        inner = list(member.co_consts)
    elif isinstance(member, property):
        inner = [member.fget]
    elif hasattr(member, "__wrapped__"):
        inner = [member.__wrapped__]
    elif inspect.isfunction(member):
        inner = [member.__code__, *closed_over(member)]
    for part in inner:
        yield from _code_of(part, seen)


def other_methods_use(cls: type, name: str) -> bool:
    """Whether a method that is no part of constructing or printing the module names it."""
    skipped = {*_reachable_code(cls, "__init__"), *_reachable_code(cls, "__repr__", "extra_repr")}
    members = (member for owner in _own_classes(cls) for member in vars(owner).values())
    codes = (code for member in members for code in _code_of(member, set()))
    return any(name in _names_in(code) for code in codes if code not in skipped)


def constructor_uses(cls: type, name: str) -> bool:
    """Whether the constructor does more with an attribute's value than to store it."""
    for code in _reachable_code(cls, "__init__"):
        loaded: dict[bool, set[str]] = {True: set(), False: set()}
        for statement in _statements(code):
            is_store = any(s.opname == "STORE_ATTR" and s.argval == name for s in statement)
            loaded[is_store].update(_loads(statement))
        if not loaded[False].isdisjoint({name, *loaded[True]} - {*code.co_varnames[:1]}):
            return True
    return False


def made_from(cls: type, name: str) -> set[str]:
    """The attributes, children and tensors that the constructor computes from an attribute's value.

    The value is followed through variables, but not through conditions.
    """
    found: set[str] = set()
    for code in _reachable_code(cls, "__init__"):
        statements, this = list(_statements(code)), {*code.co_varnames[:1]}
        sources = {name}
        for statement in statements:  # As in `self.p_drop = rate`.
            loads = set(_loads(statement)) - this
            has_key = "LOAD_CONST" in {step.opname for step in statement}  # As in `options["p"]`.
            if name in _stores(statement, "STORE_ATTR") and len(loads) == 1 and not has_key:
                sources |= loads
        for statement in statements:
            if sources.isdisjoint(_loads(statement)):
                continue
            sources |= _stores(statement, "STORE_FAST", "STORE_DEREF") - this
            made = _stores(statement, "STORE_ATTR")
            if statement[-1].opname == "POP_TOP" and statement[0].argval in this:
                # As in `self.layers.append(...)` and `self.register_buffer("mask", ...)`.
                made = {step.argval for step in statement[1:3] if isinstance(step.argval, str)}
            if name not in made:
                found |= made
                sources |= made
    return found


def _stores(statement: Sequence[dis.Instruction], *operations: str) -> set[str]:
    steps = (step for step in statement if step.opname.startswith(operations))
    return {step.argval[0] if type(step.argval) is tuple else step.argval for step in steps}


def _statements(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """The instructions, split roughly into statements. `a, self.b = c, d` is one of them."""
    statement: list[dis.Instruction] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        statement.append(step)
        stores_more = any(later.opname == "STORE_ATTR" for later in steps[at + 1 : at + 3])
        # Newer Pythons load a value and its target with one instruction.
        stores_more = stores_more and not isinstance(steps[at + 1].argval, tuple)
        if step.opname.startswith(("STORE_", "POP_", "RETURN_", "RAISE_")) and not stores_more:
            yield statement
            statement = []


def _loads(statement: Sequence[dis.Instruction]) -> Iterator[str]:
    """The variables and attributes that a statement reads. For `config.size` that is `size`."""
    for step, following in pairwise(statement):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR")):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from names[:-1] if following.opname == "LOAD_ATTR" else names
