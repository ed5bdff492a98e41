"""Finds all the mutable state that a model's code can reach."""

import dis
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from workbench import conventions
from workbench.catalog.graph import Graph
from workbench.catalog.onnx.program import OperatorGraph
from workbench.execution import holders
from workbench.execution.holders import Holder
from workbench.model.read import BASE_ATTRIBUTES

_ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
)
# These are read many at a time, without a Python call for each.
_CONTAINERS = frozenset({dict, OrderedDict, list, set, deque})
_ALL_STORES = [name for name, value in vars(nn.Module()).items() if type(value) in _CONTAINERS]
_FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_SIDE_HOOKS = [n for n in _ALL_STORES if "hook" in n and n not in _FORWARD_HOOKS]
_STORES = [name for name in _ALL_STORES if name not in _SIDE_HOOKS]
# A graph's wiring is long, and holds only names.
_GRAPHS, _OF_GRAPHS = (Graph, OperatorGraph), BASE_ATTRIBUTES | {"wiring"}
# Objects from here work with other threads, processes, files or the screen, or drive a training
# loop. Winding them back would corrupt them, and they are no part of a model.
_SERVICES = (
    *("asyncio.", "concurrent.", "enum.", "logging.", "multiprocessing.", "pathlib.", "queue."),
    *("threading.", "unittest.", "weakref.", "_weakrefset.", "_io.", "_pytest.", "workbench."),
    *("IPython.", "ipykernel.", "matplotlib.", "plotly.", "tqdm.", "traitlets.", "zmq."),
    *("torch._", "torch.distributed.", "torch.fx.", "torch.utils.data.", "torch.utils.hooks."),
    *("torch.utils.tensorboard.", "tensorboardX.", "mlflow.", "wandb.", "datasets."),
    *conventions.TRAINING_SERVICES,
)


