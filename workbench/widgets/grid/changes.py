"""Finds the cells that the last edit changed, by comparing the grid's rows before and after."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Final

from torch.nn.parameter import is_lazy

from workbench._torch import version_of
from workbench.rows.row import Row, ancestors
from workbench.widgets.protocol.grid import RowDetails, RowRecord

# By a row's key and a column of tensors: each tensor's identity and its count of in-place writes.
_Versions = dict[tuple[str, str], list[tuple[int, int]]]

_TEXT_COLUMNS: Final = ("depth", "module", "name", "options")
# A name is left out, since that of an unnamed row changes with its position.
_DEFINING: Final = frozenset({"depth", "module", "options"})
_TENSOR_COLUMNS: Final = ("parms", "buffers")
_SHAPE_COLUMNS: Final = ("input", "output")


class Changes:
    """Remembers which cells to highlight as changed, and which rows have a change below them."""

    def __init__(self) -> None:
        self._records: dict[str, RowRecord] = {}
        self._versions: _Versions = {}
        self._columns: dict[str, list[str]] = {}
        self._ancestors: set[str] = set()
        # The keys of the rows that the last update redefined or removed, and of those above them.
        self.edited: set[str] = set()

    def update(
        self,
        rows: Sequence[Row],
        records: Sequence[RowRecord],
        *,
        is_edit: bool,
        is_whole: bool = True,
    ) -> bool:
        """Takes the new rows, which are all rows if `is_whole`. Returns whether any cell differs.

        The old highlights stay until a cell differs or another edit is made.
        """
        new, versions = {record["key"]: record for record in records}, _versions(rows, records)
        old, old_versions = self._records, self._versions
        if is_whole:
            self._records, self._versions = new, versions
        else:
            self._records, self._versions = old | new, old_versions | versions
        self.edited = set()
        if not old:
            return False
        columns = {key: set(_changed_columns(old.get(key), record)) for key, record in new.items()}
        for key in _moved(list(old), list(new)) if is_whole else ():
            columns[key].add("module")
        # New weights change no cell's text. Training writes weights too, so only edits count.
        for (key, column), version in versions.items() if is_edit else ():
            if version != old_versions.get((key, column), []):
                columns[key].add(column)
        changed = {key: sorted(names) for key, names in columns.items() if names}
        removed = old.keys() - new.keys() if is_whole else set()
        if is_edit or changed or removed:
            self._columns = changed
            self._ancestors = _ancestors(self._records, set(changed)) | _ancestors(old, removed)
        redefined = {key for key, names in changed.items() if _DEFINING.intersection(names)}
        if redefined or removed:
            self.edited = redefined | removed | self._ancestors
        return bool(changed or removed)

    @property
    def marked(self) -> set[str]:
        """The keys of all rows that have a highlight."""
        return self._ancestors | self._columns.keys()

    def marks(self, key: str) -> RowDetails:
        return {"changed": self._columns.get(key, []), "changedInside": key in self._ancestors}


def _changed_columns(old: RowRecord | None, new: RowRecord) -> Iterator[str]:
    for column in _TEXT_COLUMNS:
        if new[column] != (old[column] if old else ""):
            yield column
    if old is None:
        return
    for tensors in _TENSOR_COLUMNS:
        # The hint lists the row's own tensors, while the text may include those of its children.
        if old[tensors]["hint"] != new[tensors]["hint"]:
            yield tensors
    for side in _SHAPE_COLUMNS:
        before, after = old[side], new[side]
        are_shapes = not any(cell.get("absent") or cell.get("alarm") for cell in (before, after))
        if are_shapes and before["text"] != after["text"]:
            yield side


def _moved(old: list[str], new: list[str]) -> set[str]:
    """The keys that are new or have changed their place among the others."""
    if old == new:
        return set()
    blocks = SequenceMatcher(a=old, b=new, autojunk=False).get_matching_blocks()
    return set(new).difference(*(new[start : start + size] for _, start, size in blocks))


def _ancestors(records: Mapping[str, RowRecord], keys: set[str]) -> set[str]:
    paths = {above for key in keys for above in ancestors(records[key]["path"])}
    return {key for key, record in records.items() if record["path"] in paths} if paths else set()


def _versions(rows: Sequence[Row], records: Sequence[RowRecord]) -> _Versions:
    return {
        (record["key"], column): [
            (id(tensor), version_of(tensor))
            for tensor in (tensors or {}).values()
            if not is_lazy(tensor)
        ]
        for row, record in zip(rows, records, strict=True)
        for column, tensors in zip(_TENSOR_COLUMNS, (row.parms, row.buffers), strict=True)
    }
