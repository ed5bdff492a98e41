"""Traces a forward pass: the rows that it calls, and the operations that they run."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Literal

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from workbench._torch import BatchNormBase
from workbench.analysis.dataflow import Dataflow, DataflowRecorder
from workbench.analysis.spans import CallSpan, PreviousPass, SpanRecorder
from workbench.catalog.onnx.control import WithGraphs
from workbench.errors import ErrorCode, TableError, describe_row, first_line
from workbench.execution.calls import line_of, module_paths
from workbench.execution.fake import NeedsValues
from workbench.execution.isolation import Copies, isolate
from workbench.execution.mismatch import PassFailure, size_fix
from workbench.execution.missing_rows import feature_axis
from workbench.execution.observers import Observer
from workbench.execution.operations import OperationNames
from workbench.execution.ops import Op, Signature, Value
from workbench.execution.run import ForwardError, run
from workbench.execution.snapshot import ModuleSnapshot
from workbench.library_errors import Symptom, has_symptom
from workbench.memory import without_garbage_collection
from workbench.model.devices import as_tensors
from workbench.model.distributed import SHARDED, is_sharded
from workbench.model.nested import differentiable, tensors_in
from workbench.rows.patterns import expand, names_operations

# On fake tensors, on real ones, or on real ones with autograd switched on.
PassKind = Literal["fake", "real", "gradients"]

# If one of these fails on the meta device, it fails on any. Others may just lack a meta kernel.
_PLAIN_OPS = (
    *("linear", "conv", "matmul", "addmm", "bmm", "embedding", "cross_entropy", "nll_loss"),
    *("batch_norm", "layer_norm", "group_norm", "max_pool", "avg_pool"),
    *("add", "sub", "mul", "div", "cat", "stack", "view", "reshape", "permute"),
)


@dataclass
class Trace:
    """The calls and operations of one forward pass. Shapes and width edits are computed from it."""

    rows: Sequence[tuple[str, nn.Module]]
    kind: PassKind
    training: bool | None = None
    example: Any = None
    ops: list[Op] = field(default_factory=list)
    spans: list[CallSpan] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    failure: PassFailure | None = None
    # Why the pass had to be a real one, or could not be made.
    note: str = ""
    # The modules' state at the time of the pass, to tell whether the trace is still current.
    snapshot: ModuleSnapshot | None = None
    # The same model's pass in the other of train and eval, if a width edit has needed that.
    other_mode: "Trace | None" = None
    # How many operations ran before the first that may depend on the data.
    reliable_ops: int = sys.maxsize
    # The sizes that a real pass gave the parameters of lazy rows.
    lazy_sizes: dict[int, int] = field(default_factory=dict)
    # Whether `overwritten` has seen that no write in place can spoil the backward pass.
    has_safe_writes: bool = False
    # Only a trace with operations has one. Those are then among its spans.
    dataflow: Dataflow | None = None


def trace(
    model: nn.Module,
    example: Any,
    *,
    training: bool | None = None,
    operations: OperationNames | None = None,
) -> Trace:
    """Trace a pass on fake tensors or, if the model needs values, on real ones.

    The model does not change. Without an example, the trace has only the rows. For
    `operations`, see `run`.
    """
    rows = module_paths(model)
    trace_on = partial(trace_pass, rows, example, training=training, operations=operations)
    if example is None:
        return Trace(rows, "fake")
    if is_sharded(module for _, module in rows):
        return Trace(rows, "fake", note=f"{SHARDED}, and cannot find its shapes.")
    reliable_ops = 0
    lazy = (path for path, module in rows if is_lazy_row(module))
    if (path := next(lazy, None)) is not None:
        reason = "is lazy"
    else:
        found = trace_on("fake")
        failure = found.failure
        # A forward that catches errors may have gone on another way than with real tensors.
        stops = ((at, op) for at, op in enumerate(found.ops) if op.outputs is None)
        reliable_ops, stopped = next(stops, (len(found.ops) - 1, None))
        is_caught = stopped is not None and (failure is None or stopped is not failure.op)
        if not is_caught and (failure is None or _is_certain(failure)):
            return found
        path, reason = stopped.path if stopped else "", "depends on its data"
        if failure and not is_caught:
            path = failure.call.path
            if not isinstance(failure.error, NeedsValues):
                reason = f"does not run on fake tensors ({first_line(failure.error).rstrip('.')})"
    found = trace_on("real")
    # Some models, such as force fields, take derivatives inside their own forward.
    if found.failure and has_symptom(found.failure.error, Symptom.NEEDS_GRAD):
        found = trace_on("gradients")
    found.reliable_ops = reliable_ops
    if found.failure is None or len(found.ops) > reliable_ops + 1:
        found.note = f"Shapes come from a real pass, as {describe_row(path)} {reason}."
    return found


def paths_in(
    model: nn.Module, paths: Collection[str], with_operations: Callable[[], Trace]
) -> list[str]:
    """The rows and operations that some paths and patterns name. Only operations take a trace."""
    rows = dict(module_paths(model)) if paths else {}
    if not names_operations(paths, rows):
        return expand(paths, rows)
    found = with_operations()
    if found.dataflow is None:
        cause = found.note or "Only the pass of an example shows a model's operations."
        raise TableError(cause, code=ErrorCode.NEEDS_EXAMPLE)
    try:
        return expand(paths, rows, found.dataflow.operations)
    except TableError:
        if found.failure:  # The pass did not get that far.
            raise TableError(found.failure.describe(), row=found.failure.call.path) from None
        raise


def retrace(
    before: Trace,
    example: Any,
    touched: Collection[str] | None = None,
    snapshot: ModuleSnapshot | None = None,
) -> Trace:
    """Trace the same kind of pass again, after an edit that left the rows in their places.

    If `touched` lists the rows that the edit changed, any other row runs only when its input has a
    new shape. Otherwise its operations are copied from `before`. `snapshot` is for `isolate`.
    """
    previous = None if touched is None else PreviousPass(before.spans, before.ops, touched)
    found = trace_pass(
        before.rows,
        example,
        before.kind,
        training=before.training,
        previous=previous,
        snapshot=snapshot,
    )
    found.note, found.reliable_ops = before.note, before.reliable_ops
    if before.has_safe_writes:  # That depends on the operations, and not on their sizes.
        found.has_safe_writes = _signatures(found) == _signatures(before)
    return found


def _signatures(found: Trace) -> list[Signature]:
    return [op.signature for op in found.ops]


def is_lazy_row(module: nn.Module) -> bool:
    """Whether the module will get its sizes from its first input."""
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _is_certain(failure: PassFailure) -> bool:
    """Whether a failure on fake tensors would happen on real ones too."""
    if isinstance(failure.error, NeedsValues):
        return False
    is_plain = failure.op is not None and failure.op.name.startswith(_PLAIN_OPS)
    return is_plain or size_fix(failure.call) is not None


def collecting_later(kind: PassKind) -> AbstractContextManager[None]:
    """For work with passes of this kind. Fake ones make many objects, but little garbage."""
    return without_garbage_collection() if kind == "fake" else nullcontext()


def trace_pass(
    rows: Sequence[tuple[str, nn.Module]],
    example: Any,
    kind: PassKind,
    *,
    training: bool | None = None,
    previous: PreviousPass | None = None,
    snapshot: ModuleSnapshot | None = None,
    operations: OperationNames | None = None,
    others: Sequence[Observer] = (),
) -> Trace:
    """Trace one pass of the given kind.

    `training` puts all rows into that mode for the pass, and has an ONNX If take its other branch.
    `others` observe it too.
    """
    found = Trace(rows, kind, training, example := as_tensors(example))
    spans, is_fake = SpanRecorder(example, previous), kind == "fake"
    observers: list[Observer] = [spans, *others]
    if operations is not None:
        observers.append(flow := DataflowRecorder(spans, operations))
        found.dataflow = flow.found
    copies: Copies = "none" if is_fake else "buffers"
    with collecting_later(kind), isolate(rows, copies, example, snapshot=snapshot) as sandbox:
        found.snapshot = sandbox.snapshot
        modules = [module for _, module in rows]
        for module in modules if training is not None else filter(attrgetter("training"), modules):
            if isinstance(module, BatchNormBase):
                vars(module)["training"] = False  # The same shapes, and a batch of one is allowed.
            elif training is not None:
                vars(module)["training"] = training
                if isinstance(module, WithGraphs):
                    module.is_flipped = module.branches_on_weights()
        try:
            execution = run(
                sandbox,
                example,
                tensors="fake" if is_fake else "recorded",
                autograd=kind == "gradients",
                prepare=differentiable if kind == "gradients" else None,
                observers=observers,
                operations=operations,
            )
            found.results = list(map(spans.recorder.value, tensors_in(execution.output)))
        except ForwardError as error:
            found.failure = _failure(error, spans)
        found.ops, found.spans, found.inputs = spans.recorder.ops, spans.found, spans.inputs
        if not is_fake:
            sized = (p for p in sandbox.model.parameters() if not nn.parameter.is_lazy(p))
            found.lazy_sizes = {id(sandbox.original(p)): p.numel() for p in sized}
    return found


def _failure(failed: ForwardError, spans: SpanRecorder) -> PassFailure:
    ops, last = spans.recorder.ops, spans.last_returned
    op = ops[-1] if ops and ops[-1].outputs is None else None
    source = last.call.path if last and last.output == failed.call.input else None
    first = next((span.first_op for span in spans.found if span.call is failed.call), 0)
    features = feature_axis(ops[:first])
    line = line_of(failed.error)
    # The traceback would keep a real pass's activations alive.
    return PassFailure(failed.call, failed.error.with_traceback(None), line, op, source, features)