class Reachable:
    """The state behind some modules and other objects.

    That is their attributes to any depth, with closures and bound methods, and the class
    attributes and globals of the user's own code. The given modules' children and hooks are not
    followed: the caller lists those that count.
    """

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []
        # The modules' dicts of backward and state-dict hooks, and of the hooks' flags.
        self.hook_stores: list[Any] = []
        self.holders: list[Holder] = []
        # Such as `itertools.count()`. Their position cannot be set.
        self.iterators: list[Iterator[Any]] = []
        # By id. It keeps temporary objects alive, so that no id is used twice.
        self.seen: dict[int, Any] = {id(module): module for module in modules}
        self._pending: list[Any] = list(others)
        self._globals: set[tuple[int, str]] = set()
        # A method counts once some code names it. Others may name a whole data set.
        self.names = {"forward"}
        self._methods: dict[str, list[Any]] = defaultdict(list)
        for module in list(self.seen.values()):
            self._add_module(module)
        self._pending += set(map(type, self.modules))
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._add(value)

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self.modules.append(module)
        self.containers.append(attributes)
        if isinstance(module, torch.jit.ScriptModule):
            # TorchScript keeps a module's tensors and attributes in C++.
            for name in cast(Any, module)._concrete_type.get_attributes():
                self._hold(holders.attribute(module, name))
            return
        self.containers += [store for store in map(attributes.get, _STORES) if store is not None]
        self.hook_stores += [s for s in map(attributes.get, _SIDE_HOOKS) if s is not None]
        self._pending += module._parameters.values()
        self._pending += module._buffers.values()
        for name in attributes.keys() - (
            _OF_GRAPHS if type(module) in _GRAPHS else BASE_ATTRIBUTES
        ):
            cls = type(value := attributes[name])
            if cls not in _ATOMS and not (cls is tuple and _ATOMS.issuperset(map(type, value))):
                self._pending.append(value)

    def _add(self, value: Any) -> None:
        cls = type(value)  # `isinstance` would ask a proxy for its class, which may do anything.
        if issubclass(cls, Tensor):
            self.tensors.append(value)
            self.containers.append(attributes := vars(value))
            self._pending += attributes.values()
        elif cls in _CONTAINERS:
            self.containers.append(value)
            self._follow(value)
            if issubclass(cls, dict):
                self._follow(value.values())
        elif cls in (tuple, frozenset):
            self._follow(value)
        elif issubclass(cls, nn.Module):
            self._add_module(value)
            self._pending += [cls, *value.children()]
        elif cls is FunctionType:
            self._add_function(value)
        elif cls in (types.MethodType, types.BuiltinMethodType):
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif issubclass(cls, type):
            self._add_class(value)
        elif not (issubclass(cls, ModuleType) or _is_service(cls)):
            self._add_object(value)

    def _follow(self, items: Iterable[Any]) -> None:
        if not _ATOMS.issuperset(map(type, items)):  # A vocabulary has many items.
            self._pending += items

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._follow(holder.read())

    def _add_object(self, value: Any) -> None:
        cls = type(value)
        if holder := holders.by_value(value):
            self.holders.append(holder)
            if issubclass(cls, pd.DataFrame | pd.Series):
                return  # Its holder replaces all of its attributes.
        elif issubclass(cls, dict | list | deque | set):
            self._hold(holders.container(value))
        elif issubclass(cls, np.ndarray) and value.dtype == object:
            self._hold(holders.object_array(value))
        elif issubclass(cls, tuple | frozenset):
            self._follow(value)
        elif issubclass(cls, partial):
            self._pending += [value.func, value.args, value.keywords]
        elif issubclass(cls, Iterator) and cls.__module__ in ("builtins", "itertools"):
            self.iterators.append(value)
        if cls.__dictoffset__:
            self._pending.append(object.__getattribute__(value, "__dict__"))
        for slot in _slots(cls):
            self._hold(holders.attribute(value, slot, object.__setattr__))
        self._pending.append(cls)

    def _add_function(self, function: FunctionType) -> None:
        self._pending += [function.__kwdefaults__, vars(function)]
        if function.__defaults__:
            self._hold(holders.attribute(function, "__defaults__"))
        for cell in function.__closure__ or ():
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                self._hold(holders.attribute(cell, "cell_contents"))
        if is_library(function.__globals__.get("__name__")):
            return
        variables, names = _names_in(function.__code__)
        for variable in variables:
            self._add_global(function.__globals__, variable)
            imported = function.__globals__.get(variable)
            if type(imported) is ModuleType and not is_library(imported.__name__):
                for name in names & vars(imported).keys():  # As in `settings.step += 1`.
                    self._add_global(vars(imported), name)
        for name in names - self.names:
            self._pending += self._methods.pop(name, ())
        self.names |= names

    def _add_global(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._globals:
            self._globals.add((id(namespace), name))
            self._hold(holders.global_variable(namespace, name))

    def _add_class(self, cls: type) -> None:
        if is_library(cls.__module__):
            return
        self.holders.append(holders.class_attributes(cls))
        self._pending += cls.__bases__
        libraries = [base for base in cls.__mro__ if is_library(base.__module__)]
        for name, value in vars(cls).items():
            if (function := _function_of(value)) is None:
                self._pending += [] if name.startswith("__") else [value]
            elif name != "__init__":
                # Python calls special methods, and a library those that override its own.
                is_implicit = name.startswith("__") or any(name in vars(b) for b in libraries)
                is_called = is_implicit or name in self.names
                (self._pending if is_called else self._methods[name]).append(function)


def _function_of(member: Any) -> Any:
    """The function behind a method or a property of a class, or None for any other member."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member if isinstance(member, FunctionType) else None


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code uses, and all the names and strings in it."""
    variables = {i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    for inner in (value for value in code.co_consts if isinstance(value, CodeType)):
        inner_variables, inner_names = _names_in(inner)
        variables |= inner_variables
        names |= inner_names
    return frozenset(variables), frozenset(names)


@lru_cache(maxsize=4096)
def is_library(module_name: str | None) -> bool:
    """Whether it is installed code, whose globals are registries and imports made on first use."""
    package = str(module_name).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "workbench"):
        return True
    module = None if package == "__main__" else sys.modules.get(package)
    path = str(getattr(module, "__path__", None) or getattr(module, "__file__", ""))
    return "site-packages" in path or "dist-packages" in path


def _is_service(cls: type) -> bool:
    if issubclass(cls, torch.Generator):  # It is defined in `torch._C`.
        return False
    return any(f"{base.__module__}.".startswith(_SERVICES) for base in cls.__mro__)


def _slots(cls: type) -> list[str]:
    bases = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    members = (member for base in bases for member in base.items())
    return [name for name, value in members if type(value) is types.MemberDescriptorType]
