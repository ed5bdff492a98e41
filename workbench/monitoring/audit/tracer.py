"""Traces a few steps of a loop whenever it does something new, and has the checks read them.

Something new is a call from another line or in another mode, as the first validation is. In all
other steps, an event costs only the look at its call stack.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench import _torch
from workbench.execution.calls import module_paths
from workbench.model.distributed import is_sharded
from workbench.monitoring.audit import gradients, modes, updates, wiring
from workbench.monitoring.audit.clipping import clips
from workbench.monitoring.audit.context import Context
from workbench.monitoring.audit.layers import norms_in_eval
from workbench.monitoring.audit.stacks import Stack, call_stack, is_own_loop
from workbench.monitoring.audit.trace import Event, Forward, Trace
from workbench.monitoring.audit.window import Window
from workbench.monitoring.events import LoopObserver
from workbench.monitoring.passes import is_checkpointing
from workbench.monitoring.stepping import parameter_ids, steps_under_way

_CHECKS = (*gradients.CHECKS, *wiring.CHECKS, *modes.CHECKS, *updates.CHECKS)
# How many updates of each optimiser are traced at the start, and after something new.
_FIRST_UPDATES, _LATER_UPDATES = 7, 3
# A loop that never does the same thing twice stops counting as new at some point.
_MAX_SIGNATURES = 256


class Tracer(LoopObserver):
    """Decides when a window of events is traced, fills it, and adds the checks' facts."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # By an event's kind, stack and modes: the stack, which keeps its ids unique.
        self._signatures: dict[Any, Stack] = {}
        self._own_signatures: set[Any] = set()
        # By an event's kind and modes, the stack that the user's loop last had there.
        self._familiar: dict[Any, Stack] = {}
        self._window: Window | None = None
        self._is_open = False
        self._checked: tuple[Window, Any] | None = None
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # A hash of each set of weights that an optimiser has stepped.
        self._optimizers: set[int] = set()
        # The ids of the weights that those with the model's have stepped.
        self._updated: set[int] = set()
        self._has_watched = bool(context.optimizers())
        self._updates, self._next_routine = 0, 64
        self._last_update: Stack = ()
        self._empty_step: Event | None = None
        self._is_updating: Optimizer | None = None
        model = context.model()
        # By module: the mode of its latest call with a graph, and of that before the last update.
        self._modes: dict[int, bool] = {}
        self._trained_modes = (
            {id(m): m.training for m in model.modules()} if model is not None else {}
        )
        self._in_eval = norms_in_eval(module_paths(model)) if model is not None else set()
        self._on_clip = partial(context.guard.protect, self._clipped)
        clips.add(self._on_clip)

    def forward_began(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        has_graph = torch.is_grad_enabled() or is_checkpointing()
        if has_graph:
            self._modes[id(module)] = module.training
        stack = call_stack()
        window, is_new = self._notice(stack, type(module), module.training, has_graph)
        if window:
            was_training = self._trained_modes.get(id(module), module.training)
            window.forward_began(stack, module, args, (has_graph, is_new, was_training))

    def forward_ended(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._is_open and self._window:
            self._window.forward_ended(output)

    def loss_scaled(self, scaler: GradScaler, given: Any, scaled: Any) -> None:
        if self._is_open and self._window:
            self._window.loss_scaled()

    def backward_began(self, losses: Sequence[Tensor]) -> None:
        self._context.position = threading.get_ident(), (stack := call_stack())
        if window := self._notice(stack, "backward")[0]:
            window.backward_began(stack, losses)

    def backward_ended(self, losses: Sequence[Tensor]) -> None:
        self._context.transfers.poll()  # In a loop that never steps, nothing else would.
        if self._is_open and (window := self._window) and window.backward_ended():
            if window.backwards >= (4096 if self._has_watched else 256):
                self._is_open = False
            if not self._is_open or window.backwards in (8, gradients.MANY_DISCARDED + 1):
                self._check(is_over=False)

    def gradients_returned(self) -> None:
        if self._is_open and self._window:
            self._window.follows_grad = True

    def gradients_unscaled(self, optimizer: Optimizer) -> None:
        if self._is_open and self._window:
            self._window.unscaled(optimizer)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and not self._is_inside_update():
            self._begin_update(optimizer, is_skipped=False)
            self._is_updating = optimizer

    def after_update(self, optimizer: Optimizer) -> None:
        if self._is_updating is optimizer:
            self._is_updating = None
            self._end_update()

    def update_skipped(self, optimizer: Optimizer) -> None:
        is_known = optimizer in self._stepped or optimizer in self._context.optimizers()
        if is_known or not self._has_watched:
            self._begin_update(optimizer, is_skipped=True)
            self._end_update()

    def other_stepped(self, optimizer: Optimizer) -> None:
        if self._is_open:
            self._optimizers.add(hash(frozenset(parameter_ids(optimizer))))
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            if all(p.grad is None for p in parameters):
                self._empty_step = Event(step=self._context.timeline.steps, stack=call_stack())

    def collect(self) -> None:
        if self._window:
            self._check(is_over=self._context.is_over())

    def close(self) -> None:
        clips.remove(self._on_clip)
        self._check(is_over=True)
        self._window, self._is_open, self._is_updating = None, False, None

    def _clipped(self, clipped: Sequence[Tensor], limit: float) -> None:
        if self._is_open and self._window and not self._is_inside_update():
            self._window.clipped(call_stack(), clipped, float(limit))

    def _is_inside_update(self) -> bool:
        """What an optimiser does itself, as L-BFGS does with its closure, is not the loop's."""
        if self._is_updating and self._is_updating not in steps_under_way():
            self._is_updating = None  # Its step ended in an error.
        return self._is_updating is not None

    def _notice(self, stack: Stack, *kind: Any) -> tuple[Window | None, bool]:
        """The window that an event belongs in, if any, and whether it is something new."""
        if self._is_inside_update():
            return None, False
        if self._familiar.get(kind) is stack:
            return (self._window if self._is_open else None), False
        signature = kind, *((id(code), line) for code, line in stack)
        is_new = signature not in self._signatures and len(self._signatures) < _MAX_SIGNATURES
        if is_new:
            self._signatures[signature] = stack
            if is_own_loop(stack):
                self._own_signatures.add(signature)
        if signature in self._own_signatures:
            self._is_open = False
        else:
            self._familiar[kind] = stack
            if is_new:
                self._open()
        return (self._window if self._is_open else None), is_new

    def _open(self) -> None:
        model = self._context.model()
        rows = module_paths(model) if model is not None else []
        if not self._is_open:
            # FSDP keeps changing which tensors are the parameters.
            if is_sharded(module for _, module in rows):
                return
            self._window, self._is_open = (
                Window(self._context, self._last_update, self._in_eval),
                True,
            )
        assert self._window
        self._window.extend(_LATER_UPDATES if self._updates else _FIRST_UPDATES)

    def _begin_update(self, optimizer: Optimizer, *, is_skipped: bool) -> None:
        stack = call_stack()
        if not self._context.position[1]:
            self._context.position = threading.get_ident(), stack
        if _torch.current_backward_id() >= 0:
            self._is_open = False  # An optimiser that steps in a gradient's hook has no order.
            self._window = None
        else:
            last = optimizer.param_groups[-1]["params"][-1:]
            # A gradient that stops coming is new too: the loop may have replaced the model.
            window = self._notice(stack, "update", any(p.grad is None for p in last))[0]
            if window:
                window.update_began(stack, optimizer, is_skipped=is_skipped)
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            # Otherwise it takes over from another, as when more layers are unfrozen.
            if self._updated.isdisjoint(ids := parameter_ids(optimizer)):
                self._optimizers.add(hash(frozenset(ids)))
            self._updated |= ids
            self._context.timeline.drop_fact("no_step")
            self._context.timeline.drop_fact("only_forward")
        self._last_update = stack

    def _end_update(self) -> None:
        self._updates += 1
        self._trained_modes |= self._modes
        if self._is_open and (window := self._window):
            self._is_open = window.update_ended()
            if not self._is_open or window.updates in (1, 3):
                self._check(is_over=False)
        elif self._updates >= self._next_routine and not is_own_loop(self._last_update):
            self._next_routine = 4 * self._updates
            self._open()

    def _check(self, *, is_over: bool) -> None:
        if (window := self._window) is None:
            return
        state = window.backwards, window.updates, sum(map(_calls, window.events)), is_over
        if self._checked == (window, state):
            return
        self._checked = window, state
        sentinels = window.sentinels
        watched = sentinels.optimizers if sentinels else []
        trace = Trace(
            events=list(window.events),
            sentinels=sentinels.described if sentinels else {},
            idle=[keys for ids, keys in watched if ids.isdisjoint(self._updated)],
            optimizers=len(self._optimizers),
            has_watched=self._has_watched,
            empty_step=None if self._updates else self._empty_step,
            frozen_norms=sentinels.frozen_norms if sentinels else ((), ""),
            earlier_update=window.earlier_update,
            is_over=is_over,
        )
        if sentinels:
            sentinels.send()
        self._context.when_arrived([], lambda _: self._apply_checks(trace))

    def _apply_checks(self, trace: Trace) -> None:
        for check in _CHECKS:
            for fact in check(trace):
                self._context.establish(fact)


def _calls(event: Event) -> int:
    return event.calls if isinstance(event, Forward) else 1
