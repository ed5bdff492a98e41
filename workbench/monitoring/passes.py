"""Reads every row's output as it leaves the row, and its gradient when that comes back.

Whether a forward pass belongs to a training step shows only afterwards, when a backward pass has
come through it or has not. Until then its readings wait here.
"""

import threading
import weakref
from collections import Counter, defaultdict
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
from workbench.model.nested import tensors_in
from workbench.monitoring.digest import Tally
from workbench.monitoring.guard import Guard
from workbench.monitoring.module_index import ModuleIndex
from workbench.monitoring.pending import Arrival, Call, Output, Pending, Token
from workbench.monitoring.readings import is_readable, read
from workbench.monitoring.units import UnitCounter

MAX_CALLS = 256


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[int, str]] = []
        self.is_evaluation = False
        self.hooked: dict[int, RemovableHandle] = {}


class Passes:
    """The passes of one step. It holds none of the model's modules."""

    def __init__(
        self,
        model: Callable[[], nn.Module | None],
        guard: Guard,
        after_pass: Callable[[ModuleIndex], None],
    ) -> None:
        self.tally = Tally()
        self.roster: ModuleIndex | None = None
        self._model, self._guard, self._after_pass = model, guard, after_pass
        self._root = id(model())
        self._stack, self._units = _Stack(), UnitCounter()
        self._pending: list[Pending] = []
        # By mode too, so that a validation that keeps its graphs does not use up the calls.
        self._counts: Counter[tuple[bool, str]] = Counter()
        # By module: the calls in a reentrant checkpoint, with autograd's clock at the time.
        self._unwired: dict[int, list[tuple[int, Pending, list[Output]]]] = defaultdict(list)
        self._handles: list[RemovableHandle] = []
        self._is_closed = False

    def entering(self, module: nn.Module) -> None:
        if self.roster is None or (id(module) == self._root and torch.is_grad_enabled()):
            self._guard.run(self._list_rows)
        if self.roster is None or id(module) not in self.roster.paths or is_aside():
            return
        calls = self._stack.calls
        # An error leaves its calls on the stack.
        if not calls or id(module) in (self._root, calls[0][0]):
            calls.clear()
            self._stack.is_evaluation = not (torch.is_grad_enabled() or _is_checkpointing())
            if not self._stack.is_evaluation:
                self._begin(module)
        caller = calls[-1][1] if calls else ""
        calls.append((id(module), self.roster.paths.next_of(id(module), caller)))
        if module._forward_hooks and not self._stack.is_evaluation:
            self._wait_for_hooks(module)

    def leaving(self, module: nn.Module, output: Any) -> None:
        if self.roster is None or id(module) not in self.roster.paths:
            return
        if is_aside():
            if self._unwired.get(id(module)) and _torch.current_backward_id() >= 0:
                self._guard.run(self._wire, module, output)
            return
        calls = self._stack.calls
        while calls and (id(module) not in self._stack.hooked or self._stack.is_evaluation):
            called, path = calls.pop()
            if called == id(module):
                if self._pending and not self._stack.is_evaluation:
                    self._guard.run(self._note, module, path, output)
                    if not calls and len(self._pending) == 1:
                        self._guard.run(self._after_pass, self.roster)
                return

    def _wait_for_hooks(self, module: nn.Module) -> None:
        """Its own hooks run after the global ones, and may replace its output."""

        def after_them(module: nn.Module, args: Any, output: Any) -> None:
            if self._stack.hooked.get(id(module)) is handle:  # And not another thread's.
                self._stack.hooked.pop(id(module)).remove()
                self.leaving(module, output)

        if id(module) not in self._stack.hooked:
            handle = self._stack.hooked[id(module)] = module.register_forward_hook(after_them)
            self._handles.append(handle)

    def confirm(self, task: int) -> None:
        """A backward pass has ended that filled in the weights' gradients."""
        for each in self._pending:
            for output in each.outputs():
                if output.has_arrived_since(task):
                    output.count_arrival()
                    each.is_confirmed = True

    def forget_confirmed(self, task: int) -> None:
        """Takes out the batches before this backward pass: their gradients have been cleared."""
        for each in self._pending:
            if each.is_confirmed and any(o.has_arrived_since(task) for o in each.outputs()):
                each.is_confirmed = False  # Its graph was retained, and serves again.
                for output in each.outputs():
                    output.gradient = output.total = None
        self._settle()
        self.tally = Tally()

    def close(self) -> Tally:
        if not self.tally.readings and not any(each.is_confirmed for each in self._pending):
            self.confirm(0)  # The loop gets its gradients from `autograd.grad`.
        self._settle()
        self._is_closed = True
        self._pending.clear()
        for handle in self._handles:
            handle.remove()
        return self.tally

    def _list_rows(self) -> None:
        if (model := self._model()) is not None and not is_aside():
            self.roster = ModuleIndex(model)

    def _begin(self, module: nn.Module) -> None:
        """A loop may call the rows itself. Those that are frozen then join the next that is not."""
        last = self._pending[-1] if self._pending else None
        if last and not (last.token or last.is_confirmed) and id(module) != self._root:
            return
        self._settle()
        self._pending = [each for each in self._pending if each.token and each.token()]
        if not self._pending:
            self._counts.clear()
            self._unwired.clear()
        self._pending.append(Pending(module.training))

    def _note(self, module: nn.Module, path: str, value: Any) -> None:
        current = self._pending[-1]
        self._counts[key := (current.is_training, path)] += 1
        if self._counts[key] > MAX_CALLS or not (tensors := _telling(value)):
            return
        outputs = [self._output(current, tensor) for tensor in tensors]
        current.calls.append(Call(path, outputs, self._units.count(module, tensors[0])))
        if not torch.is_grad_enabled() and _is_checkpointing():
            clock = _torch.next_node_number()
            self._unwired[id(module)].append((clock, current, outputs))

    def _output(self, current: Pending, tensor: Tensor) -> Output:
        version = 0 if tensor.is_inference() else tensor._version
        known = current.seen.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version:
            output = known[2]
        else:
            output = Output(read(tensor))
            current.seen[id(tensor)] = weakref.ref(tensor), version, output
        if tensor.requires_grad and not output.is_tapped:
            self._tap(current, output, tensor)
        return output

    def _wire(self, module: nn.Module, value: Any) -> None:
        """A reentrant checkpoint makes its graph only when it runs the forward again."""
        calls = self._unwired[id(module)]
        began = _torch.node_number(_torch.current_autograd_node())
        if call := next((call for call in calls if call[0] > began), None):
            calls.remove(call)
            for output, tensor in zip(call[2], _telling(value), strict=False):
                if tensor.requires_grad:
                    self._tap(call[1], output, tensor)

    def _tap(self, current: Pending, output: Output, tensor: Tensor) -> None:
        token = current.token and current.token()
        if token is None:
            current.token = weakref.ref(token := Token())
        output.is_tapped = True
        if handle := on_gradient(tensor, partial(self._guard.run, self._arrived, output, token)):
            self._handles.append(handle)

    def _arrived(self, output: Output, token: Token, gradient: Tensor) -> None:
        if self._is_closed or not is_readable(gradient):
            return
        keeps = output.total is not None or _torch.backward_keeps_graph()
        output.arrival = Arrival(
            _torch.current_backward_id(), read(gradient), gradient if keeps else None
        )

    def _settle(self) -> None:
        calls = [call for each in self._pending if each.is_confirmed for call in each.calls]
        if not calls:
            return
        self._pending = [each for each in self._pending if not each.is_confirmed]
        numbers: Counter[str] = Counter()
        for path, outputs, units in calls:
            number = numbers[path]
            numbers[path] += 1
            if number == MAX_CALLS - 1 and max(self._counts.values()) > MAX_CALLS:
                self._guard.note(f"Only a row's first {MAX_CALLS} calls in a step are recorded.")
            self.tally.add((path, number, "activation"), [output.value for output in outputs])
            if gradients := [output.gradient for output in outputs if output.gradient]:
                self.tally.add((path, number, "gradient"), gradients)
            if units:
                self.tally.add_units(Site(path, number), *units)


def is_aside() -> bool:
    """A recomputation is no call, nor is a look at the model, a trace or a `vmap`."""
    is_transformed = _torch.is_functorch_active() or _torch.is_jit_tracing()
    return is_transformed or _torch.current_backward_id() >= 0 or is_isolated()


def _is_checkpointing() -> bool:
    """An autograd Function's forward turns both of autograd's modes off, and `no_grad` only one."""
    return not (_torch.is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def _telling(value: Any) -> list[Tensor]:
    """Masks and indices beside an activation would only blur its figures."""
    if type(value) is Tensor:
        return [value] if is_readable(value) else []
    tensors = list(filter(is_readable, tensors_in(value)))
    if len(tensors) < 2:
        return tensors
    floats = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return [tensor for tensor in floats if tensor.device == floats[0].device]
