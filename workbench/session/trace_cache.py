"""Remembers a pass for as long as the model stays as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from torch import nn

from workbench.analysis.trace import Trace, trace
from workbench.execution.fake import LAZY
from workbench.execution.snapshot import ModuleSnapshot, stored_tensors

_FACTS = [attrgetter(name) for name in ("shape", "dtype", "device", "requires_grad")]


class Stamp:
    """Tells whether any code has changed a model since."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        contents: ModuleSnapshot | None = None,
        *,
        values: bool = True,
    ) -> None:
        self.model = modules[0]
        self._contents = contents or ModuleSnapshot(modules)
        self._tensors = [t for t in stored_tensors(modules) if type(t) not in LAZY]
        self._forms = self._read_forms()
        self._versions = self._read_versions() if values else None

    def has_same_rows(self) -> bool:
        return self._contents.is_current() and self._read_forms() == self._forms

    def has_same_values(self) -> bool:
        return self._read_versions() == self._versions

    def _read_forms(self) -> list[Any]:
        return [list(map(fact, self._tensors)) for fact in _FACTS]

    def _read_versions(self) -> list[int]:
        return [tensor._version for tensor in self._tensors if not tensor.is_inference()]


@dataclass
class _Look:
    stamp: Stamp
    trace: Trace
    # The edits since it was last of use.
    age: int = 0


class TraceCache:
    def __init__(self, example: Any) -> None:
        self._example = example
        # The last two, so that an edit after an undo finds its pass too.
        self._recent: list[_Look] = []
        self._is_unseen = False

    def fresh(self, model: nn.Module) -> Trace:
        """A new pass, unless the edit that was just made has checked itself with one."""
        is_unseen, self._is_unseen = self._is_unseen, False
        found = self.cached(model) if is_unseen else None
        return found or self._add(trace(model, self._example))

    def recent(self, model: nn.Module) -> Trace:
        """Any pass of the model as it is. This misses what no module holds, such as a global."""
        return self.cached(model) or self._add(trace(model, self._example))

    def offer(self, made: Trace) -> None:
        self._add(made)
        self._is_unseen = True

    def restamp(self, made: Trace) -> None:
        """Keep a pass through a change of attributes that no forward reads."""
        self._recent = [look for look in self._recent if look.trace is not made]
        self.offer(replace(made, snapshot=None))

    def note_edit(self) -> None:
        """A pass keeps its model's tensors alive, which only the history may do for long."""
        self._recent = [look for look in self._recent if look.age == 0]
        for look in self._recent:
            look.age += 1

    def cached(self, model: nn.Module) -> Trace | None:
        """A pass of the model as it is, if one has been made."""
        for look in self._recent:
            is_same = look.stamp.model is model and look.stamp.has_same_rows()
            if is_same and (look.trace.kind == "fake" or look.stamp.has_same_values()):
                self._recent.sort(key=lambda other: other is not look)
                look.age = 0
                return look.trace
        return None

    def _add(self, made: Trace) -> Trace:
        stamp = Stamp(
            [module for _, module in made.rows], made.snapshot, values=made.kind != "fake"
        )
        self._recent = [_Look(stamp, made), *self._recent[:1]]
        return made
