"""ONNX operators on a device without float64, and under another default device."""

import pytest
import torch

pytest.importorskip("onnxruntime")

from onnx import TensorProto, helper

import workbench as wb
from tests.support.devices import outputs_on
from tests.support.onnx_cases import built, in_runtime, listed, make_model

node = helper.make_node


WHOLE = torch.tensor([[3, -7], [2**20 + 1, 5]], dtype=torch.int32)
BYTES = torch.full((1, 1, 4, 4), 255, dtype=torch.uint8)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("nodes", "x", "weights"),
    [
        ([node("ReduceMean", ["x"], ["y"])], WHOLE, {}),
        ([node("ReduceL2", ["x"], ["y"])], WHOLE % 100, {}),
        ([node("Pow", ["x", "w"], ["y"])], WHOLE, {"w": torch.ones(2)}),
        ([node("MatMulInteger", ["x", "x", "w"], ["y"])], BYTES, {"w": BYTES.max() - 9}),
        ([node("ConvInteger", ["x", "x", "w"], ["y"])], BYTES, {"w": BYTES.max() - 9}),
        (
            [
                node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
                node("Pow", ["wide", "x"], ["power"]),
                node("Cast", ["power"], ["narrow"], to=TensorProto.FLOAT),
                node("Add", ["narrow", "x"], ["y"]),
            ],
            torch.tensor([0.5, 2.0]),
            {},
        ),
    ],
)
def test_what_takes_float64_is_computed_on_the_host_and_comes_back(
    nodes, x, weights, tmp_path, like_mps
):
    model = built(make_model(nodes, {"x": x}, weights=weights), tmp_path)
    found = listed(outputs_on(like_mps, model, [x]))
    assert found[0].device == like_mps
    torch.testing.assert_close(found, in_runtime(tmp_path / "model.onnx", x), check_device=False)


@pytest.mark.simulated
def test_a_scaled_product_of_integers_on_the_device(like_mps):
    model = wb.build([(0, "onnx.Gemm", "", "alpha=0.5, beta=2")])
    x = torch.tensor([[2, 4], [6, 8]])
    assert outputs_on(like_mps, model, [x, x, x]).tolist() == [[18, 28], [42, 60]]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        ("RandomNormal", "shape=(9,)", ()),
        ("RandomUniform", "shape=(9,)", ()),
        ("RandomNormalLike", "", (torch.ones(9),)),
        ("RandomUniformLike", "", (torch.ones(9),)),
        ("Dropout", "ratio=0.5", (torch.ones(9), torch.tensor(True))),
    ],
)
def test_a_seed_gives_the_same_values_whatever_the_device(kind, options, inputs, like_mps):
    model = wb.build([(0, f"onnx.{kind}", "", f"{options}, seed=3".lstrip(", "))])
    expected = model(*inputs)
    with torch.device("meta"):
        assert torch.equal(model(*inputs), expected)
    assert torch.equal(outputs_on(like_mps, model, inputs).cpu(), expected)
    assert len(expected.unique()) > 1


def test_a_file_is_read_run_and_written_under_another_default_device(tmp_path):
    nodes = [
        node("Constant", [], ["two"], value_float=2.0),
        node("Mul", ["x", "two"], ["h"]),
        node("Reshape", ["h", "shape"], ["y"]),
    ]
    x = torch.randn(2, 3)
    proto = make_model(nodes, {"x": x}, weights={"shape": torch.tensor([-1])})
    with torch.device("meta"):
        model = built(proto, tmp_path)
        found = model(x)
        wb.save(model, tmp_path / "again.onnx")
    torch.testing.assert_close(
        [found, *in_runtime(tmp_path / "again.onnx", x)], [2 * x.flatten()] * 2
    )
