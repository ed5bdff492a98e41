"""Finds the class that a foreign row names. Text never imports anything without trust."""

import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from workbench.catalog.registry import unknown_kind
from workbench.engine.read import class_name
from workbench.rows.errors import TableError, first_line

_TORCH_LAYERS: dict[str, type[nn.Module]] = {
    spelling.lower(): cls
    for name, cls in vars(nn.modules).items()
    if isinstance(cls, type) and issubclass(cls, nn.Module)
    for spelling in (name, f"nn.{name}", f"torch.nn.{name}", class_name(cls))
}


@dataclass(frozen=True)
class Trust:
    """The packages that may be imported, and the classes that the user's own code handed over."""

    packages: Collection[str] = ()
    classes: dict[str, type[nn.Module]] = field(default_factory=dict)

    def find(self, name: str) -> type[nn.Module]:
        if cls := self.classes.get(name) or _TORCH_LAYERS.get(name.lower()):
            return cls
        package, dot, _ = name.partition(".")
        if not dot:
            raise unknown_kind(name)
        if package == "nn" or (name.startswith("torch.nn.") and name.count(".") == 2):
            raise unknown_kind(name.rpartition(".")[2])
        if package not in ([self.packages] if isinstance(self.packages, str) else self.packages):
            raise TableError(
                f"Finding {name} means running code from {package}. "
                f"If you trust the table's author completely, pass trust=[{package!r}].",
                column="module",
            )
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise TableError(f"Cannot find {name}: {first_line(error)}", column="module") from error
        if not (isinstance(found, type) and issubclass(found, nn.Module)):
            raise TableError(f"{name} is not a torch.nn.Module class.", column="module")
        return found
