"""Tells from the source of a hand-written `forward` that it does nothing with a row but run it.

Such a `forward` cannot notice an edit that leaves the row's result as it was, so the edit takes no
pass of the whole model. Whatever else a `forward` does with the row counts as reading it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from inspect import getattr_static
from types import FunctionType

from torch import nn

from workbench.errors import TableError
from workbench.model.attributes import parts_in
from workbench.model.forward.source import FunctionSource, source_of

# The attributes that follow `self`, as in `self.encoder.layers`.
Steps = tuple[str, ...]


class Use(Enum):
    """What a `forward` does with something that it gets from `self`."""

    # It calls the row or, in a loop, each of the row's children.
    CALL = auto()
    # As in `for layer in self.layers: x = layer(x)`, which is what a sequential does.
    CHAIN = auto()
    READ = auto()


_ANYTHING: Mapping[Steps, set[Use]] = {(): {Use.READ}}


def only_runs(modules: Sequence[nn.Module], route: Steps) -> bool:
    """Whether the first module's `forward` only runs the others, to which `route` leads in turn."""
    return all(_is_harmless(modules, route, *each) for each in _uses_in(modules[0]).items())


def chains(module: nn.Module, route: Steps) -> bool:
    """Whether its `forward` runs the list at the end of `route` as a sequential would."""
    return _uses_in(module).get(route) == {Use.CHAIN}


def _is_harmless(modules: Sequence[nn.Module], route: Steps, steps: Steps, uses: set[Use]) -> bool:
    for module, step, own in zip(modules, steps, route, strict=False):
        if step != own:
            return _leads_elsewhere(module, step)
    return 0 < len(steps) <= len(route) and Use.READ not in uses


def _leads_elsewhere(module: nn.Module, name: str) -> bool:
    """Whether it names another part or plain data. A method or a property could lead anywhere."""
    if name in vars(module):
        return not any(isinstance(part, nn.Module) for part in parts_in(vars(module)[name]))
    is_part = name in module._modules or name in module._parameters or name in module._buffers
    return is_part and not hasattr(type(module), name)


def _uses_in(module: nn.Module) -> Mapping[Steps, set[Use]]:
    """The uses in its `forward`, and in the methods of its class which that calls."""
    if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        return _ANYTHING
    found: dict[Steps, set[Use]] = defaultdict(set)
    methods = ["forward"]
    for method in methods:
        try:
            uses = _uses(source_of(getattr_static(type(module), method)))
        except TableError:
            return _ANYTHING
        for steps, own in uses.items():
            if not (len(steps) == 1 and own == {Use.CALL} and _is_method(module, steps[0])):
                found[steps] |= own
            elif steps[0] not in methods:
                methods.append(steps[0])
    return found


def _is_method(module: nn.Module, name: str) -> bool:
    return isinstance(getattr_static(module, name, None), FunctionType) and name not in vars(module)


@lru_cache(maxsize=256)
def _uses(source: FunctionSource) -> Mapping[Steps, set[Use]]:
    nodes, arguments = list(ast.walk(source.tree)), source.tree.args
    names = [node for node in nodes if isinstance(node, ast.Name)]
    this = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)][:1]
    if not this or any(name.id in ("locals", "vars", "eval", "exec") for name in names):
        return _ANYTHING
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    runs = dict(_runs(nodes, names))
    found: dict[Steps, set[Use]] = defaultdict(set)
    for name in (name for name in names if name.id in this):
        node: ast.expr = name
        steps: Steps = ()
        while isinstance(parent := parents[node], ast.Attribute):
            node, steps = parent, (*steps, parent.attr)
        found[steps].add(runs.get(node, Use.READ))
    return dict(found)


def _runs(nodes: Sequence[ast.AST], names: Sequence[ast.Name]) -> Iterator[tuple[ast.expr, Use]]:
    """The expressions that are called, and those whose items a loop calls and does not keep."""
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    yield from ((each, Use.CALL) for each in called)
    loops = [node for node in nodes if isinstance(node, ast.For)]
    links = {loop: _link_of(loop) for loop in loops}
    for loop in loops:
        if isinstance(layer := loop.target, ast.Name):
            reads = {n for n in names if n.id == layer.id and isinstance(n.ctx, ast.Load)}
            is_chain = links[loop] is not None and reads <= {*links.values()}
            if reads <= called:
                yield loop.iter, Use.CHAIN if is_chain else Use.CALL


def _link_of(loop: ast.For) -> ast.Name | None:
    """The `layer` in a loop whose whole body is like `x = layer(x)` or `x = layer(x, mask)`."""
    match loop.target, loop.body:
        case ast.Name(layer), [
            ast.Assign(
                [ast.Name(result)],
                ast.Call(ast.Name() as callee, [ast.Name(x), *others], keywords),
            )
        ] if callee.id == layer != result == x:
            parts = (part for argument in (*others, *keywords) for part in ast.walk(argument))
            return callee if all(_is_constant_in(part, x) for part in parts) else None
    return None


def _is_constant_in(part: ast.AST, variable: str) -> bool:
    """Whether a part of an argument stays the same in a loop that sets only `variable`."""
    if isinstance(part, ast.Name):
        return part.id != variable
    return isinstance(part, ast.Constant | ast.Attribute | ast.keyword | ast.Load)
