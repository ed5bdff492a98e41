"""The one way to run a model: in isolation, with observers and patches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from workbench import _torch
from workbench.errors import ErrorCode, TableError, first_line
from workbench.execution import autograd_graph
from workbench.execution.bounds import bounds_checked
from workbench.execution.calls import (
    CallTracker,
    OperationTracker,
    Patches,
    line_of,
    parameters_by_path,
)
from workbench.execution.checkpointing import plain_checkpoints
from workbench.execution.isolation import Copies, Sandbox, isolate
from workbench.execution.mismatch import PassFailure
from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.operations import OperationNames
from workbench.execution.recorder import FakeRecorder, RealRecorder
from workbench.execution.recurrent import portable_rnns
from workbench.execution.write_guard import undoing_writes
from workbench.library_errors import Symptom, has_symptom
from workbench.memory import OutOfMemory, is_out_of_memory
from workbench.model import interrupts, progress
from workbench.model.devices import as_tensors, call_arguments
from workbench.model.nested import differentiable, map_tensors, shape_of, tensors_in

Tensors = Literal["real", "shared", "recorded", "fake"]
Prepare = Callable[[Tensor], Tensor]
Result = TypeVar("Result")


class ForwardError(TableError):
    """The model's own `error`, on the row of the `call` in which it arose."""

    code = ErrorCode.FORWARD_FAILED
    error: Exception
    call: RowCall

    @classmethod
    def of(cls, error: Exception, call: RowCall) -> Self:
        is_full = isinstance(error, OutOfMemory)
        cause = (
            first_line(error) if is_full else PassFailure(call, error, line_of(error)).describe()
        )
        made = cls(cause, row=call.path, hint=error.hint if isinstance(error, TableError) else "")
        made.error, made.call = error, call
        return made


