"""Turns options into plain values that can be written as text. `decode` is the way back.

What is no literal becomes a dict whose first key is a tag, such as `{'@name': 'torch.tanh'}`.
"""

import enum
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from workbench.catalog.registry import KINDS
from workbench.conventions import OUTPUT_HOOKS_INSTALLED
from workbench.errors import TableError, blame
from workbench.model import objects
from workbench.model.decode import SIMPLE, definitions
from workbench.model.forward.classes import edited_members
from workbench.model.read import empty_hook_stores
from workbench.model.save_guard import SaveGuard, is_guard
from workbench.model.transient import is_empty, is_installed_on_demand, transient
from workbench.rows import limits
from workbench.rows.limits import require_count, require_plain, too_deep
from workbench.rows.names import importable_name, why_unnamed
from workbench.rows.options import is_literal
from workbench.rows.row import SHARED, Row, join, walk
from workbench.rows.wires import Wires

_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_TAGS = {cls: (tag, parts) for tag, (cls, parts, _) in SIMPLE.items()}


def encode(root: Row, store: Callable[[Tensor], dict[str, Any]]) -> Row:
    """The tree with only plain values as options. `store` says how to find a loose tensor again."""
    root = _without_transients(root)
    # A first pass finds the objects that several places share, since only those need an id.
    first_pass = _Encoder(root, lambda tensor: {}, shared=set())
    encoded = first_pass.row(root, "")
    is_final = not (first_pass.has_stored or first_pass.repeated)
    return encoded if is_final else _Encoder(root, store, first_pass.repeated).row(root, "")


def _without_transients(row: Row) -> Row:
    """The tree without the attributes and hooks that belong to this process alone."""
    children = tuple(map(_without_transients, row.children))
    if row.cls is None:
        return replace(row, children=children)
    left_out = transient(None if row.module in KINDS or row.module == SHARED else row.live)
    options = left_out.removed_from(row.options)
    options.pop(OUTPUT_HOOKS_INSTALLED, None)
    hooks = dict(options.pop("@hooks", {}))
    if any(map(is_installed_on_demand, (store := hooks.get("_forward_hooks", {})).values())):
        hooks["_forward_hooks"] = {k: h for k, h in store.items() if not is_installed_on_demand(h)}
    hooks = {name: store for name, store in hooks.items() if store != {}}
    reserved = {"@hooks": hooks, "@setstate": left_out.needs_setstate}
    options |= {name: value for name, value in reserved.items() if value}
    return replace(row, options=options, children=children)


