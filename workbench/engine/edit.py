"""Plans the writes that turn a live model into new rows, touching only the rows that changed."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from workbench.engine.build import Builder, is_trainable, require_free_names
from workbench.engine.change import ChildSwap, Freeze, Swap, Write
from workbench.engine.classes import Trust
from workbench.engine.devices import Placement, placement_of
from workbench.engine.read import BASE_ATTRIBUTES, ROOT_NAME, children_of, unwrap
from workbench.rows.options import same
from workbench.rows.row import SHARED, Row, walk


class Editor(Builder):
    """A builder that reuses the modules of `current`, and notes how they must change in `writes`.

    Modules keep their identity when their options change, so the user's references to them and
    their hooks stay good. Until the writes are performed, the live model is as it was.
    """

    def __init__(self, current: Row, trust: Trust, home: Placement) -> None:
        rows = {path: row for path, _, row in walk(current) if row.module != SHARED}
        classes = {row.module: row.origin.cls for row in rows.values() if row.origin}
        super().__init__(replace(trust, classes={**classes, **trust.classes}), home, strict=False)
        self._by_path = rows
        self._unclaimed = {id(row.live): row for row in rows.values()}
        self._existing = frozenset(self._unclaimed)
        self._reused: dict[Row, Row] = {}
        self._settled: set[int] = set()
        # What a new row refers to outside itself is the live model's, not a thing to copy.
        for row in rows.values():
            self._memo.update((id(part), part) for part in (row.live, *row.tensors.values()))
        self.writes: list[Write] = []

    def build(self, root: Row) -> nn.Module:
        rows = [
            (path, row) for path, _, row in walk(root) if row.module != SHARED and not row.is_copy
        ]
        for _, row in rows:
            self._claim(row, row.live)
        # A definition typed from scratch has no origins, so its rows are known by their paths.
        for path, row in rows:
            known = self._by_path.get(path)
            if known and known.module == row.module and not row.origin and row.parms is None:
                self._claim(row, known.live)
        return super().build(root)

    def _claim(self, row: Row, live: nn.Module | None) -> None:
        """Only the first row that came from a module is that module. Later ones are copies."""
        if id(live) in self._unclaimed:
            self._reused[row] = self._unclaimed.pop(id(live))

    def _subtree(self, row: Row, path: str, parent_training: bool) -> nn.Module:
        if row in self._reused or isinstance(self._memo, ChainMap):
            return super()._subtree(row, path, parent_training)
        # A copy stands in for its original within itself, but not for the rest of the model.
        outside, self._memo = self._memo, ChainMap({}, self._memo)
        module = super()._subtree(row, path, parent_training)
        self._copy_attributes()
        self._memo = outside
        return module

    def _module(self, row: Row, path: str, training: bool) -> nn.Module:
        before = self._reused.get(row)
        if before is None:
            return super()._module(row, path, training)
        live = before.live
        assert live is not None
        self._placement = placement_of(before.tensors.values()).over(self._placement)
        row = _completed(row, before)
        self._reused[row] = before
        attributes = vars(live) | {"training": training}
        if not _same_module(row, before):
            attributes = self._redone(row, path, live) | {"training": training}
        attributes.pop(ROOT_NAME, None)
        if row.name and not path:
            attributes[ROOT_NAME] = row.name
        self._write(Swap(vars(live), _unless_same(attributes, vars(live))))
        return live

    def _redone(self, row: Row, path: str, live: nn.Module) -> dict[str, Any]:
        """Make the row anew around the tensors that stay, and move all that into `live`."""
        draft, added = self._make(row, path)
        self._write(Swap(live._parameters, draft._parameters))
        self._write(Swap(live._buffers, draft._buffers))
        for name, parameter in draft._parameters.items():
            if parameter is None or id(parameter) in self._settled:
                continue
            self._settled.add(id(parameter))
            if parameter.requires_grad != is_trainable(row, name, parameter):
                self.writes.append(Freeze(parameter))
        base = {key: value for key, value in vars(live).items() if key in BASE_ATTRIBUTES}
        if draft._non_persistent_buffers_set != live._non_persistent_buffers_set:
            del base["_non_persistent_buffers_set"]
        return vars(draft) | added | base

    def _carry(self, row: Row, name: str) -> Tensor:
        tensor, before = row.tensors[name], self._reused.get(row)
        return (
            tensor if before and before.tensors.get(name) is tensor else super()._carry(row, name)
        )

    def _shared(self, row: Row) -> nn.Module:
        target = row.options["path"]
        replaced = id(row.live) in self._unclaimed and target in self._modules
        if replaced and id(self._modules[target]) not in self._existing:
            return self._modules[target]
        return super()._shared(row)

    def _adopt(self, module: nn.Module, row: Row, children: Mapping[str, nn.Module]) -> None:
        if row not in self._reused:
            super()._adopt(module, row, children)
        elif list(children.items()) != list(children_of(module).items()):
            require_free_names(module, row, children)
            slots = module._modules
            compiled = {id(unwrap(slot)): slot for slot in slots.values() if slot is not None}
            wanted: dict[str, nn.Module | None]
            wanted = {name: compiled.get(id(child), child) for name, child in children.items()}
            empty = {name: None for name in slots if slots[name] is None and name not in wanted}
            self._write(ChildSwap(module, wanted | empty))

    def _write(self, swap: Swap) -> None:
        if swap:
            self.writes.append(swap)


def _completed(row: Row, before: Row) -> Row:
    """The row, with what it leaves unsaid taken from the module that it stands for."""
    # Hooks stay with the module, and pruning's hook is no use without its attribute.
    staying = {
        key: before.options[key] for key in ("@hooks", "@attributes") if key in before.options
    }
    return replace(
        row,
        options={**staying, **row.options} if row.origin else {**_unsaid(before), **row.options},
        parms=before.parms if row.parms is None else row.parms,
        buffers=before.buffers if row.buffers is None else row.buffers,
        origin=before.origin,
    )


def _unsaid(row: Row) -> dict[str, Any]:
    """What a typed definition cannot be expected to repeat."""
    foreign = "." in row.module
    return {key: value for key, value in row.options.items() if foreign or key.startswith("@")}


def _same_module(row: Row, before: Row) -> bool:
    def facts(row: Row) -> dict[str, Any]:
        options = {k: v for k, v in row.options.items() if k not in ("@training", "@hooks")}
        return options | {f"@tensor {name}": tensor for name, tensor in row.tensors.items()}

    new, old = facts(row), facts(before)
    return not row.args and new.keys() == old.keys() and all(same(new[k], old[k]) for k in new)


def _unless_same(wanted: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """`wanted`, in the current order and with the current objects wherever they are equal."""
    kept = {k: v if same(v, wanted[k]) else wanted[k] for k, v in current.items() if k in wanted}
    return kept | {key: value for key, value in wanted.items() if key not in kept}
