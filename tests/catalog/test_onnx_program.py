"""The quick way through a graph of operators gives what the way through its rows gives."""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.files.test_onnx_files import mlp
from tests.support.onnx_cases import built
from workbench.catalog.graph import Graph

UNARY = ["Relu", "Erf", "Identity", "Transpose", "Softmax", "Neg"]
BINARY = ["Add", "Sub", "Mul", "MatMul"]
PICK = st.integers(0, 99)


@given(
    st.lists(st.tuples(st.sampled_from(UNARY + BINARY), PICK, PICK), min_size=2, max_size=12), PICK
)
def test_writing_in_place_spoils_no_input_view_or_output(steps, other):
    values, rows = ["x"], []
    for at, (op, *picks) in enumerate(steps):
        inputs = [values[-1 - pick % min(len(values), 3)] for pick in picks[: 1 + (op in BINARY)]]
        rows.append((1, f"onnx.{op}", f"v{at}", {"inputs": inputs}))
        values.append(f"v{at}")
    model = wb.build(
        [(0, "graph", "", {"outputs": (values[-1], values[other % len(values)])}), *rows]
    )
    with torch.no_grad():
        for x in torch.randn(3, 4, 4):
            before = x.clone()
            torch.testing.assert_close(model(x), Graph.forward(model, before))
            assert torch.equal(x, before)


def test_shapes_that_depend_on_values_are_not_kept():
    model = wb.build(
        [
            (0, "graph", "", "inputs=(x, sizes), outputs=(count, laid)"),
            (1, "onnx.NonZero", "found", "inputs=x"),
            (1, "onnx.Size", "size"),
            (1, "onnx.Neg", "count"),
            (1, "onnx.Reshape", "view", "inputs=(x, sizes)"),
            (1, "onnx.Shape", "shape"),
            (1, "onnx.Identity", "laid"),
        ]
    )
    for x, sizes in (([1, 0, 0, 0], [1, 4]), ([1, 1, 1, 0], [2, 2]), ([0, 0, 0, 0], [4, 1])):
        count, laid = model(torch.tensor(x), torch.tensor(sizes))
        assert (count.item(), laid.tolist()) == (-sum(x), sizes)


def test_it_follows_weights_dtypes_edits_copies_and_hooks(tmp_path):
    bench = wb.Workbench(built(mlp(act="LeakyRelu"), tmp_path))
    model, x, seen = bench.model, torch.randn(3, 4), []
    for change in (
        lambda: model.head.B.data.mul_(2),
        lambda: setattr(model.head, "B", torch.nn.Parameter(torch.randn(16, 2))),
        lambda: bench.set("act", alpha=0.5),
        lambda: bench.set("flat", shape=(-1,)),
        bench.undo,
        model.double,
        lambda: model.act.register_forward_hook(lambda *_: seen.append(1)),
    ):
        for _ in range(2):
            model(x.to(model.head.B))
        change()
        expected = Graph.forward(model, x.to(model.head.B))
        torch.testing.assert_close(model(x.to(model.head.B)), expected)
        torch.testing.assert_close(copy.deepcopy(model)(x.to(model.head.B)), expected)
    assert len(seen) == 3


def test_it_sees_a_bias_that_is_added_to_a_row_without_weights():
    model = wb.build([(0, "graph"), (1, "onnx.Gemm", "square", "inputs=(x, x)")])
    before = model(x := torch.randn(2, 2))
    model.square.C = torch.nn.Parameter(torch.ones(2))
    torch.testing.assert_close(model(x), before + 1)


def test_a_constant_that_is_edited_to_an_equal_number_changes_its_type():
    bench = wb.Workbench(
        [(0, "graph", "", "inputs=()"), (1, "onnx.Constant", "one", "value=1"), (1, "onnx.Neg")]
    )
    assert bench.model().dtype is torch.int64
    bench.set("one", value=1.0)
    assert bench.model().dtype is torch.float32
