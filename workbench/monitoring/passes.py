"""Reads each row's output in the forward pass, and its gradient in the backward pass.

A forward pass belongs to a training step only if a backward pass later comes through it. Until then
its readings wait here.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench import _torch
from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.isolation import is_isolated
from workbench.execution.observers import Site
from workbench.execution.sums import Array
from workbench.model.distributed import is_distributed
from workbench.model.nested import tensors_in
from workbench.model.read import is_compiled, unwrap
from workbench.monitoring.compiled import CompiledCall
from workbench.monitoring.guard import Guard
from workbench.monitoring.module_index import ModuleIndex
from workbench.monitoring.pending import (
    ArrivedGradient,
    GraphToken,
    PendingPass,
    RecordedCall,
    RecordedOutput,
)
from workbench.monitoring.readings import is_readable, plain_values, pool, read, try_read
from workbench.monitoring.step_readings import StepReadings
from workbench.monitoring.units import UnitCounter

MAX_CALLS = 256


class _CallStack(threading.local):
    """The module calls under way in one thread."""

    def __init__(self) -> None:
        self.calls: list[tuple[int, str]] = []
        self.is_evaluation = False
        self.hooked: dict[int, RemovableHandle] = {}
        # The call of a `torch.compile` wrapper that is under way, if it may be repeated.
        self.compiled: CompiledCall | None = None


class PassRecorder:
    """Records the passes of one step. After it, it keeps none of the model's modules alive."""

    def __init__(
        self,
        model: Callable[[], nn.Module | None],
        guard: Guard,
        after_pass: Callable[[ModuleIndex], None],
    ) -> None:
        self.collected = StepReadings()
        self.index: ModuleIndex | None = None
        self._model, self._guard, self._after_pass = model, guard, after_pass
        self._root = id(model())
        self._stack, self._units = _CallStack(), UnitCounter()
        self._pending: list[PendingPass] = []
        # Calls by mode and path, so that a validation that keeps its graphs has its own limit.
        self._counts: dict[tuple[bool, str], int] = {}
        # By module: the calls in a reentrant checkpoint, with autograd's node number then.
        self._checkpointed: dict[int, list[tuple[int, PendingPass, list[RecordedOutput]]]] = (
            defaultdict(list)
        )
        self._handles: list[RemovableHandle] = []
        self._is_closed = self.has_seen_rows = False
        # The paths of the compiled rows that the step has shown the inside of.
        self.repeated: set[str] = set()

    def enter(self, module: nn.Module, args: Any) -> None:
        stack, key = self._stack, id(module)
        # A repeated call might wait for the other processes, which do not repeat theirs.
        is_row = self.index is not None and key in self.index.paths
        if is_wrapper := not is_row and is_compiled(module) and not is_distributed():
            key = id(module := unwrap(module))
        if (outer := stack.compiled) and not (is_wrapper and outer.module is module):
            return  # Otherwise that one ended in an error.
        if self.index is None or (key == self._root and torch.is_grad_enabled()):
            self._guard.run(self._index_model)
        if self.index is None or (paths := self.index.paths.get(key)) is None or is_ignored_call():
            return
        calls = stack.calls
        # An error leaves its calls on the stack.
        if not calls or key == self._root or key == calls[0][0]:
            calls.clear()
            stack.is_evaluation = not (torch.is_grad_enabled() or is_checkpointing())
            if not stack.is_evaluation:
                self._begin(module)
        path = paths[0]
        if len(paths) > 1:
            path = self.index.paths.next_of(key, calls[-1][1] if calls else "")
        calls.append((key, path))
        if is_wrapper and not stack.is_evaluation:
            stack.compiled = CompiledCall(module, path)
        elif module._forward_hooks and not stack.is_evaluation:
            self._wait_for_hooks(module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (call := self._stack.compiled) is None:
            self._leave(module, output)
        elif is_compiled(module) and unwrap(module) is call.module:
            self._stack.compiled = None
            self._guard.run(call.returned, args, kwargs, output)
            if self._pending and torch.is_grad_enabled():
                self._pending[-1].compiled.append((len(self._pending[-1].calls), call))
            self._leave(call.module, output)

    def _leave(self, module: nn.Module, output: Any) -> None:
        stack, key = self._stack, id(module)
        if self.index is None or key not in self.index.paths:
            return
        if is_ignored_call():
            if self._checkpointed.get(key) and _torch.current_backward_id() >= 0:
                self._guard.run(self._hook_recomputed, module, output)
            return
        calls = stack.calls
        while calls and (key not in stack.hooked or stack.is_evaluation):
            called, path = calls.pop()
            if called == key:
                if self._pending and not stack.is_evaluation:
                    self._guard.run(self._record_call, self._pending[-1], module, path, output)
                    if not calls and len(self._pending) == 1:
                        self._guard.run(self._after_pass, self.index)
                return

    def _wait_for_hooks(self, module: nn.Module) -> None:
        """Read a module's output after its own hooks, which run last and may replace it."""

        def after_own_hooks(module: nn.Module, args: Any, output: Any) -> None:
            if self._stack.hooked.get(id(module)) is handle:  # And not another thread's.
                self._stack.hooked.pop(id(module)).remove()
                self._leave(module, output)

        if id(module) not in self._stack.hooked:
            handle = self._stack.hooked[id(module)] = module.register_forward_hook(after_own_hooks)
            self._handles.append(handle)

    def confirm(self, task: int) -> None:
        """Count the passes that a backward pass came through, since it filled in the gradients."""
        for each in self._pending:
            for output in each.outputs():
                if output.has_arrived_since(task):
                    output.count_arrival()
                    each.is_confirmed = True

    def forget_confirmed(self, task: int) -> None:
        """Drop the batches before this backward pass, whose gradients have been cleared."""
        for each in self._pending:
            if each.is_confirmed and any(o.has_arrived_since(task) for o in each.outputs()):
                each.is_confirmed = False  # Its graph was retained, and is used again.
                for output in each.outputs():
                    output.gradient = output.total = None
        self._collect_confirmed()
        self.collected = StepReadings()

    def close(self) -> StepReadings:
        if not self.collected.readings and not any(each.is_confirmed for each in self._pending):
            self.confirm(0)  # The loop gets its gradients from `autograd.grad`.
        self._collect_confirmed()
        self._is_closed = True
        self._pending.clear()
        for handle in self._handles:
            handle.remove()
        return self.collected

    def _index_model(self) -> None:
        if (model := self._model()) is not None and not is_ignored_call():
            self.index = ModuleIndex(model)

    def _begin(self, module: nn.Module) -> None:
        """Start a pass. Where a loop calls rows itself, frozen ones join the next pass."""
        last = self._pending[-1] if self._pending else None
        if last and not (last.token or last.is_confirmed) and id(module) != self._root:
            return
        self._collect_confirmed()
        self._pending = [each for each in self._pending if each.token and each.token()]
        if not self._pending:
            self._counts.clear()
            self._checkpointed.clear()
        self._pending.append(PendingPass(module.training))

    def _record_call(self, current: PendingPass, module: nn.Module, path: str, value: Any) -> None:
        self.has_seen_rows = True
        key = current.is_training, path
        self._counts[key] = count = self._counts.get(key, 0) + 1
        if count > MAX_CALLS:
            return
        if (array := plain_values(value)) is not None:
            outputs = [self._output(current, value, array)]
        elif tensors := _activations_in(value):
            outputs = [self._output(current, tensor, None) for tensor in tensors]
            array = plain_values(value := tensors[0])
        else:
            return
        current.calls.append(RecordedCall(path, outputs, self._units.count(module, value, array)))
        if not torch.is_grad_enabled() and is_checkpointing():
            node_number = _torch.next_node_number()
            self._checkpointed[id(module)].append((node_number, current, outputs))

    def _output(self, current: PendingPass, tensor: Tensor, array: Array | None) -> RecordedOutput:
        version = _torch.version_of(tensor)
        known = current.seen.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version:
            output = known[2]
        else:
            output = RecordedOutput(read(tensor, array=array))
            current.seen[id(tensor)] = weakref.ref(tensor), version, output
        if not output.is_hooked and tensor.requires_grad:
            self._hook_gradient(current, output, tensor)
        return output

    def _hook_recomputed(self, module: nn.Module, value: Any) -> None:
        """Hook the outputs in a reentrant checkpoint, which gets a graph only when it reruns."""
        calls = self._checkpointed[id(module)]
        began = _torch.node_number(_torch.current_autograd_node())
        if call := next((call for call in calls if call[0] > began), None):
            calls.remove(call)
            for output, tensor in zip(call[2], _activations_in(value), strict=False):
                if tensor.requires_grad:
                    self._hook_gradient(call[1], output, tensor)

    def _hook_gradient(self, current: PendingPass, output: RecordedOutput, tensor: Tensor) -> None:
        token = current.token and current.token()
        if token is None:
            current.token = weakref.ref(token := GraphToken())
        output.is_hooked = True
        if handle := on_gradient(tensor, partial(self._guard.run, self._arrived, output, token)):
            self._handles.append(handle)

    def _arrived(self, output: RecordedOutput, token: GraphToken, gradient: Tensor) -> None:
        if self._is_closed or (reading := try_read(gradient)) is None:
            return
        keeps = output.total is not None or _torch.backward_keeps_graph()
        output.arrival = ArrivedGradient(
            _torch.current_backward_id(), reading, gradient if keeps else None
        )

    def _add_hidden_rows(self, confirmed: PendingPass) -> None:
        while confirmed.compiled:
            (position, call), inside = confirmed.compiled.pop(), PendingPass(confirmed.is_training)
            call.repeat(partial(self._record_call, inside))
            for output in inside.outputs():
                if output.arrival:
                    output.count_arrival()
            confirmed.calls[position:position] = inside.calls
            self.repeated.add(call.path)

    def _collect_confirmed(self) -> None:
        for each in self._pending:
            if each.is_confirmed and each.compiled:
                self._guard.run(self._add_hidden_rows, each)
        calls = [call for each in self._pending if each.is_confirmed for call in each.calls]
        if not calls:
            return
        self._pending = [each for each in self._pending if not each.is_confirmed]
        numbers: dict[str, int] = {}
        add = self.collected.add
        for path, outputs, units in calls:
            numbers[path] = number = numbers.get(path, -1) + 1
            if number == MAX_CALLS - 1 and max(self._counts.values()) > MAX_CALLS:
                self._guard.note(f"Only a row's first {MAX_CALLS} calls in a step are recorded.")
            if len(outputs) == 1:
                value, gradient = outputs[0].value, outputs[0].gradient
            else:
                value = pool([output.value for output in outputs])
                gradients = [output.gradient for output in outputs if output.gradient]
                gradient = pool(gradients) if gradients else None
            add((path, number, "activation"), value)
            if gradient:
                add((path, number, "gradient"), gradient)
            if units:
                self.collected.add_units(Site(path, number), *units)


def is_ignored_call() -> bool:
    """Whether this is a checkpoint's recomputation, an analysis, a JIT trace or a `vmap`."""
    is_transformed = _torch.is_functorch_active() or _torch.is_jit_tracing()
    return is_transformed or _torch.current_backward_id() >= 0 or is_isolated()


def is_checkpointing() -> bool:
    """Whether an autograd Function is running. Unlike `no_grad`, it turns forward AD off too."""
    return not (_torch.is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def _activations_in(value: Any) -> list[Tensor]:
    """An output's floating-point tensors, without the masks and indices beside them."""
    if type(value) is Tensor:
        return [value] if is_readable(value) else []
    tensors = list(filter(is_readable, tensors_in(value)))
    if len(tensors) < 2:
        return tensors
    floats = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return [tensor for tensor in floats if tensor.device == floats[0].device]
