"""Profiles a model, and adds the segments up by row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import add

import numpy as np
import pandas as pd
from torch import nn

from workbench import _torch
from workbench.analysis.dataflow import in_order
from workbench.analysis.profiling.allocations import meter_for
from workbench.analysis.profiling.memory import MemoryUse, Moment, measure_memory
from workbench.analysis.profiling.prediction import predict_memory
from workbench.analysis.profiling.segments import Segmenter
from workbench.analysis.profiling.step import Step, Workload
from workbench.analysis.profiling.timing import Seconds, own_seconds
from workbench.errors import ErrorCode, TableError, describe_row
from workbench.execution.calls import module_paths
from workbench.execution.isolation import isolate
from workbench.execution.operations import MAX_OPERATIONS, OperationNames
from workbench.library_errors import Symptom, has_symptom
from workbench.memory import format_bytes, require_copy_memory
from workbench.model import progress
from workbench.model.devices import best_device
from workbench.model.nested import tensors_in
from workbench.model.read import read, unwrap
from workbench.rows.row import parent_path, walk

_PART_NAMES = {
    "weights": "weights",
    "optimizer": "optimiser state",
    "gradients": "gradients",
    "activations": "activations and temporaries",
}


@dataclass(frozen=True)
class ProfiledStep:
    """All that a profile has found. It refers to no module and no tensor."""

    # By path: forward, backward, saved and peak.
    frame: pd.DataFrame
    # By path, the row above it, and its module's or operation's name.
    parents: dict[str, str]
    modules: dict[str, str]
    moments: list[Moment]
    peak: Moment
    is_predicted: bool
    summary: str


def profile(model: nn.Module, workload: Workload, names: OperationNames | None) -> ProfiledStep:
    """Measure a step or, if a weight or an input is on the meta device, predict its memory."""
    try:
        return _profile(model, workload, names)
    except TableError as error:
        if error.code is not ErrorCode.TOO_MANY_OPERATIONS:
            raise
    return _profile(model, workload, None)


def _profile(given: nn.Module, workload: Workload, names: OperationNames | None) -> ProfiledStep:
    modules = {path: row.module for path, _, row in walk(read(given))}
    model, seconds = unwrap(given), None
    if any(t.is_meta for t in (*model.parameters(), *tensors_in(workload.example))):
        for_cuda = best_device().type == "cuda"
        memory = predict_memory(model, workload, for_cuda=for_cuda, names=names)
        notes = [describe_prediction(for_cuda), "It has no times."]
    else:
        seconds, memory = _measure(model, workload.fed_to(model), names)
        notes = ["These figures are without torch.compile."] * _is_compiled(given)
    if names is None:
        notes.append(f"There are over {MAX_OPERATIONS:,} operations, so they are not listed.")
    if memory.saved is None:
        notes.append("What autograd saves is unknown, since torch.func allows no hooks for it.")

    parents = {path: parent_path(path) for path, _ in module_paths(model)}
    rows = list(parents)
    parents |= {path: operation.owner for path, operation in memory.operations.items()}
    modules |= {path: operation.name for path, operation in memory.operations.items()}
    paths = in_order(rows, (moment.path for moment in memory.moments), memory.operations)
    frame = _by_row({path: parents[path] for path in paths}, seconds, memory, workload.backward)
    summary = " ".join([describe_step(memory, workload.backward), *notes])
    return ProfiledStep(
        frame, parents, modules, memory.moments, memory.peak, seconds is None, summary
    )


def _measure(
    model: nn.Module, workload: Workload, names: OperationNames | None
) -> tuple[Seconds, MemoryUse]:
    what = "The profile's own copy of the weights, with any gradients, needs"
    fix = "With an example on the meta device, its memory is predicted instead."
    require_copy_memory([*model.parameters()], what, fix, with_gradients=workload.backward)
    with (
        progress.task("Profiling", unit="pass") as advance,
        isolate(model, "all", workload.example, workload.loss_module) as sandbox,
    ):
        step = Step(sandbox, workload, names)
        meter = meter_for(step.devices)
        step.reset()
        step.run(Segmenter(mark=lambda: None))  # To warm up.
        step.keep_state()
        advance()
        seconds = own_seconds(step, advance)
        try:  # This comes last, since the optimiser changes the weights.
            return seconds, measure_memory(step, meter)
        except TableError as error:
            if not has_symptom(error, Symptom.REFUSES_SAVED_HOOKS):
                raise
        return seconds, measure_memory(step, meter_for(step.devices), hooks=False)


def _is_compiled(model: nn.Module) -> bool:
    return _torch.is_compiler_loaded() and any(
        unwrap(module) is not module
        or module._compiled_call_impl is not None
        or (hasattr(module.forward, "__globals__") and _torch.is_compiled_function(module.forward))
        for module in model.modules()
    )


def _by_row(
    parents: dict[str, str], seconds: Seconds | None, memory: MemoryUse, has_backward: bool
) -> pd.DataFrame:
    """`parents` lists each row before those below it."""

    def totals(own: Mapping[str, float], combine: Callable[[float, float], float]) -> list[float]:
        found = {path: own.get(path, 0) for path in parents}
        for path in reversed(list(parents)[1:]):
            found[parents[path]] = combine(found[parents[path]], found[path])
        return list(found.values())

    def times(phase: str) -> list[float]:
        own = {at.path: time for at, time in (seconds or {}).items() if at.phase == phase}
        return [float(time) for time in totals(own, add)]

    peaks: dict[str, int] = {}
    for moment in memory.moments:
        peaks[moment.path] = max(peaks.get(moment.path, 0), moment.total)
    columns = {
        "forward": times("forward") if seconds else np.nan,
        "backward": times("backward") if seconds and has_backward else np.nan,
        "saved": np.nan if memory.saved is None else totals(memory.saved, add),
        "peak": totals(peaks, max),
    }
    return pd.DataFrame(columns, pd.Index(list(parents), name="path"))


def describe_step(memory: MemoryUse, has_backward: bool) -> str:
    """What the step was, and where its peak is, in two sentences."""
    peak, what = memory.peak, "A forward pass without gradients"
    if has_backward:
        optimizer = memory.optimizer or "no optimiser"
        what = f"A training step with {optimizer}, on {memory.objective},"
    place = f"the {peak.phase} pass" + f" of {describe_row(peak.path)}" * bool(peak.path)
    place = "the optimiser's step" if peak.phase == "optimizer" else place
    parts = (f"{format_bytes(n)} of {_PART_NAMES[name]}" for name, n in peak.parts.items() if n)
    return f"{what} peaks at {format_bytes(peak.total)}, in {place}. That is {', '.join(parts)}."


def describe_prediction(for_cuda: bool) -> str:
    return f"This is a prediction for {'CUDA' if for_cuda else 'the CPU'}."
