"""The operators that ONNX's node tests leave out here, against onnxruntime."""

import pytest
import torch

onnx = pytest.importorskip("onnx")

from onnx import helper  # noqa: E402

import workbench as wb  # noqa: E402
from tests.support.onnx_cases import built, in_runtime, listed, make_model  # noqa: E402

generator = torch.Generator().manual_seed(0)


def codes(*shape, dtype=torch.uint8):
    return torch.randint(0, 256, shape, generator=generator).to(dtype)


def real(*shape):
    return torch.randn(shape, generator=generator)


def grid(scale, zero):
    return [torch.tensor(scale), torch.tensor(zero, dtype=torch.uint8)]


X, IN, OUT = codes(2, 4, 6, 6), grid(0.03, 120), grid(0.021, 100)
GATES = [codes(2, 3, 16), codes(2, 4, 16), real(2, 32), None, None, None, None]
GATES += [torch.full((2,), 0.003), torch.full((2,), 128, dtype=torch.uint8)] * 2
BY_UNIT = [real(2, 16).abs() / 200, torch.full((2, 16), 128, dtype=torch.uint8)]
LENGTHS = torch.tensor([4, 1, 3], dtype=torch.int32)
TOKENS, QKV = real(3, 5, 8), (real(8, 24) / 3, real(24))
IDS = torch.arange(15, dtype=torch.int32).view(3, 5) % 9
CASES = [
    ("QLinearAdd", [X, *IN, codes(4, 1, 1), *grid(0.011, 7), *OUT], {}),
    ("QLinearMul", [X, *IN, codes(6), *grid(0.011, 90), *OUT], {}),
    ("QLinearSigmoid", [X, *IN, *grid(1 / 256, 0)], {}),
    ("QLinearLeakyRelu", [X, *IN, *OUT], {"alpha": 0.2}),
    ("QLinearSoftmax", [X, *IN, *grid(1 / 256, 0)], {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", [X, *IN, *grid(1 / 256, 0)], {"axis": 2, "opset": 11}),
    ("QLinearAveragePool", [X, *IN, *OUT], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("QLinearGlobalAveragePool", [X, *IN, *OUT], {"channels_last": 1}),
    ("QLinearConcat", [*OUT, X, *IN, X, *OUT], {"axis": 1}),
    ("QLinearWhere", [X > 99, X, *IN, codes(6), *OUT, *grid(0.04, 128)], {}),
    ("QGemm", [codes(3, 5), *IN, codes(4, 5), *grid(0.002, 128)], {"transB": 1, "alpha": 0.5}),
    ("DynamicQuantizeMatMul", [real(3, 5), codes(5, 4), *grid(0.002, 128), real(4)], {}),
    ("MatMulNBits", [real(3, 40), codes(4, 3, 8), real(12)], {"K": 40, "N": 4, "block_size": 16}),
    (
        "MatMulNBits",
        [real(3, 40), codes(4, 3, 8), real(12), codes(8)],
        {"K": 40, "N": 4, "block_size": 16},
    ),
    (
        "DynamicQuantizeLSTM",
        [real(5, 2, 3), *GATES],
        {"hidden_size": 4, "direction": "bidirectional"},
    ),
    (
        "DynamicQuantizeLSTM",
        [real(5, 3, 3).cumsum(0), *GATES[:3], LENGTHS, 3 * real(2, 3, 4), None, None, *BY_UNIT * 2],
        {"hidden_size": 4, "direction": "bidirectional"},
    ),
    ("Gelu", [TOKENS], {}),
    ("BiasGelu", [TOKENS, real(8)], {}),
    ("FastGelu", [TOKENS, real(8)], {}),
    ("QuickGelu", [TOKENS], {}),
    ("FusedGemm", [real(3, 5), real(5, 4)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    (
        "FusedConv",
        [real(2, 3, 4, 4), real(5, 3, 1, 1), real(5), real(2, 5, 4, 4)],
        {"activation": "Clip", "activation_params": [0.0, 1.5]},
    ),
    ("SkipLayerNormalization", [TOKENS, real(3, 5, 8), real(8), real(8), real(8)], {}),
    ("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS, real(8)], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [IDS, IDS % 2, *real(3, 9, 8), real(8), real(8), IDS % 2], {}),
    (
        "QEmbedLayerNormalization",
        [IDS, IDS % 2, *codes(3, 9, 8), *codes(2, 8), IDS % 2, *real(5).abs() / 99, *codes(5)],
        {"epsilon": 1e-5},
    ),
    ("Attention", [TOKENS, *QKV, LENGTHS], {"num_heads": 2}),
    ("Attention", [TOKENS, *QKV, torch.cat([LENGTHS + 1, LENGTHS - 1])], {"num_heads": 2}),
    ("Attention", [TOKENS, *QKV, IDS % 2, None, real(1, 2, 5, 5)], {"num_heads": 2, "scale": 0.3}),
    ("Attention", [TOKENS, *QKV], {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 16]}),
    ("Attention", [TOKENS, *QKV, None, real(2, 3, 4, 6, 2)], {"num_heads": 4, "unidirectional": 1}),
    (
        "QAttention",
        [codes(3, 5, 8), codes(8, 24), real(24), IN[0], torch.tensor(0.002), LENGTHS, IN[1], IN[1]],
        {"num_heads": 2},
    ),
    ("LpPool", [real(2, 3, 7, 6)], {"kernel_shape": [3, 2], "strides": [2, 2], "p": 3}),
    ("LpPool", [real(2, 3, 7)], {"kernel_shape": [3], "dilations": [2], "pads": [1, 2]}),
    ("GlobalLpPool", [real(2, 3, 7, 6)], {}),
]


@pytest.mark.parametrize(("op_type", "tensors", "options"), CASES, ids=[c[0] for c in CASES])
def test_it_agrees_with_onnxruntime_and_is_written_back(op_type, tensors, options, tmp_path):
    domain = "" if "LpPool" in op_type else "com.microsoft"
    names = ["" if tensor is None else f"v{at}" for at, tensor in enumerate(tensors)]
    weights = {name: tensor for name, tensor in zip(names, tensors, strict=True) if name}
    first = next(name for name, tensor in weights.items() if tensor.ndim)
    outputs = ["y", "z"] if "Embed" in op_type or "unidirectional" in options else ["y"]
    x, node = (
        weights.pop(first),
        helper.make_node(op_type, names, outputs, domain=domain, **options),
    )
    proto = make_model([node], {first: x}, outputs, weights, domains=["com.microsoft"])
    model, (expected, *more) = built(proto, tmp_path), in_runtime(tmp_path / "model.onnx", x)
    found, *others = listed(model(x))
    torch.testing.assert_close(others, more)
    atol = 1e-5 if expected.is_floating_point() else 1  # A value may round the other way.
    torch.testing.assert_close(found, expected, rtol=1e-5 * (atol < 1), atol=atol)
    assert expected.is_floating_point() or (found == expected).float().mean() > 0.95
    wb.save(model, tmp_path / "again.onnx")
    assert torch.equal(in_runtime(tmp_path / "again.onnx", x)[0], expected)
