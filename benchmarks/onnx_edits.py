"""The CPU time of edits in an ONNX graph of 6,000 nodes, as a ratio to that at 100 nodes.

python -m benchmarks.onnx_edits
"""

import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from time import process_time

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import workbench as wb

WIDTH, ROUNDS = 8, 7
EDITS: dict[str, Callable[[wb.Workbench], object]] = {
    "replace": lambda bench: bench.replace("act12", "onnx.Tanh"),
    "insert": lambda bench: bench.insert("onnx.Tanh", after="act12"),
    "remove": lambda bench: bench.remove("act12"),
    "set a width": lambda bench: bench.set("up12", out_features=2 * WIDTH),
}


def residual_blocks(nodes: int, file: Path) -> wb.Workbench:
    made, weights = [], []
    for at in range(nodes // 4):
        x, up, act, down = (f"{name}{at}" for name in ("x", "up", "act", "down"))
        made += [
            helper.make_node("Gemm", [x, f"{up}.w"], [up], up),
            helper.make_node("LeakyRelu", [up], [act], act),
            helper.make_node("Gemm", [act, f"{down}.w"], [down], down),
            helper.make_node("Add", [x, down], [f"x{at + 1}"], f"add{at}"),
        ]
        values = np.random.default_rng(at).normal(0, 0.01, (2, WIDTH, WIDTH)).astype("f4")
        weights += map(numpy_helper.from_array, values, (f"{up}.w", f"{down}.w"))
    ends = [[helper.make_tensor_value_info(f"x{at}", 1, [2, WIDTH])] for at in (0, nodes // 4)]
    graph = helper.make_graph(made, "blocks", ends[0], ends[1], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), file)
    return wb.Workbench(wb.build(wb.load(file)), torch.ones(2, WIDTH))


def seconds(bench: wb.Workbench, edit: Callable[[wb.Workbench], object], shapes: bool) -> float:
    """The time of an edit and of its undo, each with the new shapes if they are asked for."""
    start = process_time()
    for step in (edit, wb.Workbench.undo):
        step(bench)
        assert not shapes or bench.shapes["problem"].isna().all()
    return process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        benches = [residual_blocks(nodes, Path(folder) / "m.onnx") for nodes in (100, 6000)]
    for shapes, (name, edit) in product((False, True), EDITS.items()):
        rounds = [[seconds(bench, edit, shapes) for bench in benches] for _ in range(ROUNDS)]
        small, large = (median(each) for each in zip(*rounds, strict=True))
        what = f"{name}, with shapes" if shapes else name
        print(f"{what}: {1e3 * large:.0f} ms, {large / small:.1f}× that at 100 nodes", flush=True)
