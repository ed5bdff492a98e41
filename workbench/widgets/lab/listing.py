"""A grid of rows that are not a live model, such as the tensors of a checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from workbench.errors import TableError
from workbench.rows.options import format_shape
from workbench.rows.row import ancestors
from workbench.widgets import ui
from workbench.widgets.grid.columns import COLUMNS
from workbench.widgets.grid.records import format_count
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.grid.widget import Grid
from workbench.widgets.protocol.grid import Cell, GridMessage, RefusalInfo, RowRecord
from workbench.widgets.views import close_all


class Listing:
    """A grid with some of the columns, by their titles. Only a subclass performs gestures."""

    def __init__(self, headers: Mapping[str, str], *, editable: bool) -> None:
        columns = [{**c, "title": headers[c["id"]]} for c in COLUMNS if c["id"] in headers]
        self.grid = Grid(columns=columns, editable=editable).add_class("wb-grid-area")
        self._selected: list[str] = []
        self._message = ui.Label().add_class("wb-alarm")
        self.widget = ui.VBox([self.grid, self._message]).add_class("wb-listing")
        self.grid.on_message(self._from_grid)

    def close(self) -> None:
        close_all(self.widget)

    @staticmethod
    def record(key: str, path: str, depth: int, module: str, name: str, options: str) -> RowRecord:
        return {
            "depth": depth,
            "module": module,
            "label": module,
            "name": name,
            "options": options,
            "key": key,
            "path": path,
            "optionNames": [],
            "container": depth == 0,
            "foreign": False,
        }

    def select(self, key: str) -> None:
        self._selected = [key]
        self.grid.post({"type": "select", "keys": self._selected, "source": None})

    def perform(self, name: str, arguments: Mapping[str, Any]) -> None:
        raise TableError("This file is only shown, since it has no table.")

    def _from_grid(self, message: GridMessage) -> None:
        if message["type"] == "hello":
            self.grid.resend()
            self.grid.post({"type": "select", "keys": self._selected, "source": None})
        elif message["type"] == "select":
            self._selected = message["keys"]
            self.grid.post({"type": "select", "keys": self._selected, "source": message["view"]})
        elif message["type"] == "gesture" or message["type"] == "ask":
            refusal: RefusalInfo | None = None
            try:
                if message["type"] == "ask":
                    raise TableError("It is not open as a model, so it has no Python source.")
                if message["name"] != "copy":
                    self.perform(message["name"], message["arguments"])
            except Exception as error:
                refusal = {"message": Refusal.of(error).error.cause, "column": None}
            self._message.value = refusal["message"] if refusal else ""
            self.grid.post({"type": "reply", "id": message["id"], "keys": [], "refusal": refusal})


def tensor_tree(title: str, tensors: Mapping[str, tuple[list[int], str]]) -> Listing:
    """Tensors by the parts of their names. Each has its shape and its dtype."""
    totals: Counter[str] = Counter({"": 0})
    for name, (shape, _) in tensors.items():
        totals.update(dict.fromkeys((f".{name}", *ancestors(f".{name}")), prod(shape)))
    headers = {"module": "tensor", "options": "shape and dtype", "parms": "values"}
    listing = Listing(headers, editable=False)
    records: list[RowRecord] = []
    for path in sorted(totals, key=_natural):
        found = tensors.get(path[1:]) if path else None
        about = f"{format_shape(found[0])}  {found[1]}" if found else ""
        label = path.rpartition(".")[2] if path else title
        size: Cell = {
            "text": format_count(totals[path]),
            "hint": f"{totals[path]:,}",
            "total": not found,
            "value": totals[path],
        }
        record = listing.record(f"t{len(records)}", path[1:], path.count("."), label, "", about)
        records.append({**record, "parms": size})
    listing.grid.show(records)
    return listing


def _natural(path: str) -> list[tuple[str, str]]:
    """Layer 10 comes after layer 9."""
    return [(re.sub(r"\d+", lambda n: n[0].zfill(20), part), part) for part in path.split(".")]
