"""Fused operators: our own, and two of onnxruntime's with their names but other meanings."""

from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.quantisation import matmul_integer
from workbench.catalog.onnx.types import Fixed, Float, Integer, OperatorError, axis_of

OURS = "workbench"


@operator("AddSoftmax", domain=OURS)
def add_softmax(a: Float, b: Float) -> Tensor:
    """`softmax(a + b)` over the last axis."""
    return (a + b).softmax(-1)


@operator("FusedMatMul", domain=OURS)
def fused_matmul(a: Float, b: Float, bias: Float | None = None, *, alpha: float = 1.0) -> Tensor:
    """`alpha * (a @ b) + bias`."""
    return alpha * (a @ b) + (0 if bias is None else bias)


@operator("MatMulIntegerToFloat", domain=OURS, differentiable=False)
def matmul_integer_to_float(
    a: Integer,
    b: Integer,
    a_zero_point: Integer | None = None,
    b_zero_point: Integer | None = None,
    scale: Fixed | None = None,
) -> Tensor:
    """`((a - a_zero_point) @ (b - b_zero_point)) * scale`."""
    if scale is None:
        raise OperatorError("scale", "is missing")
    return matmul_integer(a, b, a_zero_point, b_zero_point).float() * scale


@operator("RmsNormalization", domain=OURS)
def rms_normalization(x: Float, scale: Float, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over all axes from `axis` on."""
    return F.rms_norm(x, list(x.shape[axis_of(axis, x.ndim) :]), eps=epsilon) * scale


@operator("Silu", domain=OURS)
def silu(x: Float) -> Tensor:
    """`x * sigmoid(x)`."""
    return F.silu(x)


@operator("Swish", domain=OURS)
def swish(x: Float, *, beta: float = 1.0) -> Tensor:
    """`x * sigmoid(beta * x)`."""
    return x * (beta * x).sigmoid()


@operator("FusedMatMul", domain="com.microsoft")
def microsoft_fused_matmul(
    A: Float,
    B: Float,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """That of the domain com.microsoft, which transposes and has no bias."""
    A, B = A.movedim(0, -2) if transBatchA else A, B.movedim(0, -2) if transBatchB else B
    return alpha * ((A.mT if transA and A.ndim > 1 else A) @ (B.mT if transB and B.ndim > 1 else B))


@operator("MatMulIntegerToFloat", domain="com.microsoft", differentiable=False)
def microsoft_matmul_integer_to_float(
    A: Integer,
    B: Integer,
    a_scale: Fixed,
    b_scale: Fixed,
    a_zero_point: Integer | None = None,
    b_zero_point: Integer | None = None,
    bias: Float | None = None,
) -> Tensor:
    """That of the domain com.microsoft, which has two scales and a bias."""
    product = matmul_integer_to_float(A, B, a_zero_point, b_zero_point, a_scale * b_scale)
    return (product + (0 if bias is None else bias)).to(a_scale.dtype)
