"""Follows the memory of one training step, and what autograd saves in it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from workbench import _torch
from workbench.analysis.profiling.allocations import Meter, storage_size, storages_of
from workbench.analysis.profiling.segments import Phase, Segmenter
from workbench.analysis.profiling.step import Step, outside_autocast
from workbench.errors import TableError, first_line
from workbench.execution.operations import Operation
from workbench.execution.reachable import Reachable
from workbench.execution.snapshot import stored_tensors
from workbench.memory import without_garbage_collection
from workbench.model.nested import tensors_in

PARTS = ("weights", "optimizer", "gradients", "activations")


class Moment(NamedTuple):
    """The most memory in use during a segment, in bytes, by what it is used for."""

    phase: Phase
    path: str
    # With the buffers.
    weights: int
    optimizer: int
    gradients: int
    # With the batch, and all that is temporary.
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PARTS}


@dataclass(frozen=True)
class MemoryUse:
    """The memory of a step that is not the first, so that the optimiser's state is there."""

    moments: list[Moment]
    # By the path of the first row to save them, the bytes that autograd keeps.
    saved: Counter[str] | None
    operations: dict[str, Operation]
    # The class of the optimiser, and what to call the loss. Either may be empty.
    optimizer: str
    objective: str

    @property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda moment: moment.total)


def measure_memory(step: Step, meter: Meter, *, hooks: bool = True) -> MemoryUse:
    """Run the step, with its optimiser's. `hooks` is whether to find what autograd saves."""
    step.reset()
    parameters: set[Tensor] = {
        p for module in step.modules for p in module.parameters(recurse=False)
    }
    attributes = (value for module in step.modules for value in vars(module).values())
    constants = (t for t in attributes if isinstance(t, Tensor) and t.grad_fn is None)
    weights = storage_size((*stored_tensors(step.modules), *constants))
    given = (step.batch.args, step.batch.kwargs, step.target)
    inputs = storage_size((*tensors_in(given), *Reachable((), given).tensors))

    segmenter, saved, state, name = Segmenter(meter.mark), Counter[str](), 0, ""
    with without_garbage_collection(), meter.recording(), ExitStack() as stack:
        gradients = stack.enter_context(_counting_gradients(segmenter, parameters))
        if hooks:
            stack.enter_context(_counting_saved(segmenter, parameters, saved))
        output = step.run(segmenter)
        if step.workload.optimizer and gradients:
            state, name = _step_optimizer(step, segmenter)
        del output  # A training loop usually holds it until here.

    moments, accumulated = [], 0
    for at, (segment, peak) in enumerate(zip(segmenter.segments, _peaks(meter), strict=True)):
        phase, path = segment.reported_phase, segment.path
        accumulated += gradients[at]
        # The meter saw the optimiser's state being made, but only after the passes.
        made = max(peak + inputs - state * (phase == "optimizer"), 0)
        if phase != "idle":
            ready = min(accumulated, made)
            moments.append(Moment(phase, path, weights, state, ready, made - ready))
    return MemoryUse(moments, saved if hooks else None, segmenter.operations, name, step.objective)


def _peaks(meter: Meter) -> list[int]:
    """The most that was allocated after each mark, and before the next."""
    peaks, level = [0], 0
    for change in meter.changes:
        if change is None:
            peaks.append(level)
        else:
            level += change
            peaks[-1] = max(peaks[-1], level)
    return peaks[1:]


def _step_optimizer(step: Step, segmenter: Segmenter) -> tuple[int, str]:
    """Take one step to make the state, and one to measure. Returns the state's size, and a name."""
    assert step.workload.optimizer
    optimizer = step.workload.optimizer(step.sandbox)
    name = type(optimizer).__name__
    try:
        with outside_autocast(step.devices):
            optimizer.step()
            segmenter.begin("optimizer")
            optimizer.step()
            segmenter.begin("idle")
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise TableError(f"The step of {name} fails: {first_line(error)}") from error
    state = _torch.tree_leaves(list(optimizer.state.values()))
    return storage_size(filter(torch.is_tensor, state)), name


@contextmanager
def _counting_gradients(segmenter: Segmenter, parameters: set[Tensor]) -> Iterator[Counter[int]]:
    """By the number of a segment, the bytes of the parameters' gradients that it has made."""
    sizes: Counter[int] = Counter()

    def count(parameter: Tensor) -> None:
        sizes[len(segmenter.segments) - 1] += storage_size(tensors_in(parameter.grad))

    with ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                stack.enter_context(parameter.register_post_accumulate_grad_hook(count))
        yield sizes


def _counting_saved(
    segmenter: Segmenter, parameters: set[Tensor], sizes: Counter[str]
) -> torch.autograd.graph.saved_tensors_hooks:
    seen = WeakSet(storages_of(parameters))

    def pack(tensor: Tensor) -> Tensor:
        phase, path = segmenter.segments[-1]
        for storage in storages_of([tensor]) if phase == "forward" else ():
            if storage not in seen:
                seen.add(storage)
                sizes[path] += storage.nbytes()
        return tensor.detach()  # A node that held its own output would never be freed.

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
