"""Reads a live module as a tree of rows. Nothing is copied and nothing is computed."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.catalog.kind import Kind
from workbench.catalog.registry import kind_of
from workbench.rows.errors import TableError
from workbench.rows.row import SHARED, Origin, Row, join

# What every module has. `Module.compile` adds the last one.
BASE_ATTRIBUTES = frozenset({*vars(nn.Module()), "_compiled_call_impl"})
HOOK_ATTRIBUTES = tuple(name for name in vars(nn.Module()) if "hook" in name)
STORES = {"parms": "_parameters", "buffers": "_buffers", "children": "_modules"}
ROOT_NAME = "_workbench_name"


def unwrap(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or the module itself."""
    if type(module).__name__ == "OptimizedModule":  # Importing the class takes seconds.
        return module.get_submodule("_orig_mod")
    return module


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a child as often as it appears."""
    return {name: unwrap(child) for name, child in module._modules.items() if child is not None}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def read(model: nn.Module, *, defaults: bool = False) -> Row:
    if not isinstance(model, nn.Module):
        raise TableError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    model = unwrap(model)
    return _Reader(defaults).row(model, "", vars(model).get(ROOT_NAME, ""), parent_training=True)


class _Reader:
    def __init__(self, defaults: bool) -> None:
        self._defaults = defaults
        self._first_seen: dict[int, str] = {}

    def row(self, module: nn.Module, path: str, name: str, parent_training: bool) -> Row:
        if isinstance(module, torch.jit.ScriptModule):
            cause = "TorchScript modules cannot be read or edited. Use the model before scripting."
            raise TableError(cause, row=path)
        if id(module) in self._first_seen:
            options: dict[str, Any] = {"path": self._first_seen[id(module)]}
            origin = Origin(SHARED, type(module), options, {}, weakref.ref(module))
            return Row(SHARED, name, options, parms={}, buffers={}, origin=origin)
        self._first_seen[id(module)] = path

        kind = kind_of(type(module))
        parms, buffers = _present(module._parameters), _present(module._buffers)
        options = self._kind_options(module, kind) if kind else _foreign_options(module)
        options |= self._facts(module, path, parms, buffers)
        if module.training != parent_training:
            options["@training"] = module.training
        children = tuple(
            self.row(child, join(path, key), key, module.training)
            for key, child in children_of(module).items()
        )
        label = kind.name if kind else class_name(type(module))
        tensor_ids = {key: id(tensor) for key, tensor in (parms | buffers).items()}
        origin = Origin(label, type(module), options, tensor_ids, weakref.ref(module))
        return Row(label, name, options, (), parms, buffers, children, origin)

    def _kind_options(self, module: nn.Module, kind: Kind) -> dict[str, Any]:
        options = kind.read_options(module, defaults=self._defaults)
        added = {k: v for k, v in _attributes(module).items() if k not in kind.own_attributes}
        if added:
            options["@attributes"] = added
        if module._modules and not kind.container:
            options["@children"] = True
        return options

    def _facts(
        self, module: nn.Module, path: str, parms: dict[str, Tensor], buffers: dict[str, Tensor]
    ) -> dict[str, Any]:
        """The rarer facts about a module, as reserved options."""
        tied = {}
        for name, tensor in (parms | buffers).items():
            first = self._first_seen.setdefault(id(tensor), join(path, name))
            if first != join(path, name):
                tied[name] = first
        facts = {
            "@tied": tied,
            "@frozen": [name for name, parm in parms.items() if not parm.requires_grad],
            "@nonpersistent": sorted(module._non_persistent_buffers_set),
            "@hooks": {key: hooks for key in HOOK_ATTRIBUTES if (hooks := vars(module).get(key))},
        }
        return {key: value for key, value in facts.items() if value}


def _present(store: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in store.items() if tensor is not None}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if k not in BASE_ATTRIBUTES and k != ROOT_NAME}


def _foreign_options(module: nn.Module) -> dict[str, Any]:
    options = _attributes(module)
    empty_slots = {
        name: column
        for column, store in STORES.items()
        for name, value in vars(module)[store].items()
        if value is None
    }
    return options | {"@none": empty_slots} if empty_slots else options
