"""Makers of models, options and files that are too large, too deep or endless."""

import io
import json
import zipfile
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import onnx
import torch
from onnx import helper
from safetensors.torch import save_file
from torch import nn

import workbench as wb
from tests.support.onnx_cases import make_model
from tests.support.paths import ROOT
from workbench.rows import limits

HEADER = "depth,module,name,options\n"
X = torch.ones(2)
SLIP = "10000000, 10000000"
node = helper.make_node


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(10**7, 10**7))


def nested(times, wrap=lambda inner: [inner], start=1):
    return reduce(lambda inner, _: wrap(inner), range(times), start)


def doubled(times, wrap=list, start=1):
    return nested(times, lambda inner: wrap([inner, inner]), start)


def cyclic(*items, at=1):
    whole = list(items)
    whole.insert(at, whole)
    return whole


def tower(depth):
    return nested(depth, nn.Sequential, nn.Linear(2, 2))


def tower_rows(depth):
    return [*((level, "sequential") for level in range(depth)), (depth, "relu")]


def holding_itself():
    model = tower(2)
    model[0].append(model)
    return model


def sharing_rows(count, times):
    """Each container holds the one before it so many times."""
    rows = [(0, "sequential"), (1, "relu", "r0")]
    for at in range(count):
        rows += [(1, "sequential", f"r{at + 1}"), *[(2, "shared", "", f"path=r{at}")] * times]
    return rows


def holding(value):
    model = nn.ReLU()
    model.value = value
    return model


def with_options(options, kind="reshape"):
    return wb.build([(0, kind, "", options)])


def with_attribute(text):
    return with_options(f"@attributes={{'value': {text}}}", "relu")


def sames(count, times):
    """Each list holds the one before it so many times."""
    lists = [{"@list": [{"@same": at}] * times, "id": at + 1} for at in range(count)]
    return [{"@list": [1], "id": 0}, *lists]


def edited(edit, depth=1):
    """A refused edit leaves the model as it was."""
    bench = wb.Workbench(tower(depth), X)
    try:
        edit(bench, bench.table.index[-1])
    finally:
        assert list(bench.table["depth"]) == list(range(depth + 1))


def edited_cell(value):
    table = wb.table(nn.Linear(2, 2))
    table.at["", "options"]["in_features"] = value
    wb.build(table)


def lowered(name, limit, work):
    """For a limit that takes long to reach."""
    with patch.object(limits, name, limit):
        work()


def written(suffix, text="", size=None):
    (file := Path(f"model{suffix}")).write_bytes(text.encode() if isinstance(text, str) else text)
    if size:
        with file.open("rb+") as sparse:
            sparse.truncate(size)
    return file


def workbook(change):
    """The stored sample, with its sheet's XML changed."""
    data = io.BytesIO()
    with (
        zipfile.ZipFile(ROOT / "tests/data/format_1.xlsx") as old,
        zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            with new.open(name, "w") as part:
                part.writelines(change(old.read(name)) if "sheet1" in name else [old.read(name)])
    return written(".xlsx", data.getvalue())


def with_rows(rows, after=b""):
    return workbook(lambda xml: [xml.replace(b"</sheetData>", rows + b"</sheetData>" + after)])


def with_entities(xml):
    """Each stands for ten of the one before it."""
    entities = b"".join(b'<!ENTITY e%d "%s">' % (n + 1, b"&e%d;" % n * 10) for n in range(11))
    start = b'<!DOCTYPE worksheet [<!ENTITY e0 "text">%s]><worksheet' % entities
    return [xml.replace(b"<worksheet", start).replace(b"<sheetData>", b"<sheetData>&e11;")]


def state(table):
    save_file({}, "model.safetensors", {"workbench": table})
    return "model.safetensors"


def state_of(rows):
    records = [{"depth": d, "module": m, "name": "", "parms": {}, "buffers": {}} for d, m in rows]
    return state(json.dumps({"format": 1, "rows": records, "tensors": {}}))


def loaded(nodes, **more):
    return wb.load(written(".onnx", make_model(nodes, {"x": X}, **more).SerializeToString()))


def with_functions(count, times, last="Relu"):
    """Each calls the next so many times."""

    def calls(at):
        name = f"F{at}" if at < count else last
        domain = "" if name == "Relu" else "mine"
        values = ["x", *(f"v{n}" for n in range(1, times)), "y"]
        return [node(name, [values[n]], [values[n + 1]], domain=domain) for n in range(times)]

    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("mine", 1)]
    functions = [
        helper.make_function("mine", f"F{at}", ["x"], ["y"], calls(at + 1), opsets)
        for at in range(count)
    ]
    return loaded(calls(0), domains=["mine"], functions=functions)


def with_subgraphs(count):
    proto = make_model([], {"x": X})
    graph, typed = proto.graph, helper.make_tensor_value_info("y", 1, [2])
    for _ in range(count):
        branches = graph.node.add(op_type="If", input=["x"], output=["y"]).attribute
        other = helper.make_graph([node("Neg", ["x"], ["y"])], "other", [], [typed])
        branches.append(helper.make_attribute("else_branch", other))
        graph = branches.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.append(typed)
    graph.node.append(node("Relu", ["x"], ["y"]))
    return wb.load(written(".onnx", proto.SerializeToString()))


def loop(trips, condition, step=None, n=""):
    """It doubles its value, or does `step`. `condition` is an operator and what it reads."""
    step = step or [node("Add", [f"v{n}", "x"], [f"w{n}"])]
    body = helper.make_graph(
        [*step, node(condition[0], condition[1:], [f"on{n}"])],
        "body",
        [onnx.ValueInfoProto(name=f"{name}{n}") for name in ("trip", "go", "v")],
        [onnx.ValueInfoProto(name=f"{name}{n}") for name in ("on", "w")],
    )
    count = [node("Constant", [], [f"M{n}"], value_int=trips)] if trips else []
    reads = [f"M{n}" if trips else "", "", "v" if n else "x"]
    return [*count, node("Loop", reads, ["w" if n else "y"], body=body)]


def looped(*arguments):
    return wb.build(loaded(loop(*arguments), weights={"ten": torch.tensor(9)}))(X)
