"""A model file's rows as text, which need not be a model yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor, nn

from workbench.api.files import WITH_WEIGHTS
from workbench.engine.build import Builder, prepare
from workbench.engine.devices import Placement
from workbench.engine.read import read
from workbench.engine.trust import Trust
from workbench.files import definition, onnx, state
from workbench.rows.frame import DEFINITION, flat_rows, tree
from workbench.rows.row import Row, walk


class TextRow(NamedTuple):
    depth: str
    module: str
    name: str = ""
    options: str = ""
    # The path under which the file has this row's weights.
    source: str | None = None


class Built(NamedTuple):
    model: nn.Module
    # By path, where the file has each row's weights.
    sources: dict[str, str | None]
    # The tensors that are not as the file has them.
    altered: list[str]


@dataclass(frozen=True)
class Stored:
    """What a file holds."""

    lines: list[TextRow]
    # The user's own columns in a definition, which a model has no place for.
    other_columns: list[str] = field(default_factory=list)
    # A state's rows by path, with their tensors, and all its tensors by key.
    rows: Mapping[str, Row] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> Self:
        if file.suffix.lower() in WITH_WEIGHTS:
            is_onnx = file.suffix.lower() == onnx.SUFFIX
            root, tensors = (read(onnx.read(file)), {}) if is_onnx else state.read(file)
            lines = [
                TextRow(str(depth), row.module, row.name, definition.option_text(row), path)
                for path, depth, row in walk(root)
            ]
            return cls(lines, [], {path: row for path, _, row in walk(root)}, tensors)
        found = definition.records(file, file.suffix.lower()) if file.stat().st_size else []
        lines = [TextRow(*(cells.get(name, "") for name in DEFINITION)) for _, cells in found]
        others = {name for _, cells in found for name, cell in cells.items() if name and cell}
        lines = [line for line in lines if any(line)] or [TextRow("0", "sequential")]
        return cls(lines, sorted(others - {*DEFINITION, "path", "parms", "buffers"}))

    def build(self, lines: Sequence[TextRow], trust: Trust, home: Placement) -> Built:
        """An error's row is a path, or a position among the lines."""
        flat = flat_rows((at, line._asdict()) for at, line in enumerate(lines))
        for at, placed in enumerate(flat):
            line = lines[placed.place]
            if line.source is not None and (saved := self.rows.get(line.source)):
                row = replace(placed.row, name=line.name, parms=saved.parms, buffers=saved.buffers)
                flat[at] = placed._replace(row=row)
        root = tree(flat)
        rows, decoder = prepare(root, trust, self.tensors)
        is_strict = not self.rows or list(lines) == self.lines
        builder = Builder(decoder, home, strict=is_strict, copy=False)
        model = builder.build(rows)
        pairs = zip(walk(root), flat, strict=True)
        sources = {path: lines[placed.place].source for (path, _, _), placed in pairs}
        return Built(model, sources, [*builder.resized, *builder.fresh] if self.rows else [])
