"""Reads the parameters, their gradients, and what the optimiser does to them.

An update is the difference from a copy taken just before it. Where the update is evenly spread, a
sample of the weight stands in for the copy.
"""

from collections.abc import Callable, Container, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from workbench.model.distributed import local_shard
from workbench.monitoring.guard import Guard
from workbench.monitoring.readings import (
    WEIGHT_SAMPLE_SIZE,
    Reading,
    copy_values,
    estimate_change,
    read,
    read_change,
    try_read,
)
from workbench.monitoring.step_readings import StepReadings
from workbench.monitoring.stepping import parameter_ids

# The copies of one step take no more memory than this. Embeddings beyond it go to the host.
MAX_COPIED_BYTES = 2**28
# A sample of values with this kurtosis gives their norm to within about 10%. A normal's is 3.
_MAX_KURTOSIS = 80


class WeightRecorder:
    """The parameters of one recorded step, from just before the optimiser's update to after it.

    `embeddings` has the paths of those that are looked up by row.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        embeddings: Container[str],
        optimizer: Optimizer | None,
        collected: StepReadings,
        guard: Guard,
    ) -> None:
        self.collected = collected
        # The trainable parameters that the optimiser lacks.
        self.not_optimised: list[str] = []
        # By path, what reads a trainable parameter's update once it has been made.
        self._updates: dict[str, Callable[[], Reading]] = {}
        self._embeddings, self._spare_bytes = embeddings, MAX_COPIED_BYTES
        held = parameter_ids(optimizer) if optimizer else set()
        readings = collected.readings
        for path, parameter in parameters.items():
            values = local_shard(parameter)
            if (weight := try_read(values, WEIGHT_SAMPLE_SIZE)) is None:
                if is_lazy(parameter) or parameter.is_meta:
                    readings[path, 0, "weight"] = None
                    guard.note(f"{path} is uninitialised, so it has no figures.", warn=False)
                elif values.numel():
                    guard.note(f"Weights that are a {type(values).__name__} are left out.")
                continue
            readings[path, 0, "weight"], grad = weight, parameter.grad
            if grad is not None and (gradient := try_read(local_shard(grad))):
                readings[path, 0, "weight_gradient"] = gradient
            if not (optimizer and parameter.requires_grad and values.layout is torch.strided):
                continue
            exact = None
            if id(parameter) not in held:
                self.not_optimised.append(path)
            elif len(weight.sample) < weight.size:
                exact = self._exact_update(path, parameter, values, optimizer)
            self._updates[path] = exact or partial(estimate_change, values, weight)

    @np.errstate(all="ignore")
    def read_updates(self) -> None:
        for path, read_update in self._updates.items():
            self.collected.readings[path, 0, "update"] = read_update()

    def _exact_update(
        self, path: str, parameter: Tensor, values: Tensor, optimizer: Optimizer
    ) -> Callable[[], Reading] | None:
        """Copies what may move, or returns None if a sample will do."""
        gradient, grad = self.collected.readings.get((path, 0, "weight_gradient")), parameter.grad
        if gradient is None or grad is None:
            return None
        if grad.is_sparse:
            # Momentum moves the rows of earlier batches too.
            state = grad, *optimizer.state.get(parameter, {}).values()
            sparse = [t for t in state if isinstance(t, Tensor) and t.is_sparse]
            rows = torch.cat([t.coalesce().indices()[0] for t in sparse]).unique()
            return partial(_read_row_change, values, rows, values.detach()[rows])
        # Looking at a sample that is on a GPU would make the host wait.
        sample = gradient.sample if isinstance(gradient.sample, np.ndarray) else None
        # In half precision, rounding may leave all but a few weights as they were.
        if sample is not None and values.element_size() >= 4 and _is_evenly_spread(gradient):
            return None
        if fits := values.nbytes <= self._spare_bytes:
            self._spare_bytes -= values.nbytes
        elif not (path in self._embeddings or (sample is not None and np.mean(sample == 0) > 0.9)):
            return None
        return partial(read_change, values, copy_values(values, to_host=not fits))


def _read_row_change(values: Tensor, rows: Tensor, before: Tensor) -> Reading:
    change = values.detach()[rows] - before
    return read(
        torch.sparse_coo_tensor(
            rows[None], change, values.shape, device=values.device, check_invariants=False
        )
    )


def _is_evenly_spread(gradient: Reading) -> bool:
    """Whether a gradient's sample gives its exact norm well, and so will the update's."""
    assert gradient.sums is not None
    wide = np.asarray(gradient.sample, np.float64)
    squares, total, count = wide * wide, float(np.vdot(wide, wide)), len(wide)
    exact = gradient.sums[2] * count / gradient.size
    is_typical = 0.7 * exact < total < 1.4 * exact
    return bool(is_typical and count * np.vdot(squares, squares) < _MAX_KURTOSIS * total * total)
