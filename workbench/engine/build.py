"""Builds resolved rows into a new module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.catalog.kind import Kind
from workbench.catalog.registry import KINDS
from workbench.engine import weights
from workbench.engine.attributes import Memo, copy_attributes
from workbench.engine.classes import Trust
from workbench.engine.devices import Placement, placement_of
from workbench.engine.read import HOOK_ATTRIBUTES, ROOT_NAME, STORES
from workbench.rows.errors import TableError, blame, first_line, suggest
from workbench.rows.row import SHARED, Row, ancestors, join, walk


class Builder:
    """Makes one model. Tensors are copied to `placement`, or stay where they are."""

    def __init__(self, trust: Trust, placement: Placement, *, strict: bool) -> None:
        self._trust = trust
        self._placement = placement
        self._strict = strict
        # Fresh tensors go where the last tensors before them are.
        self._nearby = Placement()
        self._modules: dict[str, nn.Module] = {}
        self._memo: Memo = {}
        self._uncopied: list[tuple[nn.Module, Row, dict[str, Any]]] = []
        self.resized: list[str] = []
        self.fresh: list[str] = []

    def build(self, root: Row) -> nn.Module:
        self._nearby = placement_of(t for _, _, row in walk(root) for t in row.tensors.values())
        model = self._subtree(root, "", parent_training=True)
        self._copy_attributes()
        return model

    def _copy_attributes(self) -> None:
        """Attributes may refer to any module or tensor, so they wait until all of those exist."""
        for module, row, attributes in self._uncopied:
            self._remember(row, module)
            vars(module).update(copy_attributes(attributes, self._memo))
        self._uncopied.clear()

    def _subtree(self, row: Row, path: str, parent_training: bool) -> nn.Module:
        with blame(path):
            if row.module == SHARED:
                module = self._shared(row)
                if any(self._modules[above] is module for above in ancestors(path)):
                    raise TableError("It cannot share a row that holds it.", column="options")
                return module
            training = row.options.get("@training", parent_training)
            module = self._modules[path] = self._module(row, path, training)
            children = {
                c.name: self._subtree(c, join(path, c.name), training) for c in row.children
            }
            self._adopt(module, row, children)
        return module

    def _module(self, row: Row, path: str, training: bool) -> nn.Module:
        """The row's own module, still without the children that the table lists."""
        self._nearby = placement_of(row.tensors.values()).over(self._nearby)
        module, attributes = self._make(row, path)
        for part in module.modules():
            part.training = training
        hooks = row.options.get("@hooks", {})
        attributes |= {key: hooks[key] for key in HOOK_ATTRIBUTES if key in hooks}
        if row.name and not path:
            attributes[ROOT_NAME] = row.name
        self._uncopied.append((module, row, attributes))
        self._remember(row, module)
        return module

    def _remember(self, row: Row, module: nn.Module) -> None:
        if row.live is not None:
            self._memo[id(row.live)] = module

    def _adopt(self, module: nn.Module, row: Row, children: Mapping[str, nn.Module]) -> None:
        require_free_names(module, row, children)
        module._modules.update(children)

    def _make(self, row: Row, path: str) -> tuple[nn.Module, dict[str, Any]]:
        """A module with its tensors, and the attributes that it is still to be given."""
        if kind := KINDS.get(row.module):
            return self._make_kind(kind, row, path), dict(row.options.get("@attributes", {}))
        cls = row.origin.cls if row.origin else self._trust.find(row.module)
        if row.origin or row.children or row.tensors:
            return self._restore(cls, row), row.plain_options
        return self._construct(cls, row, path), {}

    def _make_kind(self, kind: Kind, row: Row, path: str) -> nn.Module:
        module = weights.blank(kind, row)
        fit = weights.fit(kind, row, module, strict=self._strict)
        home = self._placement.over(self._nearby)
        if (fit.missing or fit.misfits) and home.device != torch.device("meta"):
            module = kind.construct(row.plain_options)
        for name, made in weights.own_tensors(module).items():
            if name in row.options.get("@attributes", {}):
                delattr(module, name)
            elif name in fit.misfits:
                self.resized.append(join(path, name))
                self._store(
                    module, row, name, weights.resized(fit.misfits[name], home.move(made.detach()))
                )
            elif name in fit.missing:
                tied = self._tied(row, name, None)
                self.fresh += [join(path, name)] * (tied is None)
                self._store(module, row, name, home.move(made.detach()) if tied is None else tied)
        self._store_given(module, row, fit.given)
        return module

    def _restore(self, cls: type[nn.Module], row: Row) -> nn.Module:
        """A foreign module, from its attributes and without its constructor."""
        if row.args:
            cause = f"The options of {cls.__name__} are its attributes, so each needs its name."
            raise TableError(cause, column="options")
        weights.require_tensors(row)
        module = object.__new__(cls)
        vars(module).update(vars(nn.Module()))
        self._store_given(module, row, row.tensors)
        for name, column in row.options.get("@none", {}).items():
            vars(module)[STORES.get(column, "_modules")].setdefault(name, None)
        return module

    def _construct(self, cls: type[nn.Module], row: Row, path: str) -> nn.Module:
        """A class that the user has newly typed: its options are the constructor's arguments."""
        try:
            module = cls(*row.args, **row.plain_options)
        except Exception as error:
            cause = f"{cls.__name__} cannot be built: {first_line(error)}"
            raise TableError(cause, column="options") from error
        home = self._placement.over(self._nearby)
        self.fresh += [join(path, name) for name, _ in module.named_parameters()]
        return module.to(device=home.device, dtype=home.dtype)

    def _store_given(self, module: nn.Module, row: Row, given: Mapping[str, Tensor]) -> None:
        for name, tensor in given.items():
            tied = self._tied(row, name, tensor)
            stored = self._store(
                module, row, name, self._carry(row, name) if tied is None else tied
            )
            self._memo[id(tensor)] = stored

    def _carry(self, row: Row, name: str) -> Tensor:
        return self._placement.copy(row.tensors[name])

    def _store(self, module: nn.Module, row: Row, name: str, tensor: Tensor) -> Tensor:
        if name in (row.parms or {}) or name in module._parameters:
            if not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=is_trainable(row, name, tensor))
            if name in module._parameters:
                setattr(module, name, tensor)  # Recurrent layers list their weights a second time.
            else:
                module._parameters[name] = tensor
        else:
            module._buffers[name] = tensor
            if name in row.options.get("@nonpersistent", ()):
                module._non_persistent_buffers_set.add(name)
        return tensor

    def _tied(self, row: Row, name: str, tensor: Tensor | None) -> Tensor | None:
        """The earlier tensor that `@tied` says this one is, if there is one."""
        target = row.options.get("@tied", {}).get(name)
        if target is None:
            return None
        # Paths shift when rows move, so a tie that was read from a model goes by identity.
        if (
            tensor is not None
            and row.origin
            and row.origin.options.get("@tied", {}).get(name) == target
        ):
            tied: Tensor | None = self._memo.get(id(tensor))
            return tied
        path, _, key = str(target).rpartition(".")
        found = weights.own_tensors(self._modules[path]).get(key) if path in self._modules else None
        if found is None:
            raise TableError(f"@tied names {target!r}, which no earlier row has.", column="options")
        return found

    def _shared(self, row: Row) -> nn.Module:
        target = row.options["path"]
        if row.origin and row.origin.options["path"] == target and id(row.live) in self._memo:
            module: nn.Module = self._memo[id(row.live)]
            return module
        if target not in self._modules:
            hint = suggest(target, self._modules)
            raise TableError(
                f"It shares {target!r}, which is no earlier row{hint}", column="options"
            )
        return self._modules[target]


def is_trainable(row: Row, name: str, tensor: Tensor) -> bool:
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    return differentiable and name not in row.options.get("@frozen", ())


def require_free_names(module: nn.Module, row: Row, children: Mapping[str, nn.Module]) -> None:
    known = row.live._modules if row.live is not None else {}
    for name in children:
        taken = hasattr(type(module), name) or name in vars(module) or name in row.tensors
        if (taken or name in row.plain_options) and name not in known:
            cause = f"A child cannot be named {name!r}: {type(module).__name__} uses that name."
            raise TableError(cause, column="name")
