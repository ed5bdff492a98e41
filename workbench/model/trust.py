"""Finds what a name in text stands for. Nothing is imported or walked without trust."""

import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrizations, parametrize

from workbench.catalog.custom import FAMILY
from workbench.catalog.registry import KINDS, unknown_kind
from workbench.conventions import HELPER_PACKAGES
from workbench.errors import ErrorCode, TableError, first_line
from workbench.rows.names import importable_name
from workbench.rows.row import Row

_ACTIVATIONS = (
    "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid "
    "mish relu relu6 selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink"
)
_LAYERS = [
    cls for cls in vars(nn.modules).values() if isinstance(cls, type) and issubclass(cls, nn.Module)
]
_FIXED: dict[str, Any] = {
    str(importable_name(value)): value
    for value in (
        *_LAYERS,
        NonDynamicallyQuantizableLinear,
        *(kind.cls for kind in KINDS.values()),
        *(getattr(F, name) for name in _ACTIVATIONS.split()),
        *(torch.relu, torch.sigmoid, torch.tanh),
        *(torch.channels_last, torch.channels_last_3d, torch.contiguous_format, torch.strided),
        parametrize.ParametrizationList,
        parametrizations._Orthogonal,
        parametrizations._OrthMaps,
        parametrizations._SpectralNorm,
        parametrizations._WeightNorm,
    )
}
_FIXED |= {f"torch.nn.functional.{name}": getattr(F, name) for name in _ACTIVATIONS.split()}
_TYPED = {
    f"{prefix}{cls.__name__}".lower(): cls for cls in _LAYERS for prefix in ("", "nn.", "torch.nn.")
}

# What the attributes of any package's models are made of. Trust in one package covers these.
_COMPANIONS = frozenset(
    {"torch", "numpy", "builtins", "collections", "functools", "math", "operator", "_operator"}
    | {"argparse", "inspect", "logging", "pathlib", "types", "typing", "_functools"}
    | HELPER_PACKAGES
)


@dataclass(frozen=True)
class Trust:
    """The packages that may be imported, and the classes that the user's own code handed over."""

    packages: tuple[str, ...] = ()
    classes: dict[str, type[nn.Module]] = field(default_factory=dict)

    @classmethod
    def of(cls, packages: Collection[str]) -> "Trust":
        names = [packages] if isinstance(packages, str) else packages
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise TableError(f"trust lists packages by name, such as ['timm'], not {packages!r}.")
        return cls(tuple(name.partition(".")[0] for name in names))

    def for_row(self, row: Row) -> "Trust":
        """A table that was loaded under some trust brings that along."""
        return replace(self, packages=self.packages + row.origin.trust) if row.origin else self

    def known(self, name: str) -> Any:
        """What the name stands for if that takes no trust, else None."""
        own = (k.cls for k in KINDS.values() if k.family == FAMILY and class_name(k.cls) == name)
        return (
            self.classes.get(name)
            or _FIXED.get(name)
            or _TYPED.get(name.lower())
            or next(own, None)
        )

    def lacks(self, name: str) -> str | None:
        """The package that must yet be trusted before this name can be looked up."""
        if self.known(name) is not None:
            return None
        package, _, rest = name.partition(".")
        if package == "nn" or (name.startswith("torch.nn.") and name.count(".") == 2):
            raise unknown_kind(rest.rpartition(".")[2])
        if package == "onnx":
            raise unknown_kind(name)
        if package in _COMPANIONS:
            return None if self.packages else "torch"
        return None if package in self.packages else package

    def find(self, name: str) -> Any:
        if (value := self.known(name)) is not None:
            return value
        if package := self.lacks(name):
            raise self.refusal(name, [package])
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            fix = "Is it defined yet" if name.startswith("__main__.") else "Is it installed"
            raise TableError(
                f"Cannot find {name}: {first_line(error)}. {fix}?",
                code=ErrorCode.NOT_FOUND,
                name=name,
            ) from error

    def find_class(self, name: str) -> type[nn.Module]:
        found = self.find(name)
        if not (isinstance(found, type) and issubclass(found, nn.Module)):
            raise TableError(f"{name} is not a torch.nn.Module class.", column="module")
        return found

    def refusal(self, what: str, lacking: Iterable[str]) -> TableError:
        packages = {*self.packages, *lacking}
        return TableError(
            f"It names {what}, which could run any code.",
            code=ErrorCode.NEEDS_TRUST,
            packages=sorted(packages - {"torch"} or packages),
        )


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
