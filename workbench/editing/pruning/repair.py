"""Improves a narrowing with data, and checks on held-out batches that it is an improvement."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.analysis.drift import Drift, drift
from workbench.editing.pruning.calibration import Calibration
from workbench.editing.pruning.layers import Reader, find_layers
from workbench.editing.pruning.outputs import CalibrationBatch, DrawBatches, Outputs, distance
from workbench.editing.pruning.passes import Values, frozen_copy
from workbench.editing.pruning.ranking import rank_units
from workbench.editing.pruning.refit import Refitter
from workbench.editing.report import Report
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.trial import WidthEdit
from workbench.editing.widths.units import Scores
from workbench.errors import TableError
from workbench.execution.run import run
from workbench.model.writes import CopyValues, Write, perform, tentatively
from workbench.rows.row import join

BY_WEIGHTS = "The units were chosen by their weights, and nothing was refitted"


class Ranking(NamedTuple):
    """What the data says of the units along some axes. Without a calibration, `note` says why."""

    calibration: Calibration | None = None
    errors: Mapping[Axis, Scores] = {}
    note: str = ""


class Refit(CopyValues):
    """Gives a tensor its refitted values. Whatever training has added since stays when undone.

    It computes on the host, so that taking it back needs none of a GPU's memory.
    """

    def __init__(self, store: dict[str, Any], name: str, values: Tensor) -> None:
        super().__init__(store[name], values.cpu())
        self._store, self._name = store, name
        self._left = self.tensor.detach().to("cpu", copy=True)
        # If the tensor had been trained at the last call, what that left and what it found.
        self._trained: tuple[Tensor, ...] = ()

    def __call__(self) -> None:
        self.tensor = self._store[self._name]  # Moving a model replaces its buffers.
        now = self.tensor.detach().cpu()
        left, values = self._left.to(now), self._values.to(now)
        new = torch.where(is_untrained := now == left, values, now + (values - left))
        if self._trained:  # Subtracting what was added would round, so that a redo was not exact.
            last_left, last_found = (each.to(now) for each in self._trained)
            new = torch.where(now == last_left, last_found, new)
        self._trained = () if is_untrained.all() else (new, now.clone())
        self.tensor.detach().copy_(new)
        self._left, self._values = self._values, self._left

    def held(self) -> list[Tensor]:
        return [self._left, self._values, *self._trained]


def has_readers(edit: WidthEdit) -> bool:
    """Whether the edit narrows the input of a layer that data could be used for."""
    if edit.transfer.grows or edit.transfer.choice.scrambled or edit.graph.traces[0].failure:
        return False
    return any(isinstance(layer, Reader) for layer in find_layers(edit.graph, edit.sizes))


def rank(model: nn.Module, edit: WidthEdit, draw: DrawBatches) -> Ranking:
    """Calibrate the model, as it is before the edit, for the axes that the edit narrows."""
    layers = find_layers(edit.graph, edit.sizes)
    try:
        calibration = Calibration(model, layers, draw, edit.graph.traces[0])
    except TableError as error:
        return Ranking(note=f"{BY_WEIGHTS}, as the data could not be used. {error}")
    if not calibration.statistics:
        return Ranking(note=f"{BY_WEIGHTS}, as too little of the data reaches them.")
    return Ranking(calibration, rank_units(edit.transfer.units, calibration.statistics))


@contextmanager
def taken_back(undo: Sequence[Write]) -> Iterator[None]:
    with tentatively():
        perform(undo)
        yield


def repair(
    model: nn.Module, edit: WidthEdit, undo: Sequence[Write], ranking: Ranking
) -> tuple[list[Write], Report]:
    """Choose the units of an edit anew. Returns the writes that then refit the narrowed model."""
    if (calibration := ranking.calibration) is None:
        return [], Report("", notes=(ranking.note,) if ranking.note else ())
    original = partial(taken_back, undo)
    batches = calibration.held_out or [batch for batch, _ in calibration.batches[:2]]
    with original():
        check = _Check(model, edit, batches)
    by_weights = check.of({})
    edit.transfer.choose_again(ranking.errors)
    refitter = Refitter(edit, calibration)
    best = check.of(refitter.separately())
    if len(refitter.layers) > 1:
        corrected = check.of(refitter.in_sequence(model, original, best.values))
        best = best if best.distance < corrected.distance else corrected
    if by_weights.distance < best.distance:
        edit.transfer.choose_again({})
        return [], Report("", notes=(f"{BY_WEIGHTS}, as that did better on the data.",))
    writes, paths = _writes(edit, best.values)
    note = f"The units were chosen by their activations on {calibration.samples:,} samples"
    note += ", and the layers that read them were refitted by least squares." if writes else "."
    if best.drift and by_weights.drift:
        count = sum(batch.size for batch in batches)
        where = f"{count} other samples" if calibration.held_out else f"{count} of those"
        note += f" Drift on {where}: the outputs {best.drift.movement}"
        note += f" ({100 * by_weights.drift.relative:.3g}% without data)."
    return writes, Report("", refitted=tuple(paths), notes=(note,))


class _Result(NamedTuple):
    """How close the narrowed model comes to the old one with these values."""

    values: Values
    distance: float = math.inf
    drift: Drift | None = None


class _Check:
    """Compares the model's outputs with those that it gave when this was made."""

    def __init__(self, model: nn.Module, edit: WidthEdit, batches: list[CalibrationBatch]) -> None:
        self._model, self._edit, self._batches = model, edit, batches
        self._old: list[Outputs] = []
        with suppress(TableError):
            self._old = self._outputs({})

    def of(self, values: Values) -> _Result:
        # Some outputs do not pair up, such as a detector's boxes.
        with suppress(TableError):
            new, overlaps = self._outputs(values), [*self._edit.transfer.overlaps().values()]
            tensors = ([t for each in side for t in each.tensors] for side in (self._old, new))
            moved = drift(next(tensors), next(tensors), overlaps)
            if not math.isnan(found := distance(self._old, new, overlaps)):
                return _Result(values, found, moved)
        return _Result(values)

    def _outputs(self, values: Values) -> list[Outputs]:
        found = []
        for batch in self._batches:
            with frozen_copy(self._model, batch.example, values) as sandbox:
                found.append(Outputs.of(run(sandbox, batch.example).output, batch).sample())
        return found


def _writes(edit: WidthEdit, values: Values) -> tuple[list[Write], list[str]]:
    """The writes of the values that differ, and their tensors' paths in the order of the table."""
    olds = {new: old for old, new in edit.transfer.tensors.items()}
    order = {path: at for at, path in enumerate(edit.graph.modules)}
    changed = [
        (edit.graph.holders[id(olds.get(tensor, tensor))][0], value)
        for tensor, value in values.items()
        if not torch.equal(tensor, value)
    ]
    changed.sort(key=lambda pair: order[pair[0].path])
    writes: list[Write] = [Refit(place.store, place.name, value) for place, value in changed]
    return writes, [join(place.path, place.name) for place, _ in changed]
