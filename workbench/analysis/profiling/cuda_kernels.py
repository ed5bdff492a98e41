"""Makes a prediction follow CUDA, where it keeps other tensors than the CPU does."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from workbench.analysis.profiling.step import MakeOptimizer
from workbench.execution.isolation import Sandbox


class CudaKernels(TorchFunctionMode):
    """Swaps the CPU's dropout and attention for kernels that save what CUDA's do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward:
            # A mode is off during a call that it handles, and checkpoints need it in this one.
            edge, gradient = get_gradient_edge(args[0]), torch.ones_like(args[0])
            with self:
                return torch.autograd.backward([edge], [gradient])
        return _KERNELS.get(func, func)(*args, **kwargs or {})


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA keeps a mask of bytes, and the CPU one of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """CUDA's fused kernels draw their dropout again in backward. With any, the CPU has none."""
    kwargs.pop("dropout_p", None)
    if len(args) > 4:
        args = (*args[:4], 0.0, *args[5:])
    return F.scaled_dot_product_attention(*args, **kwargs)


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Its own call of attention is hidden from a mode. The eleventh argument is the dropout."""
    if not kwargs["need_weights"]:
        args = (*args[:10], 0.0, *args[11:])
    return F.multi_head_attention_forward(*args, **kwargs)


_KERNELS: dict[Any, Any] = {
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
}


def with_cuda_defaults(make: MakeOptimizer) -> MakeOptimizer:
    """On CUDA, torch's optimisers update all tensors at once, which takes more memory."""

    def make_for_cuda(sandbox: Sandbox) -> Optimizer:
        optimizer = make(sandbox)
        for group in () if isinstance(optimizer, torch.optim.Adafactor) else optimizer.param_groups:
            if group.get("foreach", False) is None and group.get("fused") is None:
                group["foreach"] = not group.get("differentiable")
        return optimizer

    return make_for_cuda