class Verbatim(NamedTuple):
    """An example that is neither copied nor moved. Its `leaves` get a `.grad` in backward."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: Sequence[Tensor] = ()


def run(
    model: nn.Module | Sandbox,
    example: Any,
    *,
    tensors: Tensors = "real",
    loss: Callable[[Execution], Tensor] | None = None,
    backward: bool = False,
    autograd: bool = False,
    prepare: Prepare | None = None,
    observers: Sequence[Observer] = (),
    patches: Patches | None = None,
    operations: OperationNames | None = None,
) -> Execution:
    """Run a model on one batch, and leave it as it was.

    Args:
        model: A module, which is isolated for this pass. For several passes on the same copy of a
            model, pass the `Sandbox` that `isolate` gives.
        example: The batch, in any form that `call_arguments` takes, or as a `Verbatim`.
        tensors: "real" computes with a copy of the weights. "shared" saves that copy, and undoes
            any write to them. "recorded" also records the operations. "fake" records them, and
            computes only shapes.
        loss: Gives the scalar to differentiate, once the execution has its output.
        backward: Whether to differentiate the loss.
        autograd: Whether to record autograd's graph even without `backward`.
        prepare: Applied to each input tensor, for example to make it differentiable.
        observers: They are told of the pass, and of each call of a row.
        patches: By path or `Site`, a function that replaces a row's output. Gradient checkpoints
            then save their tensors instead of running again.
        operations: If given, what a `forward` computes itself counts as rows too, named by this.

    Returns:
        The inputs, the output, the loss, and the parameters' copies with their gradients.

    Raises:
        ForwardError: The model failed. An observer's or a patch's own error is raised as it is. So
            is an allocator's, with the `failed_call`, since that says nothing about the model.
    """
    if backward and loss is None:
        raise TypeError("run(backward=True) needs a `loss` to differentiate.")
    autograd, example = autograd or backward, as_tensors(example)
    with ExitStack() as stack:
        if isinstance(sandbox := model, nn.Module):
            sandbox = stack.enter_context(isolate(sandbox, _copies(tensors, autograd), example))
        execution = Execution(sandbox.model)
        stack.enter_context(interrupts.deferred())
        stack.enter_context(torch.set_grad_enabled(autograd))
        if tensors in ("recorded", "fake"):
            recorder = FakeRecorder if tensors == "fake" else RealRecorder
            execution.recorder = recorder(execution, sandbox.stand_ins.originals)
            for tensor in tensors_in(example):
                execution.recorder.add_input(tensor)
        for observer in observers:
            stack.enter_context(observer.around_pass(execution))
        tracker = CallTracker(sandbox.rows, execution.stack, observers, patches)
        stack.enter_context(tracker.installed())
        if tensors in ("shared", "recorded"):
            stack.enter_context(undoing_writes(sandbox.stand_ins.originals.values()))
        with _recording(execution, autograd), ExitStack() as forward:
            with _blaming(execution, example, tracker):
                execution.args, execution.kwargs = _arguments(example, sandbox.model, prepare)
            title = "Finding the shapes" if execution.recorder else "Forward pass"
            counting = progress.task(title, len(sandbox.rows), "row", alone=False)
            tracker.on_first_call = forward.enter_context(counting)
            forward.enter_context(bounds_checked(sandbox.model, indexing=True))
            forward.enter_context(portable_rnns(tracker.modules))
            if patches:
                forward.enter_context(plain_checkpoints())
            for observer in observers:
                forward.enter_context(observer.around_forward(execution))
            if operations is not None:  # The innermost mode is the first to hear of a call.
                forward.enter_context(OperationTracker(tracker, operations))
            with _blaming(execution, example, tracker), interrupts.allowed():
                execution.output = sandbox.model(*execution.args, **execution.kwargs)
        tracker.is_forward_over = True
        with interrupts.allowed():
            execution.loss = loss(execution) if loss else None
            if backward:
                assert execution.loss is not None
                execution.parameters = parameters_by_path(sandbox.rows)
                leaves = example.leaves if isinstance(example, Verbatim) else ()
                outside = (leaf for leaf in execution.leaves if sandbox.stand_ins(leaf) is leaf)
                backpropagate(execution.loss, sandbox, *leaves, *outside)
    return execution


def _arguments(example: Any, model: nn.Module, prepare: Prepare | None) -> Any:
    arguments = example[:2] if isinstance(example, Verbatim) else call_arguments(example, model)
    return map_tensors(prepare, arguments) if prepare else arguments


def _copies(tensors: Tensors, autograd: bool) -> Copies:
    if tensors == "real":
        return "all"
    # With autograd, a write to one of the model's own tensors would give it a history.
    return "none" if tensors == "fake" and not autograd else "buffers"


@contextmanager
def _recording(execution: Execution, autograd: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if execution.recorder is not None:
            # Autocast would cache its casts of the model's own weights, for the user's next pass
            # to find: without a gradient, or even without values.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if not autograd:
                # Below autograd, linear, reshape and attention arrive whole. Inference mode would
                # do that too, but leave tensors in a forward's caches that no training could use.
                stack.enter_context(_torch.below_autograd())
            stack.enter_context(execution.recorder)
        yield


@contextmanager
def _blaming(execution: Execution, example: Any, tracker: CallTracker) -> Iterator[None]:
    """Turn the model's errors into a `ForwardError`, and let the observers' own through."""
    try:
        yield
    except Exception as error:
        call = (RowCall("", 0, execution.model, shape_of(example), None), *execution.stack)[-1]
        if is_out_of_memory(error):
            vars(error).setdefault("failed_call", call)
            raise
        # A refusal for lack of memory is no observer's bug, and the user should learn the row.
        if tracker.own_error is None or isinstance(error, OutOfMemory):
            if isinstance(error, TableError) and not execution.stack:
                raise  # It is about the example, and not about a row.
            raise ForwardError.of(error, call) from error
    if tracker.own_error is not None:
        raise tracker.own_error


def with_input_gradients(work: Callable[[Prepare], Result]) -> Result:
    """Gives `work` what makes an input differentiable or, if the model objects, what does not."""
    try:
        return work(differentiable)
    except TableError as error:
        if not has_symptom(error, Symptom.REFUSES_GRAD):
            raise
    return work(lambda tensor: tensor)


@contextmanager
def _counting(accumulators: Sequence[Any]) -> Iterator[None]:
    """Count the gradients as they arrive. Only in a hook can an interrupt end a backward pass."""
    with ExitStack() as stack:
        counting = progress.task("Backward pass", len(accumulators), "gradient", alone=False)
        advance = stack.enter_context(counting)
        for node in accumulators if progress.is_reported() else ():
            stack.enter_context(node.register_prehook(lambda _: advance()))
        yield


def backpropagate(loss: Tensor, sandbox: Sandbox, *inputs: Tensor) -> None:
    """Fill in the `.grad` of the sandbox's tensors and of `inputs`, and of no other tensor.

    `backward(inputs=...)` would do that, but reentrant checkpoints refuse it.
    """
    if not loss.requires_grad:
        return
    own = sandbox.stand_ins.originals.keys() | map(id, (*sandbox.model.parameters(), *inputs))
    nodes = autograd_graph.walk(loss.grad_fn)
    accumulators = [node for node in nodes if hasattr(node, "variable")]
    leaves = (node.variable for node in accumulators)
    outside = [(leaf, leaf.grad) for leaf in leaves if id(leaf) not in own]
    for leaf, _ in outside:
        leaf.grad = None
    try:
        with _counting(accumulators):
            loss.backward()
        for leaf, _ in outside:
            # A loss function or a hook may hold one of the model's own parameters.
            if (copy := sandbox.stand_ins(leaf)) is not leaf and leaf.grad is not None:
                gradient = leaf.grad.to(copy)
                copy.grad = gradient if copy.grad is None else copy.grad + gradient
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise TableError(f"The backward pass fails: {first_line(error)}") from error
    finally:
        for leaf, gradient in outside:
            leaf.grad = gradient