class _Encoder:
    """One pass over a tree. Objects whose ids are in `shared` are written once, with an id."""

    def __init__(
        self, root: Row, store: Callable[[Tensor], dict[str, Any]], shared: set[int]
    ) -> None:
        self._store = store
        self._shared = shared
        self._next_id = max(definitions(root), default=0) + 1
        # Each entry keeps its object alive, so that no other can take its id().
        self._seen: dict[int, tuple[Any, int]] = {}
        self.repeated: set[int] = set()
        self.has_stored = False
        # Within the row that is being encoded.
        self._depth = self._count = 0
        self._parts: dict[int, dict[str, Any]] = {}
        for path, _, row in walk(root):
            if row.live is not None:
                self._parts.setdefault(id(row.live), {"@row": path})
                for name, hooks in empty_hook_stores(row.live).items():
                    self._parts.setdefault(id(hooks), {"@row": path, "hooks": name})
                for name, method in edited_members(row.live).items():
                    self._parts.setdefault(id(method), {"@row": path, "edited": name})
            for name, tensor in row.tensors.items():
                self._parts.setdefault(id(tensor), {"@row": path, "tensor": name})

    def row(self, row: Row, path: str) -> Row:
        with blame(path):
            self._count = 0
            options = {name: self._option(row, name, value) for name, value in row.options.items()}
            require_plain(options.values())  # What could not be read again is not written.
            module = row.module
            if row.cls and module not in KINDS and module != SHARED:
                if not (module := importable_name(row.cls) or ""):
                    cause = f"Its class {row.cls.__qualname__} cannot be stored."
                    raise TableError(f"{cause} {why_unnamed(row.cls)}")
                # Tells a row that is restored from one whose constructor is to be called.
                if row.origin and (row.origin.tensor_ids or not row.children):
                    options["@tensors"] = list(row.origin.tensor_ids)
        children = tuple(self.row(child, join(path, child.name)) for child in row.children)
        return replace(row, module=module, options=options, children=children)

    def _option(self, row: Row, name: str, value: Any) -> Any:
        if type(value) is Wires:
            return value
        is_encoded = row.cls is None or (name.startswith("@") and name != "@attributes")
        if is_encoded and is_literal(value):
            return value
        try:
            return self._value(value)
        except _Unstorable as error:
            what = "A hook" if name == "@hooks" else f"Its {name}"
            cause = f"{what} holds {error}, which cannot be stored. {objects.NAME_IT}"
            raise TableError(cause) from None

    def _value(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        self._depth, self._count = self._depth + 1, self._count + 1
        if self._depth > limits.MAX_NESTING:
            raise too_deep()
        require_count(self._count)
        encoded = self._compound(objects.uncompiled(value))
        self._depth -= 1
        return encoded

    def _compound(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._value, value))
        if id(value) in self._parts:
            return self._parts[id(value)]
        if isinstance(value, enum.Enum):
            return {"@enum": self._named(type(value)), "value": self._value(value.value)}
        if name := importable_name(value):
            return {"@name": name}
        if isinstance(value, fx.Node):
            return {"@node": value.name}
        if id(value) in self._seen:
            self.repeated.add(id(value))
            return {"@same": self._seen[id(value)][1]}
        is_shared, number = id(value) in self._shared, self._next_id
        self._seen[id(value)] = value, number
        self._next_id += is_shared
        if not is_shared and type(value) is list:
            return list(map(self._value, value))
        if not is_shared and type(value) is dict and all(map(_is_plain_key, value)):
            return {key: self._value(item) for key, item in value.items()}
        return self._tagged(value) | ({"id": number} if is_shared else {})

    def _tagged(self, value: Any) -> dict[str, Any]:
        cls = SaveGuard if is_guard(value) else type(value)
        if cls in (list, fx.immutable_collections.immutable_list):
            return {"@list": self._items(value)}
        if cls in (dict, OrderedDict, fx.immutable_collections.immutable_dict):
            return {"@ordered" if cls is OrderedDict else "@dict": self._items(value.items())}
        if cls in _TAGS:
            tag, parts = _TAGS[cls]
            require_count((value.stop - value.start) // value.step if cls is range else 0)
            return {tag: self._items(parts(value))}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            if cls not in (Tensor, nn.Parameter):
                raise _Unstorable(f"a {cls.__name__}")
            self.has_stored = True
            flag = {"parameter": value.requires_grad} if cls is nn.Parameter else {}
            return self._store(value) | flag
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            require_count(value.size)
            shape = value.shape if isinstance(value, np.ndarray) else None
            return {"@array": value.ravel().tolist(), "dtype": value.dtype.name, "shape": shape}
        if cls is weakref.ref:
            return {"@weakref": self._value(value())}
        if cls is partial:
            given = value.func, value.args, dict(value.keywords)
            return {"@partial": self._items(given)} | self._wrapped(value)
        if inspect.ismethod(value) and objects.is_found_by_name(value):
            return {"@method": value.__name__, "of": self._value(value.__self__)}
        if inspect.ismethod(value):
            return {"@bound": self._items((value.__func__, value.__self__))}
        if closure := objects.closure_of(value):
            return {
                "@closure": closure.name,
                "in": self._value(closure.outer),
                "variables": self._value(closure.variables),
                "attributes": self._value(closure.attributes),
            } | self._wrapped(value)
        if cls is fx.Graph and type(value._codegen) is fx.graph.CodeGen:
            nodes = ((n.op, n.target, n.args, n.kwargs, n.name) for n in value.nodes)
            return {"@graph": self._items(nodes)}
        return self._object(value)

    def _wrapped(self, wrapper: Any) -> dict[str, Any]:
        """Keep a wrapper's `__wrapped__`, since libraries read a `forward`'s signature by it."""
        wrapped = vars(wrapper).get("__wrapped__")
        return {} if wrapped is None else {"wraps": self._value(wrapped)}

    def _object(self, value: Any) -> dict[str, Any]:
        """Encode an instance as the parts that pickle would store."""
        if inspect.isroutine(value) or isinstance(value, type):
            raise _Unstorable(objects.describe(value))
        if (reduced := objects.reduce(value)) is None:
            if not objects.is_plain_object(value):
                raise _Unstorable(f"a {type(value).__name__}")
            return {"@object": self._named(type(value)), "vars": self._value(dict(vars(value)))}
        head: dict[str, Any]
        if reduced.make is objects.NEW:
            head, args = {"@object": self._named(type(value))}, reduced.args[1:]
        elif reduced.make is type(value):
            head, args = {"@object": self._named(type(value)), "init": True}, reduced.args
        else:
            head, args = {"@call": self._value(reduced.make)}, reduced.args
        parts = {
            "args": args,
            "state": dict(reduced.state) if type(reduced.state) is dict else reduced.state,
            "items": reduced.items,
            "pairs": reduced.pairs,
        }
        return head | {key: self._value(part) for key, part in parts.items() if not is_empty(part)}

    def _named(self, cls: type) -> str:
        if name := importable_name(cls):
            return name
        raise _Unstorable(objects.describe(cls))

    def _items(self, items: Any) -> list[Any]:
        return [self._value(item) for item in items]


class _Unstorable(Exception):
    """A value cannot be encoded. The message says what it is, such as "a lambda"."""


def _is_plain_key(key: Any) -> bool:
    return type(key) is int or (type(key) is str and not key.startswith("@"))
