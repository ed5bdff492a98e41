"""The operators of statically and dynamically quantised models, ONNX's and onnxruntime's.

Products are summed exactly, and every other operator works on the dequantised values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.quantisation import (
    conv_integer,
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
)
from workbench.catalog.onnx.recurrent import Direction, Words, lstm
from workbench.catalog.onnx.reductions import across
from workbench.catalog.onnx.types import (
    Bool,
    Fixed,
    Float,
    Floats,
    Integer,
    Ints,
    axis_of,
    required,
    unsupported,
    wrong_shape,
)
from workbench.catalog.onnx.windows import AutoPad, average_pool, global_average_pool

_MICROSOFT: Any = {"domain": "com.microsoft", "differentiable": False}


def _codes(steps: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """Multiples of a scale as integers, of the zero point's type or else of that of `like`."""
    dtype = (like if zero is None else zero).dtype
    codes = steps.round() if zero is None else steps.round() + zero.reshape(())
    return codes.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("QLinearConv", differentiable=False)
def qlinear_conv(
    x: Integer,
    x_scale: Fixed,
    x_zero_point: Integer,
    w: Integer,
    w_scale: Fixed,
    w_zero_point: Integer,
    y_scale: Fixed,
    y_zero_point: Integer,
    B: Integer | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    window: Any = {"strides": strides, "pads": pads, "dilations": dilations, "auto_pad": auto_pad}
    sums = conv_integer(x, w, x_zero_point, w_zero_point, group=group, **window)
    by_channel = -1, *[1] * (x.ndim - 2)
    sums = sums if B is None else sums + B.view(by_channel)
    return _codes(sums * (x_scale * w_scale / y_scale).view(by_channel), y_zero_point, x)


@operator("QLinearMatMul", differentiable=False)
def qlinear_matmul(
    a: Integer,
    a_scale: Fixed,
    a_zero_point: Integer,
    b: Integer,
    b_scale: Fixed,
    b_zero_point: Integer,
    y_scale: Fixed,
    y_zero_point: Integer,
) -> Tensor:
    by_row = a_scale[:, None] if a_scale.ndim == 1 < len(a_scale) else a_scale
    scale = by_row.float() * b_scale.float() / y_scale.float()
    return _codes(matmul_integer(a, b, a_zero_point, b_zero_point) * scale, y_zero_point, a)


@operator("QGemm", **_MICROSOFT)
def qgemm(
    A: Integer,
    a_scale: Fixed,
    a_zero_point: Integer,
    B: Integer,
    b_scale: Fixed,
    b_zero_point: Integer,
    C: Integer | None = None,
    y_scale: Fixed | None = None,
    y_zero_point: Integer | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(A.T if transA else A, B.T if transB else B, a_zero_point, b_zero_point)
    sums, scale = sums if C is None else sums + C, alpha * a_scale * b_scale
    return sums * scale if y_scale is None else _codes(sums * (scale / y_scale), y_zero_point, A)


def _on_two_quantised(
    apply: Callable[[Tensor, Tensor], Tensor],
    A: Integer,
    A_scale: Fixed,
    A_zero_point: Integer | None = None,
    B: Integer | None = None,
    B_scale: Fixed | None = None,
    B_zero_point: Integer | None = None,
    C_scale: Fixed | None = None,
    C_zero_point: Integer | None = None,
) -> Tensor:
    a, b = _value("A", A, A_scale, A_zero_point), _value("B", B, B_scale, B_zero_point)
    return _codes(apply(a, b) / required("C_scale", C_scale), C_zero_point, A)


operator("QLinearAdd", **_MICROSOFT)(partial(_on_two_quantised, torch.add))
operator("QLinearMul", **_MICROSOFT)(partial(_on_two_quantised, torch.mul))


def _value(name: str, codes: Tensor | None, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    return dequantize_linear(required(name, codes), required(f"{name}_scale", scale), zero)


@operator("QLinearSigmoid", **_MICROSOFT)
def qlinear_sigmoid(
    X: Integer,
    X_scale: Fixed,
    X_zero_point: Integer | None = None,
    Y_scale: Fixed | None = None,
    Y_zero_point: Integer | None = None,
) -> Tensor:
    Y = dequantize_linear(X, X_scale, X_zero_point).sigmoid()
    return _codes(Y / required("Y_scale", Y_scale), Y_zero_point, X)


@operator("QLinearLeakyRelu", **_MICROSOFT)
def qlinear_leaky_relu(
    X: Integer,
    X_scale: Fixed,
    X_zero_point: Integer | None = None,
    Y_scale: Fixed | None = None,
    Y_zero_point: Integer | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    Y = F.leaky_relu(dequantize_linear(X, X_scale, X_zero_point), alpha)
    return _codes(Y / required("Y_scale", Y_scale), Y_zero_point, X)


@operator("QLinearSoftmax", **_MICROSOFT)
def qlinear_softmax(
    X: Integer,
    X_scale: Fixed,
    x_zero_point: Integer | None = None,
    y_scale: Fixed | None = None,
    y_zero_point: Integer | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    Y = across(torch.softmax, dequantize_linear(X, X_scale, x_zero_point), axis=axis, opset=opset)
    # onnxruntime takes the whole number of steps that go into 1.
    return _codes(Y * required("y_scale", y_scale).reciprocal().floor(), y_zero_point, X)


@operator("QLinearAveragePool", **_MICROSOFT)
def qlinear_average_pool(
    X: Integer,
    x_scale: Fixed,
    x_zero_point: Integer | None = None,
    y_scale: Fixed | None = None,
    y_zero_point: Integer | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    ceil_mode: int = 0,
    auto_pad: AutoPad = "NOTSET",
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    x = dequantize_linear(X.movedim(-1, 1) if channels_last else X, x_scale, x_zero_point)
    window: Any = {"strides": strides, "pads": pads, "ceil_mode": ceil_mode, "auto_pad": auto_pad}
    Y = average_pool(x, kernel_shape=kernel_shape, count_include_pad=count_include_pad, **window)
    Y = Y.movedim(1, -1) if channels_last else Y
    return _codes(Y / required("y_scale", y_scale), y_zero_point, X)


@operator("QLinearGlobalAveragePool", **_MICROSOFT)
def qlinear_global_average_pool(
    X: Integer,
    x_scale: Fixed,
    x_zero_point: Integer,
    y_scale: Fixed,
    y_zero_point: Integer,
    *,
    channels_last: int = 0,
) -> Tensor:
    x = dequantize_linear(X.movedim(-1, 1) if channels_last else X, x_scale, x_zero_point)
    Y = global_average_pool(x)
    return _codes((Y.movedim(1, -1) if channels_last else Y) / y_scale, y_zero_point, X)


@operator("QLinearConcat", **_MICROSOFT)
def qlinear_concat(Y_scale: Fixed, Y_zero_point: Integer, *inputs: Fixed, axis: int) -> Tensor:
    """Each tensor among the inputs is followed by its scale and its zero point."""
    if len(inputs) % 3:
        raise wrong_shape("inputs_0", "each tensor needs a scale and a zero point")
    parts = [dequantize_linear(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return _codes(torch.cat(parts, axis_of(axis, parts[0].ndim)) / Y_scale, Y_zero_point, inputs[0])


@operator("QLinearWhere", **_MICROSOFT)
def qlinear_where(
    condition: Bool,
    X: Integer,
    x_scale: Fixed,
    x_zero_point: Integer,
    Y: Integer,
    y_scale: Fixed,
    y_zero_point: Integer,
    z_scale: Fixed,
    z_zero_point: Integer,
) -> Tensor:
    x, y = dequantize_linear(X, x_scale, x_zero_point), dequantize_linear(Y, y_scale, y_zero_point)
    return _codes(torch.where(condition, x, y) / z_scale, z_zero_point, X)


operator("QuantizeLinear", **_MICROSOFT)(quantize_linear)
operator("DequantizeLinear", domain="com.microsoft")(dequantize_linear)


@operator("DynamicQuantizeMatMul", **_MICROSOFT)
def dynamic_quantize_matmul(
    A: Float,
    B: Integer,
    b_scale: Fixed,
    b_zero_point: Integer | None = None,
    bias: Float | None = None,
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(A)
    product = matmul_integer(codes, B, zero, b_zero_point) * (scale * b_scale)
    return product if bias is None else product + bias


@operator("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    A: Float,
    B: Integer,
    scales: Fixed,
    zero_points: Fixed | None = None,
    g_idx: Integer | None = None,
    bias: Float | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """B has the weights of N outputs in blocks of `block_size`, with several in each byte."""
    if g_idx is not None or bits not in (2, 4, 8):
        raise unsupported("bits", "it takes 2, 4 or 8 bits, in blocks that are in order")
    blocks = -(-K // block_size)

    def unpacked(packed: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
        numbers: Tensor = (packed.reshape(N, -1, 1) >> shifts) & (2**bits - 1)
        return numbers.flatten(1).to(A.dtype)

    steps = unpacked(B).view(N, blocks, block_size)
    if zero_points is None:
        steps = steps - 2 ** (bits - 1)
    elif zero_points.is_floating_point():
        steps = steps - zero_points.reshape(N, blocks, 1)
    else:
        steps = steps - unpacked(zero_points)[:, :blocks, None]
    return F.linear(A, (steps * scales.reshape(N, blocks, 1)).flatten(1)[:, :K], bias)


@operator("DynamicQuantizeLSTM", outputs=3, **_MICROSOFT)
def dynamic_quantize_lstm(
    X: Float,
    W: Integer,
    R: Integer,
    B: Float | None = None,
    sequence_lens: Integer | None = None,
    initial_h: Fixed | None = None,
    initial_c: Fixed | None = None,
    P: Float | None = None,
    W_scale: Fixed | None = None,
    W_zero_point: Integer | None = None,
    R_scale: Fixed | None = None,
    R_zero_point: Integer | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    input_forget: int = 0,
    activations: Words | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """The inputs of all steps are rounded to 8 bits on one scale, and each state on its own."""

    def weight(name: str, codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        given = required(f"{name}_zero_point", zero), required(f"{name}_scale", scale)
        zero, scale = (each[:, None] if each.ndim > 1 else each[:, None, None] for each in given)
        return ((codes.to(X.dtype) - zero) * scale).mT

    def rounded(values: Tensor) -> Tensor:
        # The gradient passes as if nothing were rounded.
        return dequantize_linear(*dynamic_quantize_linear(values)) + (values - values.detach())

    return lstm(
        rounded,
        X,
        weight("W", W, W_scale, W_zero_point),
        weight("R", R, R_scale, R_zero_point),
        B,
        sequence_lens,
        initial_h,
        initial_c,
        P,
        hidden_size=hidden_size,
        direction=direction,
        input_forget=input_forget,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
    )
