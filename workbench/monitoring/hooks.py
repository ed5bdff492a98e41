"""Reports every module call in the process to listeners, for as long as there are any.

Hooks on the model's own modules would go into its copies and pickles, show in its table, and turn
torch's fused attention off. With one pair of global hooks, a watched model is an ordinary one.
"""

from typing import Any, Protocol

from torch import nn
from torch.compiler import is_compiling

from workbench import _torch

# Compiled code is tied to the hooks' keys. With a new handle each time, it would compile again.
_KEY: Any = -1


class Listener(Protocol):
    """Is called before and after each module's forward."""

    def enter(self, module: nn.Module, args: Any) -> None: ...

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None: ...


# They are told of a call in this order, and of its return in that of the second list.
_listeners: list[Listener] = []
_leaving: list[Listener] = []


def listen(listener: Listener, *, leaves_first: bool = False) -> None:
    """With `leaves_first`, it gets an output before any listener switches a function mode on."""
    if listener not in _listeners:
        _listeners.append(listener)
        _leaving.insert(0 if leaves_first else len(_leaving), listener)
        _torch.global_forward_hooks_with_kwargs[_KEY] = True
        _torch.global_forward_pre_hooks[_KEY] = _enter
        _torch.global_forward_hooks[_KEY] = _leave


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
        _leaving.remove(listener)
        if not _listeners:
            _torch.global_forward_pre_hooks.pop(_KEY, None)
            _torch.global_forward_hooks.pop(_KEY, None)
            _torch.global_forward_hooks_with_kwargs.pop(_KEY, None)


def _enter(module: nn.Module, args: Any) -> None:
    if not is_compiling():
        for listener in tuple(_listeners):
            listener.enter(module, args)


def _leave(module: nn.Module, *arguments_and_output: Any) -> None:
    """A call that is under way when the last listener stops comes without its `kwargs`."""
    if not is_compiling():
        for listener in tuple(_leaving):
            listener.leave(module, *arguments_and_output)
