"""Which cells the last edit changed, found by comparing what the grid showed with what it shows."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from torch.nn.parameter import is_lazy

from workbench.rows.row import Row, ancestors

Record = Mapping[str, Any]

_TYPED = ("depth", "module", "name", "options")
_TENSORS = ("parms", "buffers")


class Changes:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._versions: dict[tuple[str, str], list[tuple[int, int]]] = {}
        self._cells: dict[str, list[str]] = {}
        self._above: set[str] = set()

    def update(
        self,
        rows: Sequence[Row],
        records: Sequence[Record],
        *,
        is_edit: bool,
        is_whole: bool = True,
    ) -> bool:
        """Returns whether any cell differs. The marks stay until one does, or an edit comes."""
        new, versions = {record["key"]: record for record in records}, _versions(rows, records)
        old, before = self._records, self._versions
        if is_whole:
            self._records, self._versions = new, versions
        else:
            self._records, self._versions = old | new, before | versions
        if not old:
            return False
        cells = {key: set(_differing(old.get(key), record)) for key, record in new.items()}
        for key in _moved(list(old), list(new)) if is_whole else ():
            cells[key].add("module")
        # New values show in no cell's text. Training writes them too, and is no edit.
        for (key, column), version in versions.items() if is_edit else ():
            if version != before.get((key, column), []):
                cells[key].add(column)
        changed = {key: sorted(columns) for key, columns in cells.items() if columns}
        gone = old.keys() - cells.keys() if is_whole else set()
        if is_edit or changed or gone:
            self._cells = changed
            self._above = _ancestors(self._records, set(changed)) | _ancestors(old, gone)
        return bool(changed or gone)

    @property
    def marked(self) -> set[str]:
        return self._above | self._cells.keys()

    def marks(self, key: str) -> Record:
        return {"changed": self._cells.get(key, []), "changedInside": key in self._above}


def _differing(old: Record | None, new: Record) -> Iterator[str]:
    if old is None:
        yield from (column for column in _TYPED if new[column] != "")
        return
    yield from (column for column in _TYPED if old[column] != new[column])
    # Their hints name the row's own tensors, where their text may be a total of those below.
    yield from (column for column in _TENSORS if old[column]["hint"] != new[column]["hint"])
    for column in ("input", "output"):
        pair = old[column], new[column]
        are_shapes = not any(cell.get("absent") or cell.get("alarm") for cell in pair)
        if are_shapes and old[column]["text"] != new[column]["text"]:
            yield column


def _moved(old: list[str], new: list[str]) -> set[str]:
    if old == new:
        return set()
    blocks = SequenceMatcher(a=old, b=new, autojunk=False).get_matching_blocks()
    return set(new).difference(*(new[start : start + size] for _, start, size in blocks))


def _ancestors(records: Mapping[str, Record], keys: set[str]) -> set[str]:
    paths = {above for key in keys for above in ancestors(records[key]["path"])}
    return {key for key, record in records.items() if record["path"] in paths} if paths else set()


def _versions(
    rows: Sequence[Row], records: Sequence[Record]
) -> dict[tuple[str, str], list[tuple[int, int]]]:
    return {
        (record["key"], column): [
            (id(tensor), 0 if tensor.is_inference() else tensor._version)
            for tensor in (tensors or {}).values()
            if not is_lazy(tensor)
        ]
        for row, record in zip(rows, records, strict=True)
        for column, tensors in zip(_TENSORS, (row.parms, row.buffers), strict=True)
    }
