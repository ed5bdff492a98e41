"""Writes a tree of modules: one expression, then statements for all that it does not yet say."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import nn

from workbench.catalog.holders import Callback, registered_name
from workbench.catalog.onnx.operator import Operator
from workbench.errors import TableError, blame
from workbench.files.python import helpers, settings
from workbench.files.python.adjust import Adjuster, Job, attributes, stored_parts
from workbench.files.python.body import Body, is_numbered
from workbench.files.python.constructors import Recipe, blank_of, constructor, recipe_of
from workbench.files.python.syntax import (
    Expr,
    Group,
    call,
    flat,
    height,
    is_name,
    literal,
    mapping,
    quote,
    repeated,
    sequence,
)
from workbench.files.python.values import TooEarly, Values, holder
from workbench.files.python.wrappers import unwrapped
from workbench.model.dynamic_classes import lasting_class
from workbench.model.read import children_of, is_compiled, unwrap
from workbench.model.weights import own_tensors

# A block whose brackets nest deeper than this gets a function of its own.
_DEEPEST = 4


class Writer:
    """Each method that writes a module puts the live parts that it passes in into `made`."""

    def __init__(self, body: Body, values: Values) -> None:
        self._body, self._values = body, values
        values.outsider = self._outsider
        self._adjuster = Adjuster(body, values, self._child)
        self._roots: list[nn.Module] = []
        # The registered functions that the model calls, each with the path of a row that does.
        self.callbacks: dict[str, str] = {}

    def write(self, given: nn.Module) -> Expr:
        """Fill the body, and give what it returns. One expression may say it all."""
        body, model = self._body, unwrap(given)
        expr = self._new(model)
        before = len(body.statements)
        variable = self._root(model, "model", expr)
        settings.cast(model, body, self._values)
        settings.tie(body)
        self._values.model_exists = True
        self._adjuster.references()
        if any(map(is_compiled, given.modules())):
            rename = self._values.name(helpers.accept_compiled_keys)
            body.do(body.method(model, "register_load_state_dict_pre_hook", [rename]))
        settings.freeze(model, body)
        for root in self._roots:
            settings.set_modes(root, body, self._adjuster.modes)
        if len(body.statements) > before + 1:
            return variable
        body.statements.pop()
        return expr

    def _root(self, module: nn.Module, hint: str, expr: Expr) -> str:
        variable = self._body.bind_module(module, hint, expr)
        self._roots.append(module)
        self._adjuster.structure()
        return variable

    def _outsider(self, module: nn.Module) -> Expr:
        self._body.survey(module, type(module).__name__)
        return self._root(module, type(module).__name__, self._new(module))

    def _child(self, module: nn.Module) -> Expr:
        body, path = self._body, self._body.paths[id(module)]
        if id(module) in body.shared:
            hint = path if is_name(path.rpartition(".")[2]) else "shared"
            return body.variable(module) or body.bind_module(module, hint, self._new(module))
        expr = self._new(module)
        if height(expr) <= _DEEPEST:
            return expr
        is_torchs = type(module).__module__.startswith("torch.")
        return body.function(path if is_torchs else lasting_class(module).__name__, expr)

    def _new(self, module: nn.Module) -> Expr:
        with blame(self._body.paths[id(module)]):
            if isinstance(module, torch.jit.ScriptModule):
                raise TableError("TorchScript cannot be written. Use the model before scripting.")
            if isinstance(module, Operator):
                raise TableError("ONNX's operators have no source of their own. Save it as .onnx.")
            bare, wrappers = unwrapped(module)
            with holder("Its class is"):
                cls = self._values.name(lasting_class(module))
            recipe = recipe_of(bare)
            made = blank_of(recipe) if recipe else None
            if recipe and made is not None and _can_adjust(bare, made, recipe):
                with suppress(TooEarly), holder("Its options hold"):
                    expr = self._construct(cls, bare, recipe, made)
                    self._adjuster.plan(Job(module, bare, wrappers, recipe, made))
                    if isinstance(module, Callback):
                        self.callbacks[registered_name(module.fn)] = self._body.paths[id(module)]
                    return expr
            made = nn.Module()
            expr = self._restore(cls, bare, made)
            self._adjuster.plan(Job(module, bare, wrappers, None, made))
            return expr

    def _construct(self, cls: str, module: nn.Module, recipe: Recipe, made: nn.Module) -> Expr:
        if isinstance(module, nn.ParameterDict):
            parts = self._tensors(module, made, module._parameters)
            vars(made)["_keys"] = dict.fromkeys(parts)
            return call(cls, [self._ordered(parts)] if parts else [])
        children = self._children(module, made) if recipe.kind.container else {}
        if children and is_numbered(module) and isinstance(module, nn.Sequential | nn.ModuleList):
            return _listed(cls, [*children.values()], spread=isinstance(module, nn.Sequential))
        if children and isinstance(module, nn.Sequential):
            return call(cls, [self._ordered(children)])
        if children and isinstance(module, nn.ModuleDict):
            return call(cls, [mapping((quote(name), part) for name, part in children.items())])
        expr = constructor(recipe, type(module), self._values)
        parts = self._tensors(module, made, own_tensors(module)) if recipe.kind.container else {}
        # Libraries put marks on every layer. Among foreign rows, those read best in place.
        if self._values.is_copied(helpers.restore):
            added = {k: v for k, v in attributes(module).items() if k not in vars(made)}
            marks = {k: v for k, v in added.items() if type(v) in (bool, int, float, str)}
            vars(made).update(marks)
            parts |= {name: literal(value) for name, value in marks.items()}
        if not (children or parts):
            return expr
        return _with_parts(self._values.name(helpers.assemble), expr, module, parts, children)

    def _restore(self, cls: str, module: nn.Module, made: nn.Module) -> Expr:
        restore, stored = self._values.name(helpers.restore), stored_parts(module)
        parts: dict[str, Expr] = {}
        for name, value in attributes(module).items():
            # `restore` would take these for the module's own children and tensors.
            if name not in stored and not isinstance(value, nn.Module | nn.Parameter | nn.Buffer):
                with suppress(TooEarly), holder(f"Its {name} holds"):
                    parts[name] = self._values.write(value, name)
                    vars(made)[name] = value
        parts |= {name: "None" for name, value in stored.items() if value is None}
        parts |= self._tensors(module, made, own_tensors(module))
        return _with_parts(restore, cls, module, parts, self._children(module, made))

    def _children(self, module: nn.Module, made: nn.Module) -> dict[str, Expr]:
        made._modules.update(children := children_of(module))
        return dict(zip(children, map(self._child, children.values()), strict=True))

    def _tensors(self, module: nn.Module, made: nn.Module, names: Iterable[str]) -> dict[str, Expr]:
        for name in names:
            store = "_parameters" if name in module._parameters else "_buffers"
            vars(made)[store][name] = vars(module)[store][name]
        return {name: self._values.stored(module, name) for name in names}

    def _ordered(self, parts: dict[str, Expr]) -> Expr:
        ordered = self._values.name(OrderedDict)
        if all(map(is_name, parts)):
            return call(ordered, [], parts)
        return call(ordered, [mapping((quote(name), part) for name, part in parts.items())])


def _can_adjust(module: nn.Module, made: nn.Module, recipe: Recipe) -> bool:
    """A user's forward may loop over its children, so they must come in the same order."""
    names = list(children_of(made))
    in_order = names == list(children_of(module))[: len(names)]
    return not recipe.kind.unchecked or (in_order and not unwrapped(made)[1])


def _listed(function: str, children: list[Expr], *, spread: bool) -> Expr:
    if len(children) > 2 and len(set(map(flat, children))) == 1:
        items = (("*" * spread, repeated(children[0], len(children))),)
        return Group(f"{function}(", items, ")", shares_line=True)
    return call(function, children if spread else [sequence(children)])


def _with_parts(
    function: str, first: Expr, module: nn.Module, parts: dict[str, Expr], children: dict[str, Expr]
) -> Expr:
    if is_numbered(module):
        return call(function, [first, *children.values()], parts)
    return call(function, [first], parts | children)
