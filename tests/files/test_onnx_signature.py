"""The types that a written ONNX file declares, against ONNX's checker and onnxruntime."""

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import workbench as wb
from tests.catalog.test_onnx_operators import ONE_FOLDER
from tests.files.test_onnx_files import mlp, written
from tests.support.onnx_cases import assert_agrees, built, make_model

node = helper.make_node


def classifier(dtype):
    """It takes one picture of this dtype."""
    nodes = [
        node("Cast", ["x"], ["floats"], name="cast", to=TensorProto.FLOAT),
        node("Conv", ["floats", "w"], ["h"], name="conv"),
        node("Relu", ["h"], ["a"], name="act"),
        node("ReduceMean", ["a"], ["y"], name="pool", axes=[2, 3], keepdims=0),
    ]
    x, weights = torch.ones(1, 3, 6, 6, dtype=dtype), {"w": torch.randn(5, 3, 3, 3)}
    return onnx.shape_inference.infer_shapes(make_model(nodes, {"x": x}, ["y"], weights, 13))


def signature(file):
    onnx.checker.check_model(proto := onnx.load(file), full_check=True)
    return [helper.printable_type(v.type) for v in (*proto.graph.input, *proto.graph.output)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_without_its_cast_an_input_has_the_examples_dtype(dtype, tmp_path):
    bench, x = wb.Workbench(built(classifier(dtype), tmp_path)), torch.randn(1, 3, 6, 6)
    unedited = signature(written(bench.model, tmp_path, example=x.to(dtype)))
    assert unedited == signature(tmp_path / "model.onnx")

    bench.remove("cast")

    with pytest.raises(wb.TableError, match=r"not valid ONNX.*conv.*example="):
        written(bench.model, tmp_path)
    assert signature(tmp_path / "out.onnx") == unedited
    file = written(bench.model, tmp_path, example=x)
    assert signature(file) == ["FLOAT, 1x3x6x6", "FLOAT, 1x5"]
    assert_agrees(bench.model, file, x)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 3, 6, 6), ["FLOAT, x_batchx3x6x6", "FLOAT, x_batchx5"]),
        ((1, 3, 9, 6), ["FLOAT, 1x3x9x6", "FLOAT, 1x5"]),
    ],
)
def test_an_example_changes_only_the_sizes_that_it_contradicts(shape, expected, tmp_path):
    model, x = built(classifier(torch.float32), tmp_path), torch.randn(shape)
    file = written(model, tmp_path, example=x)
    assert signature(file) == expected
    assert_agrees(model, file, x)
    assert_agrees(model, file, x[:1])


def test_an_example_that_the_graph_cannot_take_is_refused(tmp_path):
    bench = wb.Workbench(built(classifier(torch.float32), tmp_path))
    bench.insert("onnx.Reshape", "shape=(1, 5)", name="flat")
    with pytest.raises(wb.TableError, match='Row "flat"'):
        written(bench.model, tmp_path, example=torch.randn(4, 3, 6, 6))


KINDS = [
    *(("onnx.Cast", f"to={to!r}") for to in ("uint8", "int32", "float16", "float64", "bool")),
    *((f"onnx.{name}", "") for name in ("Not", "Sqrt", "Abs", "ArgMax", "Shape", "Transpose")),
    ("onnx.Unsqueeze", "axes=1"),
    ("onnx.Flatten", "axis=0"),
    ("onnx.Concat", "axis=1"),
]
EDITS = st.tuples(
    st.sampled_from(["remove", "replace", "insert"]), st.integers(1, 4), st.sampled_from(KINDS)
)


@settings(ONE_FOLDER, max_examples=40)
@given(st.lists(EDITS, min_size=1, max_size=2), st.sampled_from([None, torch.uint8, torch.float32]))
def test_no_edit_saves_an_invalid_file(tmp_path, edits, dtype):
    bench = wb.Workbench(built(classifier(torch.uint8), tmp_path))
    example = dtype and torch.ones(2, 3, 6, 6, dtype=dtype)
    try:
        for verb, at, kind in edits:
            path = bench.table.index[min(at, len(bench.table) - 1)]
            if verb == "insert":
                bench.insert(*kind, after=path)
            else:
                getattr(bench, verb)(path, *kind * (verb == "replace"))
        file = written(bench.model, tmp_path, example=example)
    except wb.TableError:
        return
    onnx.checker.check_model(file, full_check=True)


@pytest.mark.parametrize("external", [False, True])
def test_a_loaded_model_does_not_change_with_its_files(external, tmp_path):
    file, x = tmp_path / "m.onnx", torch.randn(2, 4)
    onnx.save(mlp(), file, save_as_external_data=external, size_threshold=99)
    bench = wb.Workbench(file)
    expected = bench.model(x)
    for each in tmp_path.iterdir():
        with each.open("r+b") as opened:
            opened.write(bytes(each.stat().st_size))
    assert torch.equal(bench.model(x), expected)
