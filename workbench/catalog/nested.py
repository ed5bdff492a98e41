"""Options that describe another module, such as an encoder's layer.

A value is that module's options where its kind is the usual one, `{"module": …, "options": …}`
where it is another, and `{}` for none.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.catalog.kind import Kind, Unreadable
from workbench.catalog.registry import KINDS, kind_named, kind_of, unknown_kind
from workbench.errors import TableError
from workbench.rows.frame import read_options, split_spec


@dataclass(frozen=True)
class Nested:
    """An option that describes a module. `usual` is the kind to assume if it names none."""

    usual: str | None = None

    def convert(self, value: Any) -> Any:
        """The canonical form of a dict, option text, a list of options, a spec or a module."""
        if isinstance(value, nn.Module):
            return value
        if value is None or (isinstance(value, Mapping | list | tuple) and not value):
            return {}
        if isinstance(value, Mapping) and "module" in value:
            name, (args, named) = str(value["module"]), read_options(value.get("options"))
        elif isinstance(value, list | tuple) and isinstance(value[0], str):
            name, _, args, named = split_spec(value)
        elif isinstance(value, str) and value.isidentifier():
            name, args, named = value, (), {}
        elif self.usual:
            name, (args, named) = self.usual, read_options(value)
        else:
            raise TableError(f"Expected {{'module': kind, 'options': {{…}}}}, not {value!r}.")
        kind = kind_named(name)
        if kind is None:
            raise unknown_kind(name)
        return self._describe(kind, kind.bind(args, named, {}))

    def make(self, value: Any) -> Any:
        """Construct the module that a canonical value describes."""
        if isinstance(value, nn.Module):
            return copy.deepcopy(value)
        if not value:
            return None
        if "module" in value:
            return KINDS[value["module"]].construct(value["options"])
        return KINDS[str(self.usual)].construct(value)

    def read(self, module: nn.Module | None) -> dict[str, Any]:
        """The canonical value that describes a module."""
        if module is None:
            return {}
        kind = kind_of(type(module))
        if kind is None:
            raise Unreadable
        return self._describe(kind, kind.read_options(module))

    def _describe(self, kind: Kind, options: dict[str, Any]) -> dict[str, Any]:
        return options if kind.name == self.usual else {"module": kind.name, "options": options}
