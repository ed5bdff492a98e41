"""Carries the cure of a shape mismatch on to the later rows that have the same one.

That is how the token-mixing layers of an MLP-Mixer follow a new image size or patch size: no pass
can show that they are tied, since it stops at the first of them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.editing.edits.draft import Draft
from workbench.editing.report import Report
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.editing.widths.size_constraints import size_fixes
from workbench.model.writes import CopyValues, perform
from workbench.rows import edits
from workbench.rows.options import format_shape
from workbench.rows.row import Row

Grid = tuple[int, ...]


def follow_mismatches(draft: Draft, old: int, new: int, weights: Mapping[str, Tensor]) -> None:
    """Change `old` to `new` wherever the pass fails for that, if the input dictates the new size.

    `weights` are the model's parameters from before the edit, by name.
    """
    graph = DependencyGraph(draft.trace())
    if new not in graph.shape(graph.pinned(), {}):
        return
    while fix := next((f for f in size_fixes(draft.trace()) if f[2:] == (old, new)), None):
        before, option = draft.rows(), {fix.option: new}
        rows = edits.change(before, {fix.path: partial(_with_options, option)})
        if not draft.set_rows(before, rows, "").writes:
            break
        draft.record([], Report("", followed={fix.path: option}))
    _resample_grids(draft, old, new, weights)


def _with_options(options: Mapping[str, Any], row: Row) -> Row:
    return replace(row, options={**row.options, **options})


def _resample_grids(draft: Draft, old: int, new: int, weights: Mapping[str, Tensor]) -> None:
    """Interpolate the weights of tokens that lie on a grid, which the first tokens do not cover."""
    graph = DependencyGraph(draft.trace())
    grids, writes, found = dict(_token_grids(graph, old, new)), [], None
    for path, layer in graph.modules.items() if grids else ():
        for name, tensor in layer.named_parameters(path, recurse=False):
            values, axes = weights.get(name, tensor).detach(), graph.axes_of(tensor)
            if not isinstance(layer, nn.Linear) or values.shape == tensor.shape or tensor.is_meta:
                continue
            for dim, axis in enumerate(map(graph.root, axes)):
                if axis in grids and values.shape[dim] == old:
                    found = before, after = grids[axis]
                    # A weight that reads tokens reads them as if they were resized back.
                    matrix = _resampling(after, before).T if dim else _resampling(before, after)
                    values = (values.movedim(dim, -1) @ matrix.to(values)).movedim(-1, dim)
            if values.shape == tensor.shape:
                writes.append(CopyValues(tensor, values))
    if found and writes:
        grid = " to ".join(map(format_shape, found))
        note = f"The weights that mix tokens were interpolated from a grid of {grid}."
        draft.record(perform(writes), Report("", notes=(note,)))


def _token_grids(
    graph: DependencyGraph, old: int, new: int
) -> Iterator[tuple[Axis, tuple[Grid, Grid]]]:
    """The axes that are an image's positions flattened, each with its old and its new grid."""
    positions = graph.pinned()
    for relation in graph.root_relations():
        is_grid = relation.is_product and len(relation.parts) == 2
        if is_grid and graph.sizes[relation.whole] == new and positions.issuperset(relation.parts):
            after = graph.shape(relation.parts, {})
            before = tuple(round(side * math.sqrt(old / new)) for side in after)
            if math.prod(before) == old:
                yield relation.whole, (before, after)


def _resampling(source: Grid, target: Grid) -> Tensor:
    """The matrix that resizes a flattened image, with a row for each position in `source`."""
    images = torch.eye(math.prod(source), device="cpu").view(-1, 1, *source)
    return F.interpolate(images, target, mode="bilinear", antialias=True).flatten(1)
