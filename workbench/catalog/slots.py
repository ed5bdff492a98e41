"""The base of containers whose children each have a role."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

from torch import nn

from workbench.catalog.chain import Container
from workbench.errors import TableError

Children = tuple[tuple[str, type], ...]


class Slotted(Container):
    """A container whose children each fill a slot, such as a residual's branch.

    A child that is named after a slot fills it. The others get theirs by their order
    and class.
    """

    SLOTS: ClassVar[tuple[str, ...]]
    REQUIRED: ClassVar[tuple[str, ...]] = ()
    # Other names for slots.
    ALIASES: ClassVar[dict[str, str]] = {}

    @classmethod
    def usual_slots(cls, classes: Sequence[type]) -> Sequence[str]:
        """The slots that children of these classes fill, if no name says."""
        return cls.SLOTS

    @classmethod
    def default_name(cls, slot: str, child: type) -> str:
        """The name of an unnamed child in this slot."""
        return slot

    @classmethod
    @lru_cache(maxsize=256)
    def assign(cls, children: Children) -> tuple[str, ...]:
        """The slot of each child, given its name and class."""
        if len(children) > len(cls.SLOTS):
            most = f"at most {len(cls.SLOTS)} rows ({', '.join(cls.SLOTS)})"
            cause = f"It holds {most}, not {len(children)}."
            raise TableError(f"{cause} Group layers under a sequential.", column="depth")
        named = [cls.ALIASES.get(name, name) for name, _ in children]
        firsts = {named.index(slot): slot for slot in cls.SLOTS if slot in named}
        slots = [firsts.get(position, "") for position in range(len(named))]
        usual = cls.usual_slots([child for _, child in children])
        for position, slot in enumerate(slots):
            free = (s for s in (usual[position], *cls.SLOTS) if s not in slots)
            slots[position] = slot or next(free)
        return tuple(slots)

    def _children(self) -> Children:
        return tuple((name, type(child)) for name, child in self._modules.items())

    def require_same_roles(self, children: Children) -> None:
        """Refuse an edit that would, in passing, put a child into another slot."""
        old, new = (
            {name: slot for (name, _), slot in zip(c, self.assign(c), strict=True)}
            for c in (self._children(), children)
        )
        if [name for name in old if name in new] != [name for name in new if name in old]:
            return  # They were reordered on purpose.
        for name, slot in old.items():
            if new.get(name, slot) != slot:
                cause = f"That would turn {name!r} from its {slot} into its {new[name]}."
                raise TableError(f"{cause} To keep its role, first rename it to {slot!r}.")

    def filled(self) -> list[nn.Module | None]:
        """The child in each slot, in the order of `SLOTS`."""
        slots = self.assign(self._children())
        found = dict(zip(slots, self._modules.values(), strict=True))
        if missing := [slot for slot in self.REQUIRED if slot not in found]:
            raise TableError(f"It needs a row below it as its {missing[0]}.", column="depth")
        return [found.get(slot) for slot in self.SLOTS]


def is_chain(cls: type) -> bool:
    return issubclass(cls, nn.Sequential)
