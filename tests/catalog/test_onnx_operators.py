"""Operators and opsets that ONNX's own cases leave out, against onnxruntime; and their errors."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import helper

import workbench as wb
from tests.support.onnx_cases import assert_agrees, built, in_runtime, make_model

ONE_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def r(*shape):
    return torch.randn(shape)


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def one_node(op, *inputs, opset=20, outputs=1, domain="", held=False, **attributes):
    """With `held`, all inputs but the first are initialisers."""
    named = {f"x{at}": x for at, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(op, names, results, name="node", domain=domain, **attributes)
    weights = {name: named.pop(name) for name in list(named)[1:]} if held else {}
    return make_model([node], named, results, weights, opset, [domain] * bool(domain)), list(
        named.values()
    )


def agree(folder, *args, **settings):
    for held in (False, True):
        proto, inputs = one_node(*args, held=held, **settings)
        model = built(proto, folder)
        assert_agrees(model, folder / "model.onnx", *inputs)
        wb.save(model, folder / "again.onnx")
        assert_agrees(model, folder / "again.onnx", *inputs)


BYTES = torch.arange(24, dtype=torch.uint8).view(4, 6) * 9
LENGTHS = ints(5, 2, 3, dtype=torch.int32)
CASES = {
    "Softmax 11": lambda: (("Softmax", r(2, 3, 4)), {"opset": 11}),
    "LogSoftmax 11": lambda: (("LogSoftmax", 9 * r(2, 3, 4)), {"opset": 11, "axis": 0}),
    "Clip 10": lambda: (("Clip", r(9)), {"opset": 10, "min": -0.1}),
    "Clip": lambda: (("Clip", r(9), None, torch.tensor(0.2)), {}),
    "Pad 10": lambda: (("Pad", r(2, 3)), {"opset": 10, "pads": [0, 1, 1, 2], "value": 3.0}),
    "Slice 9": lambda: (("Slice", r(4, 5)), {"opset": 9, "starts": [1], "ends": [-1], "axes": [1]}),
    "TopK 9": lambda: (("TopK", r(4, 5)), {"opset": 9, "k": 2, "outputs": 2}),
    "Split 11": lambda: (("Split", r(5, 2)), {"opset": 11, "split": [2, 3], "outputs": 2}),
    "Squeeze 11": lambda: (("Squeeze", r(1, 2, 1)), {"opset": 11, "axes": [-1]}),
    "ReduceSum 11": lambda: (("ReduceSum", r(2, 3)), {"opset": 11, "axes": [1], "keepdims": 0}),
    "ReduceLogSumExp 11": lambda: (("ReduceLogSumExp", r(2, 3)), {"opset": 11, "axes": [1]}),
    "ReduceLogSum": lambda: (("ReduceLogSum", r(2, 3).exp(), ints(0)), {}),
    "ReduceL1": lambda: (("ReduceL1", r(2, 3)), {}),
    "Dropout 10": lambda: (("Dropout", r(2, 3)), {"opset": 10, "ratio": 0.3}),
    "Resize 10": lambda: (("Resize", r(1, 1, 4, 5), torch.tensor([1, 1, 1.5, 0.6])), {"opset": 10}),
    "Resize 11": lambda: (
        ("Resize", r(1, 1, 4, 5), r(0), r(0), ints(1, 1, 7, 3)),
        {"opset": 11, "mode": "linear"},
    ),
    "Upsample": lambda: (("Upsample", r(1, 1, 2, 2), torch.tensor([1.0, 1, 2, 3])), {"opset": 9}),
    "GridSample 16": lambda: (
        ("GridSample", r(1, 2, 4, 4), r(1, 3, 3, 2)),
        {"opset": 16, "mode": "bilinear"},
    ),
    "BatchNormalization 7": lambda: (
        ("BatchNormalization", r(2, 3, 4), r(3), r(3), r(3), r(3).exp()),
        {"opset": 7, "spatial": 1},
    ),
    "SplitToSequence": lambda: (("SplitToSequence", r(5, 2), torch.tensor(2)), {}),
    "LSTM": lambda: (
        (
            "LSTM",
            r(5, 3, 2),
            r(2, 16, 2),
            r(2, 16, 4),
            r(2, 32),
            LENGTHS,
            r(2, 3, 4),
            r(2, 3, 4),
            r(2, 12),
        ),
        {"hidden_size": 4, "direction": "bidirectional", "outputs": 3, "clip": 2.0},
    ),
    "LSTM, coupled": lambda: (
        ("LSTM", r(5, 3, 2), r(1, 16, 2), r(1, 16, 4)),
        {
            "hidden_size": 4,
            "input_forget": 1,
            "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
            "activation_alpha": [0.3, 0.1],
            "activation_beta": [0.4],
        },
    ),
    "GRU": lambda: (
        ("GRU", r(5, 3, 2), r(1, 12, 2), r(1, 12, 4), r(1, 24), LENGTHS),
        {"hidden_size": 4, "direction": "reverse", "linear_before_reset": 1, "outputs": 2},
    ),
    "microsoft FusedMatMul": lambda: (
        ("FusedMatMul", r(2, 4, 3), r(2, 5, 4)),
        {"domain": "com.microsoft", "transA": 1, "transB": 1, "alpha": 0.5},
    ),
    "microsoft MatMulIntegerToFloat": lambda: (
        (
            "MatMulIntegerToFloat",
            BYTES,
            BYTES.T.contiguous(),
            torch.tensor([0.1]),
            r(4),
            BYTES[0, 2:3],
            BYTES[0, :4],
            r(4),
        ),
        {"domain": "com.microsoft"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnxruntime(name, tmp_path):
    args, settings = CASES[name]()
    agree(tmp_path, *args, **settings)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@ONE_FOLDER
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    pairs(7, 10),
    pairs(2, 3),
    pairs(1, 2),
    pairs(1, 2),
    pairs(0, 1),
    pairs(0, 1),
    st.sampled_from(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]),
    pairs(0, 1),
)
def test_windows(tmp_path, op, size, kernel, strides, dilations, before, after, auto_pad, flags):
    window = {"kernel_shape": kernel, "strides": strides, "auto_pad": auto_pad}
    window |= {"pads": before + after, "dilations": dilations} if auto_pad == "NOTSET" else {}
    if op.startswith("Conv"):
        bias = r(4 if op == "Conv" else 2 + 2 * flags[0])
        weight = r(4, 2 if op != "Conv" else 4 // (1 + flags[0]), *kernel)
        agree(tmp_path, op, r(2, 4, *size), weight, bias, group=1 + flags[0], **window)
    else:
        window["ceil_mode"] = flags[0] * (auto_pad == "NOTSET")
        more = {"outputs": 1 + flags[1]} if op == "MaxPool" else {"count_include_pad": flags[1]}
        agree(tmp_path, op, r(2, 2, *size), **window, **more)


@ONE_FOLDER
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.lists(st.sampled_from([0.5, 0.75, 1.25, 2.0, 4.0]), min_size=2, max_size=2),
)
def test_resize(tmp_path, mode, coordinates, rounding, scales):
    ways = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    agree(tmp_path, "Resize", r(1, 2, 8, 4), None, torch.tensor([1, 1, *scales]), **ways)


@ONE_FOLDER
@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([-3, -1, 1, 2, 2**40]))
def test_slice(tmp_path, start, end, step):
    agree(tmp_path, "Slice", r(2, 6), ints(start), ints(end), ints(-1), ints(step))


def test_sequences(tmp_path):
    node = helper.make_node
    nodes = [
        node("SequenceEmpty", [], ["none"]),
        node("SequenceInsert", ["none", "a"], ["one"]),
        node("SequenceInsert", ["one", "b", "first"], ["two"]),
        node("SequenceConstruct", ["a", "b", "a"], ["three"]),
        node("SequenceErase", ["three", "first"], ["fewer"]),
        node("SequenceAt", ["fewer", "first"], ["at"]),
        node("SequenceLength", ["fewer"], ["length"]),
        node("ConcatFromSequence", ["two"], ["stack"], axis=-1, new_axis=1),
        node("ConcatFromSequence", ["fewer"], ["joined"], axis=0),
    ]
    inputs, outputs = {"a": r(2, 3), "b": r(2, 3)}, ["at", "length", "stack", "joined"]
    model = built(make_model(nodes, inputs, outputs, {"first": torch.tensor(0)}), tmp_path)
    assert_agrees(model, tmp_path / "model.onnx", *inputs.values())


@pytest.mark.parametrize(
    "op", ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)
def test_random_operators_draw_as_onnxruntime_does(op, tmp_path):
    spread = {"mean": 3.0, "scale": 2.0} if "Normal" in op else {"low": 2.0, "high": 5.0}
    where = ([r(200, 100)], {}) if "Like" in op else ([], {"shape": [200, 100]})
    proto, inputs = one_node(op, *where[0], dtype=11, **spread, **where[1])
    model = built(proto, tmp_path)
    found, (expected,) = model(*inputs), in_runtime(tmp_path / "model.onnx", *inputs)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    torch.testing.assert_close(torch.std_mean(found), torch.std_mean(expected), atol=0.1, rtol=0)
    assert not torch.equal(found, model(*inputs))
    assert not wb.kinds().at[f"onnx.{op}", "deterministic"]


FUSED = {
    "AddSoftmax": (
        "",
        lambda: (r(2, 4), r(4)),
        lambda a, b: (a + b).exp() / (a + b).exp().sum(1, True),
    ),
    "FusedMatMul": ("alpha=3", lambda: (r(2, 4), r(4, 3), r(3)), lambda a, b, c: 3 * a.mm(b) + c),
    "MatMulIntegerToFloat": (
        "",
        lambda: (BYTES, BYTES.T, BYTES[0, 1], BYTES[0, 2], r(4)),
        lambda a, b, p, q, scale: (a.int() - p.int()).mm(b.int() - q.int()) * scale,
    ),
    "RmsNormalization": (
        "axis=1, epsilon=0.5",
        lambda: (r(2, 3, 4), r(3, 4)),
        lambda x, scale: x / ((x**2).mean((1, 2), True) + 0.5).sqrt() * scale,
    ),
    "Silu": ("", lambda: (r(5),), lambda x: x / (1 + (-x).exp())),
    "Swish": ("beta=2", lambda: (r(5),), lambda x: x / (1 + (-2 * x).exp())),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_operators(name):
    options, make, expected = FUSED[name]
    inputs = make()
    torch.testing.assert_close(
        wb.build([(0, f"onnx.{name}", "", options)])(*inputs), expected(*inputs)
    )


def test_the_domain_decides_which_fused_operator_it_is(tmp_path):
    def module(op, domain):
        return type(built(one_node(op, r(2, 2), r(2, 2), domain=domain)[0], tmp_path)[0]).__name__

    assert module("FusedMatMul", "workbench") == "OnnxFusedMatMul"
    assert module("FusedMatMul", "com.microsoft") == "OnnxMicrosoftFusedMatMul"
    assert module("FusedMatMul", "other") == module("Add", "other") == "OnnxUnknown"


@pytest.mark.parametrize(
    ("args", "settings", "said"),
    [
        (
            ("Add", r(2), ints(1, 2)),
            {},
            r"Input 1 \(B\) has the wrong type: torch.int64, not float",
        ),
        (("Gather", r(2), r(1)), {}, r"Input 1 \(indices\) has the wrong type"),
        (("SequenceLength", r(2)), {}, r"Input 0 .* wrong type: torch.float32, not a sequence"),
        (("MatMul", r(2, 3), r(4, 5)), {}, r"Incompatible shapes, .*input 1 \(B\) is 4×5"),
        (("Conv", r(1, 3, 4), r(2, 3, 1, 1)), {}, r"Input 0 \(X\) has an incompatible shape"),
        (("Conv", r(1, 3, 4)), {}, r"Input 1 \(W\) is missing"),
        (("Where", r(2) > 0, None, r(2)), {}, r"Input 1 \(X\) is missing"),
        (("Relu", r(2), r(2)), {}, "Wrong number of inputs"),
        (("Gather", r(2), ints(0, 5)), {}, r"Input 1 \(indices\) has an invalid value: 5 is out"),
        (("Reshape", r(4), ints(-1, -1)), {}, r"Input 1 \(shape\) has an invalid value"),
        (("Softmax", r(4)), {"axis": 3}, "Its axis has an invalid value"),
        (
            ("Conv", r(1, 1, 2, 2, 2, 2), r(1, 1, 1, 1, 1, 1)),
            {},
            "Input 0 .* valid but not supported",
        ),
        (("Cast", r(2)), {"to": 8}, "not supported"),
    ],
)
def test_an_error_names_the_row_the_input_and_the_cause(args, settings, said, tmp_path):
    proto, inputs = one_node(*args, **settings)
    with pytest.raises(wb.TableError, match=f'(?i)row "node": .*{said}'):
        built(proto, tmp_path)(*inputs)
