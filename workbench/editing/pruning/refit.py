"""Works out new weights with which the narrowed layers give their old outputs."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.editing.pruning.calibration import Calibration, RowSample
from workbench.editing.pruning.layers import Layer, Norm, Reader
from workbench.editing.pruning.outputs import CalibrationBatch
from workbench.editing.pruning.passes import Interceptor, LayerCall, Values, frozen_copy, load
from workbench.editing.pruning.regression import Fit, Moments
from workbench.editing.widths.trial import WidthEdit
from workbench.execution.run import run
from workbench.model import progress

# Inside this context, the model is as it was before the edit.
Original = Callable[[], AbstractContextManager[object]]


class _Step(NamedTuple):
    """One batch of the correction, with the sums and the values that all batches add to."""

    samples: Mapping[LayerCall, RowSample]
    targets: dict[LayerCall, Tensor]
    sums: Mapping[Layer, "Moments | _UnitMoments"]
    start: Values
    values: dict[Tensor, Tensor]
    is_solving: bool


class Refitter:
    """Refits the layers of a model that has been narrowed. It changes none of its tensors."""

    def __init__(self, edit: WidthEdit, calibration: Calibration) -> None:
        self._edit, self._calibration = edit, calibration
        self._statistics = calibration.statistics
        self.layers = [
            layer
            for layer in calibration.layers
            if layer.axis in edit.sizes
            if isinstance(layer, Norm) or (layer.is_free and layer in self._statistics)
        ]

    def separately(self) -> Values:
        """Fit each reader as if its kept inputs were unchanged. This needs no further pass."""
        values: dict[Tensor, Tensor] = {}
        with progress.task("Refitting", len(self.layers), unit="layer") as advance:
            for layer in self.layers:
                if isinstance(layer, Reader):
                    width, matrix = layer.columns_per_unit, self._old_matrix(layer)
                    offsets = torch.arange(width, device=matrix.device)
                    kept = (self._kept(layer)[:, None] * width + offsets).flatten()
                    fit = self._statistics[layer].moments.fit_dropped(matrix, kept)
                    values |= self._with_fit(layer, {}, fit)
                advance()
        return values

    def in_sequence(self, model: nn.Module, original: Original, start: Values) -> Values:
        """Correct `start` for the inputs that the layers get in the narrowed model.

        A layer is refitted in the middle of a pass, before it computes its output. So the layers
        after it see its new outputs, and no error is made up for twice.
        """
        batches, values = self._calibration.batches, dict(start)
        sums = {layer: self._new_sums(layer) for layer in self.layers}
        # Solving costs as much as a pass or more, so it is done only a few times.
        solving = {math.ceil(len(batches) * share) for share in (1e-9, 1 / 4, 1 / 2, 1)}
        with progress.task("Correcting", len(batches)) as advance:
            for number, (batch, samples) in enumerate(batches, 1):
                with original():
                    targets = self._old_outputs(model, batch, samples)
                step = _Step(samples, targets, sums, start, values, is_solving=number in solving)
                self._correct(model, batch, step)
                advance()
        return values

    def _old_outputs(
        self, model: nn.Module, batch: CalibrationBatch, samples: Mapping[LayerCall, RowSample]
    ) -> dict[LayerCall, Tensor]:
        """What the layers gave at the sampled rows and the kept units. A reader's has no bias."""
        found = {}

        def visit(call: LayerCall, given: Tensor, compute: Callable[[], Tensor]) -> Tensor:
            layer, output = call.layer, compute()
            rows = layer.inputs(given) if isinstance(layer, Reader) else layer.outputs(output)
            if (sample := samples.get(call)) and sample.total == len(rows):
                if isinstance(layer, Reader):
                    found[call] = rows[sample.rows].to(layer.dtype) @ self._old_matrix(layer).T
                else:
                    found[call] = rows[sample.rows][:, self._kept(layer)]
            return output

        with frozen_copy(model, batch.example) as sandbox:
            layers = {layer.weight: layer for layer in self.layers}
            run(sandbox, batch.example, observers=[Interceptor(sandbox, layers, visit)])
        return found

    def _correct(self, model: nn.Module, batch: CalibrationBatch, step: _Step) -> None:
        def visit(call: LayerCall, given: Tensor, compute: Callable[[], Tensor]) -> Tensor:
            layer, sums = call.layer, step.sums[call.layer]
            if isinstance(layer, Reader):
                rows = layer.inputs(given)
            else:
                load(sandbox, self._with_fit(layer, {}, None))
                rows = layer.outputs(compute())
            # The rows may be other ones now, as where a router picks tokens for an expert.
            if call in step.targets and (sample := step.samples[call]).total == len(rows):
                inputs, targets = rows[sample.rows], step.targets.pop(call)
                if isinstance(layer, Reader):
                    targets = targets - self._predicted(layer, inputs, step.start)
                if targets.isfinite().all() and inputs.isfinite().all():
                    sums.add(inputs, sample.weights, targets)
            if step.is_solving or isinstance(layer, Norm):
                step.values.update(fitted := self._with_fit(layer, step.start, sums.fit()))
                load(sandbox, fitted)
            return compute()

        with frozen_copy(model, batch.example, step.values) as sandbox:
            layers = {self._new(layer.weight): layer for layer in self.layers}
            run(sandbox, batch.example, observers=[Interceptor(sandbox, layers, visit)])

    def _new_sums(self, layer: Layer) -> "Moments | _UnitMoments":
        if isinstance(layer, Norm):
            return _UnitMoments(has_intercept=layer.bias is not None)
        like, columns = layer.matrix(self._new(layer.weight)), layer.columns_per_unit
        return Moments(len(self._kept(layer)) * columns, like, has_intercept=bool(layer.intercept))

    def _predicted(self, reader: Reader, inputs: Tensor, values: Values) -> Tensor:
        """The reader's output with these values, less its old bias."""
        weight = self._new(reader.weight)
        output = inputs.to(reader.dtype) @ reader.matrix(values.get(weight, weight)).T
        if reader.intercept and (bias := self._new(reader.intercept.tensor)) in values:
            output += reader.intercept.sign * (values[bias] - bias.detach())
        return output

    def _with_fit(self, layer: Layer, base: Values, fit: Fit | None) -> dict[Tensor, Tensor]:
        """The layer's tensors with their values in `base`, or else their own, and a fit on top."""
        if isinstance(layer, Norm):
            own = [layer.weight] + ([] if layer.bias is None else [layer.bias])
        else:
            own = [layer.weight] + ([layer.intercept.tensor] if layer.intercept else [])
        tensors = [*map(self._new, own)]
        weight, *biases = old = [base.get(tensor, tensor.detach()) for tensor in tensors]
        if fit is None:
            new = old
        elif isinstance(layer, Norm):
            new = [weight * fit.slopes, *(bias * fit.slopes + fit.intercept for bias in biases)]
        else:
            shift = fit.intercept * (layer.intercept.sign if layer.intercept else 0)
            new = [layer.as_weight(layer.matrix(weight) + fit.slopes, weight)]
            new += [bias + shift for bias in biases]
        return {tensor: value.to(tensor.dtype) for tensor, value in zip(tensors, new, strict=True)}

    def _new(self, tensor: Tensor) -> Tensor:
        return self._edit.transfer.tensors.get(tensor, tensor)

    def _kept(self, layer: Layer) -> Tensor:
        return torch.from_numpy(self._edit.transfer.choice.kept[layer.axis]).to(layer.weight.device)

    def _old_matrix(self, reader: Reader) -> Tensor:
        """The old weights for all of the inputs, and for the outputs that are kept."""
        graph, weight, dim = self._edit.graph, reader.weight.detach(), 1 - reader.dim
        kept = self._edit.transfer.choice.kept.get(graph.root(graph.axes_of(reader.weight)[dim]))
        if kept is not None:
            weight = weight.index_select(dim, torch.from_numpy(kept).to(weight.device))
        return reader.matrix(weight)


class _UnitMoments:
    """The sums for a line through each unit's own input and target."""

    def __init__(self, *, has_intercept: bool) -> None:
        self._has_intercept = has_intercept
        self._sums: Tensor | None = None

    def add(self, inputs: Tensor, weights: Tensor, targets: Tensor) -> None:
        x, y, self._device = inputs.cpu().double(), targets.cpu().double(), inputs.device
        sums = weights.cpu().double() @ torch.stack([torch.ones_like(x), x, y, x * x, x * y])
        self._sums = sums if self._sums is None else self._sums + sums

    def fit(self) -> Fit | None:
        if self._sums is None:
            return None
        x, y, xx, xy = self._sums[1:] / self._sums[0]
        x, y = x * self._has_intercept, y * self._has_intercept
        # A unit that hardly varies keeps its scale.
        prior = 1e-6 * xx + 1e-30
        slopes = (xy - x * y + prior) / (xx - x * x + prior)
        return Fit(*(part.float().to(self._device) for part in (slopes, y - slopes * x)))
