"""Containers that hold any number of rows."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from workbench.catalog.chain import AnyNames, Chain, Container, inputs_of_class, run
from workbench.catalog.registry import KINDS, NO_OPTIONS, register
from workbench.rows.row import Row


class SeqNest(Chain):
    """A sequential that always hands all its inputs to its first child."""


class NamedModules(AnyNames, nn.ModuleDict):
    """A ModuleDict whose keys may be the names of its own methods, such as `train`."""

    def _get_name(self) -> str:
        return "ModuleDict"


class SeqList(Container):
    """Runs its chains in turn. Each gets as many of the extra inputs as its first layer takes."""

    def forward(self, x: Any, *extras: Any) -> Any:
        for part in self.parts():
            x = run(part, x, *extras)
        return x


class SeqDict(SeqList):
    """A seqlist whose chains are meant to be named."""


class NBeats(Container):
    """Each block returns (backcast, forecast). Backcasts are subtracted, forecasts summed."""

    def forward(self, x: Tensor) -> Tensor:
        total = None
        for block in _blocks(self.parts()):
            output = block(x)
            if not isinstance(output, tuple | list) or len(output) != 2:
                cause = "Each block must return (backcast, forecast). End it in a fork."
                raise RuntimeError(cause)
            x = x - output[0]
            total = output[1] if total is None else total + output[1]
        if total is None:
            raise RuntimeError("nbeats needs at least one block.")
        return total  # type: ignore[no-any-return]


def _blocks(parts: list[nn.Module]) -> Iterator[nn.Module]:
    for part in parts:
        yield from _blocks(list(part)) if isinstance(part, nn.ModuleList) else [part]


def _has_reserved_name(row: Row, cls: type[nn.Module]) -> bool:
    return any(hasattr(cls, child.name) or child.name == "training" for child in row.children)


def _takes_several(row: Row) -> bool:
    kind = KINDS.get(row.module)
    if kind and issubclass(kind.cls, nn.Sequential):
        return bool(row.children) and _takes_several(row.children[0])
    return kind is not None and inputs_of_class(kind.cls) > 1


def _sequential_class(row: Row) -> type[nn.Module]:
    if _has_reserved_name(row, nn.Sequential):
        return Chain
    return Chain if _takes_several(row) and not _is_users_own(row) else nn.Sequential


def _dict_class(row: Row) -> type[nn.Module]:
    return NamedModules if _has_reserved_name(row, nn.ModuleDict) else nn.ModuleDict


def _is_users_own(row: Row) -> bool:
    """A plain nn.Sequential from a live model stays one while it starts with the same layer."""
    first = row.children[0]
    if not (row.origin and row.origin.cls is nn.Sequential and first.origin):
        return False
    same_first = row.origin.children[:1] == (first.name,)
    return same_first and (first.module != "sequential" or _is_users_own(first))


_LAYERS = [(1, "linear", "", "4, 3"), (1, "relu")]
_CHAINS = [(1, "sequential", "body"), (2, "linear", "", "4, 3"), (1, "tanh", "head")]
_BLOCK = [
    (1, "sequential"),
    (2, "tanh"),
    (2, "fork"),
    (3, "linear", "", "4, 4"),
    (3, "linear", "", "4, 2"),
]


def _container(name: str, cls: type[nn.Module], children: list[Any], **fields: Any) -> None:
    fields |= {"signature": NO_OPTIONS, "container": True, "example_children": children}
    register(name, cls, "container", **fields)


_container("sequential", nn.Sequential, _LAYERS, variants=(Chain,), choose_class=_sequential_class)
_container("seqnest", SeqNest, _LAYERS)
_container("modulelist", nn.ModuleList, _LAYERS, inputs=())
_container(
    "moduledict",
    nn.ModuleDict,
    _CHAINS,
    inputs=(),
    variants=(NamedModules,),
    choose_class=_dict_class,
)
_container("seqlist", SeqList, _CHAINS)
_container("seqdict", SeqDict, _CHAINS)
_container("nbeats", NBeats, _BLOCK * 2)
