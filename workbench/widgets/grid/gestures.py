"""Turns what the user does in the grid into the Workbench's verbs.

The grid names rows by key, which stays good while earlier gestures are still on their way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.catalog.registry import kind_named
from workbench.editing.widths.size_constraints import Fix, find_fix
from workbench.errors import TableError, blame
from workbench.rows import edits
from workbench.rows.frame import parse_depth
from workbench.rows.options import format_options
from workbench.rows.row import Row, find, is_within, join, parent_path, walk
from workbench.rows.sheet import parse_clipboard
from workbench.session.session import Session
from workbench.widgets.grid.cells import Cells, carried, split_module, type_module, type_options
from workbench.widgets.grid.records import has_parameters

if TYPE_CHECKING:
    from workbench.api.workbench import Workbench

_GONE = "That row is not in the model."


class Gestures:
    """Each gesture is one undo step, and returns the keys of the rows to select afterwards."""

    def __init__(self, bench: "Workbench", session: Session) -> None:
        self._bench = bench
        self._session = session
        self._copied: tuple[list[str], list[Row]] = ([], [])

    def perform(self, name: str, arguments: Mapping[str, Any], paths: Sequence[str]) -> list[str]:
        """`paths` are where the rows that it names were when the grid was last drawn."""
        gestures: dict[str, Callable[..., list[str]]] = {
            "edit": self._edit,
            "set": self._set,
            "fix": self._fix,
            "freeze": lambda keys: self._on_weights(self._bench.freeze, keys),
            "unfreeze": lambda keys: self._on_weights(self._bench.unfreeze, keys),
            "init": lambda keys, scheme: self._on_weights(self._bench.init, keys, scheme),
            "remove": self._remove,
            "duplicate": self._duplicate,
            "wrap": self._wrap,
            "move": self._move,
            "shift": self._shift,
            "indent": self._indent,
            "outdent": self._outdent,
            "copy": self._copy,
            "paste": self._paste,
        }
        moves_rows = arguments.get("place") or "depth" in arguments.get("cells", ())
        if name in ("edit", "set") and not moves_rows:
            self._session.edit_near(paths, None, lambda: gestures[name](**arguments))
            return []
        with self._session.one_step():
            return gestures[name](**arguments)

    def suggested_options(self, key: str, cells: Cells) -> str:
        """The text to start from when a newly typed module turns out to need options."""
        module, inline = split_module(cells.get("module", ""))
        kind = kind_named(module)
        if inline is not None or kind is None:
            return inline or ""
        return format_options(carried(self._row(key), module) if self._exists(key) else {})

    def _edit(
        self,
        key: str,
        cells: Cells,
        place: Cells | None = None,
        others: Sequence[str] = (),
        follow: bool = True,
    ) -> list[str]:
        """With a `place`, a row that is not there yet is added.

        The `others` take the module and the options too.
        """
        if place and not self._exists(key):
            module, inline = split_module(cells.get("module", ""))
            added = self._insert(
                place["where"], place["anchor"], module, cells.get("options", inline)
            )
            self._session.keys.give(self._row(added), key)
            cells = {column: cells[column] for column in ("name", "depth") if column in cells}
        path, rows = self._path(key), self._rows([key, *others])
        if "module" in cells:
            type_module(self._bench, rows, cells, follow)
            # The same, unless the old module lives on in a shared row.
            key = self._session.row_keys().get(path, key)
        elif "options" in cells:
            type_options(self._bench, list(rows), (path, rows[path]), cells["options"], follow)
        if "name" in cells:
            self._bench.rename(path, cells["name"])
        if "depth" in cells:
            levels = parse_depth(cells["depth"]) - (path.count(".") + 1 if path else 0)
            with blame(path, "depth"):
                for _ in range(abs(levels)):
                    (self._indent if levels > 0 else self._outdent)([key])
        return []  # A click on another row commits an edit too, and that row stays selected.

    def _set(self, keys: list[str], options: Mapping[str, Any], follow: bool) -> list[str]:
        self._bench.set(list(self._rows(keys)), follow=follow, **options)
        return []

    def _fix(self) -> list[str]:
        """Mend the mismatch, and those after it between the same sizes: a norm, the next layer."""
        fix = find_fix(self._session.trace())
        if fix is None:
            raise TableError("There is no mismatch that one size would mend.")
        sizes, made = (fix.old, fix.new), set[Fix]()
        while fix and (fix.old, fix.new) == sizes and fix not in made:
            change: dict[str, Any] = {fix.option: fix.new}
            try:
                self._bench.set(fix.path, **change)
            except TableError:
                if not made:
                    raise
                break  # That row is marked next, and its own fix says why it cannot be made.
            made.add(fix)
            fix = find_fix(self._session.trace())
        return []

    def _on_weights(self, verb: Callable[..., object], keys: list[str], *more: str) -> list[str]:
        """A range of rows takes in some without weights, which are no reason to refuse."""
        rows = self._rows(self._tops(keys))
        weighty = [path for path, row in rows.items() if has_parameters(row)]
        verb(weighty or list(rows), *more)
        return []

    def _remove(self, keys: list[str]) -> list[str]:
        tops = self._tops(keys)
        order = list(self._session.row_keys().values())
        # Backwards, because the key of a shared row counts the appearances before it.
        for key in reversed(tops):
            self._bench.remove(self._path(key))
        left = list(self._session.row_keys().values())
        return [left[min(order.index(tops[0]), len(left) - 1)]]

    def _duplicate(self, keys: list[str]) -> list[str]:
        tops = self._tops(keys)
        return self._insert_all("after", tops[-1], [self._row(key) for key in tops])

    def _wrap(self, keys: list[str]) -> list[str]:
        first, *others = self._tops(keys)
        self._bench.wrap(self._path(first))
        wrapper = self._key(parent_path(self._path(first)))
        return [first, *self._move(others, "into", wrapper)] if others else [first]

    def _move(self, keys: list[str], where: str, anchor: str) -> list[str]:
        tops = self._tops(keys)
        for key in reversed(tops) if where == "after" else tops:
            if key != anchor or where == "into":
                self._bench.move(self._path(key), **{where: self._path(anchor)})
        return tops

    def _shift(self, keys: list[str], by: int) -> list[str]:
        tops = self._tops(keys)
        neighbour = self._sibling(tops[0] if by < 0 else tops[-1], by)
        if neighbour is None:
            return keys
        return self._move(tops, "before" if by < 0 else "after", self._key(neighbour))

    def _indent(self, keys: list[str]) -> list[str]:
        for key in self._tops(keys):
            above = self._sibling(key, -1)
            if above is None:
                cause = "There is no row above it at the same depth to go into."
                raise TableError(cause, row=self._path(key))
            self._bench.move(self._path(key), into=above)
        return keys

    def _outdent(self, keys: list[str]) -> list[str]:
        for key in reversed(self._tops(keys)):
            path = self._path(key)
            if "." not in path:
                raise TableError("Only the root can have depth 0.", row=path)
            self._bench.move(path, after=parent_path(path))
        return keys

    def _copy(self, keys: list[str], text: str) -> list[str]:
        self._copied = text.split(), [self._row(key) for key in self._tops(keys)]
        return []

    def _paste(self, where: str, anchor: str, text: str, onto_root: bool) -> list[str]:
        depth, rows = parse_clipboard(text)
        if onto_root and depth == 0 and len(rows) == 1:
            self._bench._assign(rows[0], "Applied the pasted table.")
            return [self._key("")]
        # Text has no room for weights or a foreign row's attributes; rows copied here keep both.
        if text.split() == self._copied[0]:
            rows = self._copied[1]
        return self._insert_all(where, anchor, rows)

    def _insert_all(self, where: str, anchor: str, rows: list[Row]) -> list[str]:
        keys = []
        for row in rows:
            anchor, where = self._insert(where, anchor, row), "after"
            keys.append(anchor)
        return keys

    def _insert(
        self, where: str, anchor: str, module: str | Row, options: str | None = None
    ) -> str:
        target: dict[str, Any] = {where: self._path(anchor)}
        place = edits.place(self._session.rows(), **target)
        self._bench.insert(module, options, **target)
        added = find(self._session.rows(), place.parent).children[place.position]
        return self._key(join(place.parent, added.name))

    def _sibling(self, key: str, offset: int) -> str | None:
        rows = self._session.rows()
        place = edits.place_of(rows, self._path(key), "It cannot be moved.")
        siblings = find(rows, place.parent).children
        position = place.position + offset
        return (
            join(place.parent, siblings[position].name) if 0 <= position < len(siblings) else None
        )

    def _tops(self, keys: list[str]) -> list[str]:
        """The keys in table order, without those whose ancestor is among them."""
        chosen = set(keys)

        def tops() -> Iterator[str]:
            last = None
            for path, key in self._session.row_keys().items():
                if key in chosen and (last is None or not is_within(path, last)):
                    last = path
                    yield key

        if found := list(tops()):
            return found
        raise TableError(_GONE if keys else "Select a row first.")

    def _exists(self, key: str) -> bool:
        return key in self._session.row_keys().values()

    def _path(self, key: str) -> str:
        for path, known in self._session.row_keys().items():
            if known == key:
                return path
        raise TableError(_GONE)

    def _key(self, path: str) -> str:
        return self._session.row_keys()[path]

    def _row(self, key: str) -> Row:
        return find(self._session.rows(), self._path(key))

    def _rows(self, keys: Sequence[str]) -> dict[str, Row]:
        """By path, in table order."""
        root, chosen = self._session.rows(), set(keys)
        known = self._session.keys.of(root)
        return {path: row for path, _, row in walk(root) if known[path] in chosen}
