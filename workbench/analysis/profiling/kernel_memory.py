"""The memory that real kernels take beyond their results, which the meta device does not show."""

import re
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.execution.fake import TensorMeta, aten
from workbench.memory import size_of

LSTM = aten.mkldnn_rnn_layer.default
_LSTM_BACKWARD = aten.mkldnn_rnn_layer_backward.default
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
# These work on a contiguous copy of their first operand.
_CONTIGUOUS = (
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
# These take a gradient in either memory format, but copy a broadcast one.
_DENSE = re.compile(r".*(pool|upsample|group_norm).*_backward")
_PAGE, _CACHE_LINE = 4096, 64


def workspace(func: Any, args: Any, kwargs: Any, result: Any, *, for_cuda: bool) -> int:
    """The bytes that a kernel takes only while it runs."""
    if func in _PRODUCTS:  # They copy a broadcast matrix, such as the gradient of a sum.
        return size_of(matrix for matrix in args[-2:] if 0 in matrix.stride()[-2:])
    if func in _CONTIGUOUS:
        return _contiguous_copy(args[0])
    if _DENSE.match(func.__name__) and args[0] is not None and 0 in args[0].stride():
        return _contiguous_copy(args[0])
    if for_cuda:
        return 0
    # The rest are oneDNN's kernels, which copy their operands into layouts of its own.
    if func in _CONVOLUTIONS:
        return size_of((*args[:2], result) if isinstance(result, Tensor) else args[:3])
    if func is aten.gelu_backward.default and kwargs.get("approximate", "none") == "none":
        return _contiguous_copy(args[0]) if args[1].is_contiguous() else 0
    if func in (LSTM, _LSTM_BACKWARD):
        x, input_weight, hidden_weight = args[:3]
        gates = _array(len(x) * x.shape[1], len(input_weight), x.itemsize)
        gradient = 0 if func is LSTM or args[10] is None else _contiguous_copy(args[10])
        return gates + size_of((input_weight, hidden_weight)) + gradient
    return 0


def lstm_reserve(x: Tensor, hidden_weight: Tensor) -> TensorMeta:
    """What oneDNN keeps of one layer and direction for the backward pass."""
    (steps, batch, inputs), hidden = x.shape, hidden_weight.shape[1]
    # States are kept for the layer's input and its output, before and after every step.
    states, widest = 2 * (steps + 1) * batch, max(inputs, hidden)
    gates = _array(steps * batch, 4 * hidden, x.itemsize)
    outputs = _array(steps * batch, hidden, x.itemsize)
    hidden_states, gradients = _array(states, widest, x.itemsize), _array(states, widest, 4)
    cell_states = _round_up(states * hidden * 4, _PAGE)
    size = gates + outputs + hidden_states + 2 * gradients + 2 * cell_states
    return TensorMeta((size * torch.is_grad_enabled(),), (1,), torch.uint8)


def is_copied_view(func: Any) -> bool:
    """Whether this takes the gradient of a view that was changed in place back to its base.

    For real tensors that is a copy. For fake ones, autograd replays the view instead.
    """
    node = _torch.current_autograd_node() if func is aten.view.default else None
    if node is None or node.name() != "ViewBackward0":
        return False
    return bool(node.next_functions[0][0].name() == "torch::autograd::CopySlices")


def _contiguous_copy(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else tensor.numel() * tensor.itemsize


def _array(rows: int, columns: int, itemsize: int) -> int:
    """oneDNN pads a row to whole cache lines, and by one more if rows would share a cache set."""
    row = _round_up(columns * itemsize, _CACHE_LINE)
    return _round_up(rows * (row + _CACHE_LINE * (row // itemsize % 256 == 0)), _PAGE)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
