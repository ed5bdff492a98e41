"""Makes the source of the methods that a module's edits give it.

An edited method of the module overrides the original. A function that is only edited for one of
its callers, such as a helper, is copied into a new method, which that one call goes to instead.
"""

import ast
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.errors import TableError
from workbench.model.forward import syntax
from workbench.model.forward.containers import listing_methods
from workbench.model.forward.edits import ForwardEdit, Step, called_children
from workbench.model.forward.functions import Function, function_named
from workbench.model.forward.source import FunctionSource, nodes_in, source_of
from workbench.model.forward.syntax import ORIGIN, attribute, name
from workbench.rows.edits import unused


@dataclass(frozen=True, eq=False)
class EditedMethod:
    """A method of an edited class, and what it was made from."""

    name: str
    text: str
    # The name of its parameter for the module.
    owner: str
    original: Function
    # The functions and classes that it refers to besides those that the original does.
    variables: dict[str, Any]
    # The steps that lead to it, and how the next one names its function.
    steps: tuple[Step, ...]
    function: str
    # For each of its nodes, the position of the original's node that it stands for.
    origins: list[int | None]


def edited_methods(base: type, edits: Sequence[ForwardEdit]) -> list[EditedMethod]:
    """The methods, in the order of their first edits, and each before those that it calls."""
    made: dict[str, EditedMethod] = {}
    for function, group in _grouped(edits, lambda edit: edit.place[0].function).items():
        if ":" in function:
            raise TableError(f"An edit starts in a method, not in {function}.", column="options")
        _Rewriter(base, function_named(base, function, {}), made, group, 0).add(function)
    for method, text, original in listing_methods(base, called_children(edits)):
        made[method] = EditedMethod(method, text, "self", original, {}, (), method, [])
    return list(made.values())


def _grouped(
    edits: Iterable[ForwardEdit], key: Callable[[ForwardEdit], Any]
) -> dict[Any, list[ForwardEdit]]:
    groups = defaultdict(list)
    for edit in edits:
        groups[key(edit)].append(edit)
    return groups


class _Rewriter(ast.NodeTransformer):
    """Copies one function with the `edits` whose step number `depth` is in it."""

    def __init__(
        self,
        base: type,
        function: Function,
        made: dict[str, Any],
        edits: Sequence[ForwardEdit],
        depth: int,
    ) -> None:
        self._base, self._function, self._made, self._depth = base, function, made, depth
        self._source: FunctionSource = source_of(function.layers[-1])
        self._place = edits[0].place
        self._edits = _grouped(edits, lambda edit: self._source.index_of(edit.place[depth]))
        self._tree = copy.deepcopy(self._source.tree)
        for number, node in enumerate(nodes_in(self._tree)):
            setattr(node, ORIGIN, number)
        words = (getattr(n, "id", None) or getattr(n, "arg", None) for n in ast.walk(self._tree))
        self._words, self._owner = set(filter(None, words)), ""
        self._variables: dict[str, Any] = {}

    def add(self, method: str, *, has_owner: bool = True) -> None:
        """Add the copy to `made`. Unless its first parameter is the module, it gets a new one."""
        tree = self._tree
        parameters = tree.args.posonlyargs or tree.args.args
        if not has_owner:
            word = "owner" if "self" in self._words else "self"
            parameters.insert(0, ast.arg(self._fresh(word)))
        if not parameters:
            raise TableError(f"{self._function.full_name} has no parameter for the module.")
        tree.name, self._owner, self._made[method] = method, parameters[0].arg, None
        text = ast.unparse(self.generic_visit(tree)) + "\n"
        origins = [getattr(node, ORIGIN, None) for node in nodes_in(tree)]
        steps, function = self._place[: self._depth], self._place[self._depth].function
        self._made[method] = EditedMethod(
            method, text, self._owner, self._function, self._variables, steps, function, origins
        )

    def _fresh(self, word: str) -> str:
        self._words.add(word := unused(word, self._words))
        return word

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        result = node
        if not (edits := self._edits.get(getattr(node, ORIGIN, None))):
            return node
        below = self._depth + 1
        groups = _grouped(edits, lambda e: e.place[below].function if e.place[below:] else None)
        own = groups.pop(None, None)
        for function, group in groups.items():
            result = self._redirected(node, function, group, result)
        return syntax.edited(result, own, self._owner, self._fresh("target")) if own else result

    def _redirected(
        self, node: ast.expr, function: str, edits: Sequence[ForwardEdit], otherwise: ast.expr
    ) -> ast.expr:
        """The call of an edited copy of `function`, where `node` calls the original."""
        if not isinstance(node, ast.Call):
            raise TableError(f"`{ast.unparse(node)}` reaches {function} without calling it.")
        callee = function_named(self._base, function, self._source.function.__globals__)
        is_inherited = callee.is_method and callee.holder in self._base.__mro__
        is_own = is_inherited and self._is_own_method(node.func, callee.name)
        method = unused(f"_edited_{callee.name.strip('_')}", {*dir(self._base), *self._made})
        rewriter = _Rewriter(self._base, callee, self._made, edits, self._depth + 1)
        rewriter.add(method, has_owner=is_own)
        made = copy.deepcopy(node)
        called, made.func = made.func, attribute(name(self._owner), method)
        if is_own or self._global_value(called) is callee.layers[0]:
            return made
        # What is called is known only at run time, as with transformers' attention functions.
        variable = self._fresh(callee.holder.__name__)
        self._variables[variable] = callee.holder
        original: ast.expr = name(variable)
        if isinstance(callee.holder, type):
            original = attribute(original, callee.name)
        receiver = getattr(called, "value", None) if callee.name != "__call__" else called
        if callee.is_method and receiver and not isinstance(self._global_value(receiver), type):
            made.args.insert(0, copy.deepcopy(receiver))
            called = attribute(ast.Call(name("type"), [receiver], []), callee.name)
        if any(isinstance(part, ast.Call) for part in ast.walk(node.func)):
            raise TableError(f"`{ast.unparse(node.func)}` makes the function that it calls.")
        return ast.IfExp(ast.Compare(called, [ast.Is()], [original]), made, otherwise)

    def _is_own_method(self, called: ast.expr, method: str) -> bool:
        """Whether it is `self.method` or `super().method`."""
        match called:
            case ast.Attribute(
                value=ast.Name(id=word)
                | ast.Call(func=ast.Name(id="super"), args=[_, ast.Name(id=word)])
            ):
                return (word, called.attr) == (self._owner, method)
        return False

    def _global_value(self, node: ast.expr) -> Any:
        """What a global name, or a dotted one, stands for. It is None for anything else."""
        code = self._source.function.__code__
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self._global_value(node.value), node.attr, None)
        local = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        if isinstance(node, ast.Name) and node.id not in local:
            return self._source.function.__globals__.get(node.id)
        return None
