"""The containers that stand for a submodel's ancestors, with a gap for each run of hidden rows."""

from collections.abc import Mapping
from functools import cache
from itertools import compress
from operator import ne

from torch import nn

from workbench import conventions
from workbench.editing.local.windows import is_list
from workbench.editing.model_index import OutsideSubmodel
from workbench.editing.settings import configs_of
from workbench.editing.widths.options import as_sizes
from workbench.model.read import BASE_ATTRIBUTES
from workbench.model.writes import ChildSwap, Write
from workbench.rows.gaps import Gap, HiddenRows


class StandIn:
    """Shows some children of `real` in `module`, and carries an edit of them back.

    `shown` has those children by name. Some may be the modules of other stand-ins.
    """

    def __init__(self, real: nn.Module, shown: Mapping[str, nn.Module]) -> None:
        self.real, self.module = real, self._container(real)
        self.module.training = real.training
        self._names, slots = list(real._modules), list(real._modules.values())
        self._slots = slots
        self._originals = {id(child): real._modules[name] for name, child in shown.items()}
        start = 0
        for at in (*sorted(map(self._names.index, shown)), len(slots)):
            if start < at:
                gap = self._gap(HiddenRows(start, self._names[start:at], slots[start:at]))
                self.module._modules[f"…{start}"] = gap.train(real.training)
            if at < len(slots):
                self.module._modules[self._names[at]] = shown[self._names[at]]
            start = at + 1
        self._first = self._written = list(self.module._modules.items())

    def _container(self, real: nn.Module) -> nn.Module:
        """It has the real row's sizes and configs, so that an edit finds those it outdates."""
        module, own = nn.Sequential(), vars(real).keys() - BASE_ATTRIBUTES
        sizes = (name for name in own if as_sizes(vars(real)[name]))
        names = *sizes, *configs_of(real), *(own & {conventions.HYPERPARAMETERS})
        vars(module).update({name: vars(real)[name] for name in names})
        return module

    def _gap(self, hidden: HiddenRows) -> Gap:
        return Gap(hidden)

    def own_stores(self) -> list[int]:
        """The ids of the dicts that an edit may write to in the stand-in."""
        return [id(self.module._modules)]

    def real_stores(self) -> list[int]:
        """The same for the real row, which `writes` changes to match."""
        return [id(self.real._modules)]

    @property
    def is_edited(self) -> bool:
        return list(self.module._modules.items()) != self._first

    @property
    def has_same_names(self) -> bool:
        return list(self.module._modules) == [name for name, _ in self._first]

    def added(self) -> list[nn.Module]:
        """The real row's children under names that it did not have."""
        new = () if self.has_same_names else self.real._modules.keys() - set(self._names)
        return [child for name in new if (child := self.real._modules[name]) is not None]

    def writes(self) -> list[Write]:
        """The writes that give the real row the children that the stand-in has now."""
        if (items := list(self.module._modules.items())) == self._written:
            return []
        self._written = items
        return [ChildSwap(self.real, self._children())]

    def _children(self) -> dict[str, nn.Module | None]:
        names: list[str] = []
        slots: list[nn.Module | None] = []
        for name, child in self.module._modules.items():
            if isinstance(child, Gap):
                names += _renumbered(child.hidden, len(names))
                slots += child.hidden.modules
            else:
                names.append(name)
                slots.append(self._originals.get(id(child), child))
        children = dict(zip(names, slots, strict=True))
        if len(children) < len(names) or not self._takes(names):
            raise OutsideSubmodel
        return children

    def _takes(self, names: list[str]) -> bool:
        """Whether the real row would have given its children these names."""
        if not self._is_list():
            old, now = dict(self._first), self.module._modules
            moved = (name for name in now if now[name] is not old.get(name))
            return names == self._names and not any(now[name] in old.values() for name in moved)
        if isinstance(self.real, nn.ModuleList):
            return names == numbers(len(names)) and None not in self.real._modules.values()
        is_free = vars(self.real).keys().isdisjoint(self.module._modules)
        return is_free and not (is_misnumbered(names) or is_misnumbered(self._names))

    def _is_list(self) -> bool:
        return is_list(self.real)


def numbers(count: int) -> list[str]:
    """The names of so many children that are named by position."""
    return _numbers(count.bit_length())[:count]


@cache
def _numbers(bits: int) -> list[str]:
    return list(map(str, range(2**bits)))


def is_misnumbered(names: list[str]) -> bool:
    """Whether a child has a number for a name that is not its position."""
    own = numbers(len(names))
    return names != own and any(map(str.isdecimal, compress(names, map(ne, names, own))))


def _renumbered(hidden: HiddenRows, start: int) -> list[str]:
    """The names of hidden rows that now begin at `start`. Those named by position follow it."""
    if start == hidden.start or not any(map(str.isdecimal, hidden.names)):
        return hidden.names
    old, new = (numbers(at + len(hidden.names))[at:] for at in (hidden.start, start))
    if hidden.names == old:
        return new
    triples = zip(hidden.names, old, new, strict=True)
    return [now if name == was else name for name, was, now in triples]
