"""Lets recurrent layers run on an accelerator wherever they run on the CPU."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def portable_rnns(modules: Iterable[nn.Module]) -> AbstractContextManager[Any]:
    """A context for a forward pass. It costs nothing unless a recurrent layer is off the CPU."""
    layers = (module for module in modules if isinstance(module, nn.RNNBase | nn.RNNCellBase))
    weights = (weight for layer in layers for weight in layer.parameters())
    return nullcontext() if all(w.is_cpu or w.is_meta for w in weights) else PortableRNNs()


class PortableRNNs(TorchFunctionMode):
    """Keeps a packed sequence's lengths on the CPU, and gives cuDNN a backward in eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            # They came to the device with the rest of the batch, where a mask may need them.
            args = (args[0], args[1].cpu(), *args[2:])
        elif func in _KERNELS and not kwargs and torch.is_grad_enabled():
            # The dropout rate is followed by the train flag. Training without dropout computes
            # what eval mode does, and keeps what cuDNN needs for the backward pass.
            at = 5 if isinstance(args[3], bool) else 6  # A packed call also has batch sizes.
            if not args[at + 1]:
                args = (*args[:at], 0.0, True, *args[at + 2 :])
        return func(*args, **kwargs or {})
