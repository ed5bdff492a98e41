"""Measures, on a bounded sample of the data, what the readers get and how much it matters."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.analysis.trace import Trace
from workbench.editing.pruning.layers import Layer, Norm, Reader
from workbench.editing.pruning.outputs import CalibrationBatch, DrawBatches, Outputs, random_signs
from workbench.editing.pruning.passes import Interceptor, LayerCall, frozen_copy
from workbench.editing.pruning.regression import Moments
from workbench.errors import TableError
from workbench.execution.run import backpropagate, run
from workbench.memory import require_memory
from workbench.model import progress

# A batch's activations take about so many bytes.
_BATCH_BYTES = 2**29
# Calibration ends once it has seen so many samples, and each reader has the rows that it wants.
_MIN_SAMPLES = 256
_ROWS_PER_COLUMN, _MIN_WANTED_ROWS = 16, 4096
# A reader with fewer rows than this counts as not measured.
_MIN_ROWS = 16
# Of so many batches, one is held out for checking the result, up to so many samples.
_HELD_OUT_EVERY, _MAX_HELD_OUT = 8, 64
_SKETCH_ROWS = 256


class RowSample(NamedTuple):
    """The rows that were used of one call's `total`, and their weights."""

    total: int
    rows: Tensor
    weights: Tensor


class ReaderStatistics:
    """A reader's input moments, and a count sketch of the gradients of its outputs.

    For a change `d` of the outputs, `|sketch @ d|²` estimates the model's squared error.
    """

    def __init__(self, reader: Reader) -> None:
        like = reader.weight.new_zeros((), dtype=reader.dtype)
        self.moments = Moments(reader.columns, like, has_intercept=bool(reader.intercept))
        self.sketch = like.new_zeros(_SKETCH_ROWS, reader.weight.numel() // reader.columns)

    def add(self, inputs: Tensor, weights: Tensor, gradients: Tensor, signs: Tensor) -> None:
        places = torch.arange(self.moments.rows, self.moments.rows + len(inputs)) % _SKETCH_ROWS
        signed = gradients.to(self.sketch) * signs.to(self.sketch)
        self.sketch.index_add_(0, places.to(signed.device), signed)
        self.moments.add(inputs, weights)


class Calibration:
    """The statistics of some layers of a model, and the batches that they come from."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], draw: DrawBatches, trace: Trace):
        """`trace` tells how much memory a sample takes."""
        self.layers = layers
        readers = [layer for layer in layers if isinstance(layer, Reader)]
        for device in {reader.weight.device for reader in readers}:
            sizes = [r.columns**2 * r.dtype.itemsize for r in readers if r.weight.device == device]
            require_memory(4 * sum(sizes), device, "Calibrating on the data needs")
        self._statistics = {reader: ReaderStatistics(reader) for reader in readers}
        self._generator = torch.Generator().manual_seed(0)
        batches, self.held_out = _hold_out(draw(model, _batch_size(trace)))
        # Each batch that was used, with the rows that were taken from its calls.
        self.batches: list[tuple[CalibrationBatch, dict[LayerCall, RowSample]]] = []
        with progress.task("Calibrating", len(batches)) as advance:
            for batch in batches:
                if not self._has_enough():
                    self.batches.append((batch, self._measure(model, batch)))
                advance()

    @property
    def samples(self) -> int:
        return sum(batch.size for batch, _ in self.batches)

    @property
    def statistics(self) -> dict[Reader, ReaderStatistics]:
        """Those of the readers that have seen enough rows to go by."""
        return {r: s for r, s in self._statistics.items() if s.moments.rows >= _MIN_ROWS}

    def _has_enough(self) -> bool:
        counts = ((reader, found.moments.rows) for reader, found in self._statistics.items())
        is_full = all(rows == 0 or rows >= _wanted_rows(reader) for reader, rows in counts)
        return is_full and self.samples >= _MIN_SAMPLES

    def _measure(self, model: nn.Module, batch: CalibrationBatch) -> dict[LayerCall, RowSample]:
        samples: dict[LayerCall, RowSample] = {}
        waiting: dict[LayerCall, tuple[Tensor, torch.Size]] = {}

        def add(call: LayerCall, gradient: Tensor) -> None:
            if sample := self._add(call.layer, waiting.pop(call)[0], gradient, batch.size):
                samples[call] = sample

        def visit(call: LayerCall, given: Tensor, compute: Callable[[], Tensor]) -> Tensor:
            output = compute()
            waiting[call] = given.detach().clone(), output.shape
            output.requires_grad_(torch.is_grad_enabled())
            if output.requires_grad:
                output.register_hook(partial(add, call))
            return output.clone()  # A later operation may write into it.

        with frozen_copy(model, batch.example) as sandbox, torch.enable_grad():
            observer = Interceptor(sandbox, {layer.weight: layer for layer in self.layers}, visit)
            output = run(sandbox, batch.example, autograd=True, observers=[observer]).output
            with suppress(TableError):
                backpropagate(Outputs.of(output, batch).probe(self._generator), sandbox)
        # Where no gradient arrives, all outputs count alike.
        for call, (given, shape) in list(waiting.items()):
            gradient = random_signs(shape, self._generator).to(given.device)
            if batch.positions is not None and shape[:-1] == batch.positions.shape:
                gradient *= batch.positions.to(given.device)[..., None]
            add(call, gradient)
        return samples

    def _add(self, layer: Layer, given: Tensor, gradient: Tensor, size: int) -> RowSample | None:
        """Add some of a call's rows. Those without a gradient, such as padding, are left out."""
        gradients = layer.outputs(gradient.detach())
        weights = gradients.norms().nan_to_num(0, 0)
        rows, most = weights.nonzero()[:, 0], math.ceil(_wanted_rows(layer) * size / _MIN_SAMPLES)
        total = len(rows)
        if total > most:
            chosen = torch.randperm(total, generator=self._generator, device="cpu")[:most]
            rows = rows[chosen.sort().values.to(rows.device)]
        if isinstance(layer, Reader):
            inputs = layer.inputs(given)[rows]
            is_finite = inputs.isfinite().all(1)
            if len(rows := rows[is_finite]):
                signs = random_signs((len(rows), 1), self._generator) * (total / len(rows)) ** 0.5
                statistics = self._statistics[layer]
                statistics.add(inputs[is_finite], weights[rows], gradients[rows], signs)
        return RowSample(len(gradients), rows, weights[rows]) if len(rows) else None


def _wanted_rows(layer: Layer) -> int:
    return max(0 if isinstance(layer, Norm) else _ROWS_PER_COLUMN * layer.columns, _MIN_WANTED_ROWS)


def _batch_size(trace: Trace) -> int:
    samples = next((value.shape[0] for value in trace.inputs if value.shape), 1)
    memory = sum(span.memory for span in trace.spans)
    return max(_BATCH_BYTES * samples // max(memory, 1), 1)


def _hold_out(
    batches: list[CalibrationBatch],
) -> tuple[list[CalibrationBatch], list[CalibrationBatch]]:
    """The batches to calibrate on, and those to check on."""
    count = (len(batches) + _HELD_OUT_EVERY // 2) // _HELD_OUT_EVERY
    count = min(count, math.ceil(_MAX_HELD_OUT / max(batches[0].size, 1)))
    return batches[count:], batches[:count]
