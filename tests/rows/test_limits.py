"""What is past a limit is refused, and what is at one works.

The cases run in one child process with caps on its memory and its CPU time, so that a limit which
fails to hold fails its case and not the machine.
"""

import json
import multiprocessing
import re
import signal
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import workbench as wb
from tests.support.oversized import (
    HEADER,
    SLIP,
    Greedy,
    X,
    cyclic,
    doubled,
    edited,
    edited_cell,
    holding,
    holding_itself,
    loop,
    looped,
    lowered,
    nested,
    sames,
    sharing_rows,
    state,
    state_of,
    tower,
    tower_rows,
    with_attribute,
    with_entities,
    with_functions,
    with_options,
    with_rows,
    with_subgraphs,
    workbook,
    written,
)
from tests.support.paths import ROOT
from workbench.memory import _free_in_cgroups
from workbench.rows import limits
from workbench.rows.limits import (
    MAX_CELLS,
    MAX_DEFINITION_BYTES,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_HEADER_BYTES,
    MAX_LAYERS,
    MAX_LINES,
    MAX_NESTING,
    MAX_ONNX_BYTES,
    MAX_OPTION_TEXT,
    MAX_OPTION_VALUES,
    MAX_PATH,
    MAX_ROWS,
    MAX_SUBGRAPHS,
    MAX_TRIPS,
)
from workbench.rows.options import parse_options
from workbench.widgets.lab.lines import Stored

MORE_MEMORY, SECONDS_EACH = 2**30, 20
# By the limit that the message names, or else by other words of it.
REFUSED = {
    MAX_ROWS: {
        "list": lambda: wb.build([(0, "sequential")] + [(1, "relu")] * MAX_ROWS),
        "frame": lambda: wb.build(pd.DataFrame({"depth": 1, "module": ["relu"] * (MAX_ROWS + 1)})),
        "tree": lambda: wb.build(nested(60, lambda inner: ["sequential", inner, inner], "relu")),
        "model": lambda: wb.table(doubled(60, lambda pair: nn.Sequential(*pair), nn.ReLU())),
        "shared rows": lambda: wb.build(sharing_rows(60, 2)),
        "csv": lambda: wb.load(written(".csv", HEADER + "1,relu\n" * (MAX_ROWS + 1))),
        "state": lambda: wb.load(
            state(json.dumps({"format": 1, "rows": [{}] * (MAX_ROWS + 1), "tensors": {}}))
        ),
        "functions": lambda: with_functions(30, 2),
    },
    MAX_DEPTH: {
        "list": lambda: wb.build(tower_rows(MAX_DEPTH + 1)),
        "frame": lambda: wb.build(pd.DataFrame(tower_rows(5000), columns=["depth", "module"])),
        "tree": lambda: wb.build(nested(5000, lambda inner: ["sequential", inner], "relu")),
        "heads": lambda: wb.build(nested(5000, start="relu")),
        "model": lambda: wb.table(tower(MAX_DEPTH + 1)),
        "deeper model": lambda: wb.shapes(tower(3000), X),
        "model in a tree": lambda: wb.build(["sequential", tower(MAX_DEPTH)]),
        "shared rows": lambda: wb.build(sharing_rows(1000, 1)),
        "implied rows": lambda: wb.build(
            [*tower_rows(MAX_DEPTH)[:-1], (MAX_DEPTH, "attention", "", "4, 2")]
        ),
        "extend": lambda: wb.extend(tower(MAX_DEPTH), ["sequential", "relu"]),
        "wrap": lambda: edited(lambda bench, last: bench.wrap(last), MAX_DEPTH),
        "insert": lambda: edited(
            lambda bench, last: bench.insert(tower(MAX_DEPTH), after=last), MAX_DEPTH
        ),
        "assign": lambda: edited(lambda bench, _: setattr(bench, "table", tower_rows(5000))),
        "tsv": lambda: wb.load(
            written(".tsv", "depth\tmodule\n" + "".join(f"{d}\t{m}\n" for d, m in tower_rows(5000)))
        ),
        "state": lambda: wb.load(state_of(tower_rows(5000))),
        "functions": lambda: with_functions(2000, 1),
    },
    MAX_LAYERS: {
        "lstm": lambda: with_options("4, 4, num_layers=10000000", "lstm"),
        "transformer": lambda: with_options("num_decoder_layers=10000000", "transformer"),
    },
    "400 TB of memory": {
        "build": lambda: with_options(SLIP, "linear"),
        "class": lambda: wb.build([(0, f"{Greedy.__module__}.Greedy")], trust=["tests"]),
        "replace": lambda: edited(lambda bench, last: bench.replace(last, "linear", SLIP)),
        "set": lambda: edited(
            lambda bench, last: bench.set(last, follow=False, in_features=10**7, out_features=10**7)
        ),
    },
    # The machine has that much, but the cap does not allow it.
    "GB of memory": {
        "build": lambda: with_options("30000, 30000", "linear"),
        "together": lambda: wb.build(["sequential", *[("linear", 4000, 4000)] * 50]),
        "insert": lambda: edited(lambda bench, _: bench.insert("linear", "2, 300000000")),
        "width": lambda: edited(lambda bench, last: bench.set(last, out_features=300_000_000)),
        "batch": lambda: wb.Workbench(nn.Upsample(30000), torch.ones(1, 1, 2, 2)).run_batch(),
    },
    MAX_PATH: {
        "name": lambda: wb.build([(0, "sequential"), (1, "relu", "9" * (MAX_PATH + 1))]),
        "rename": lambda: edited(lambda bench, last: bench.rename(last, "a" * MAX_PATH), 2),
    },
    MAX_OPTION_TEXT: {"text": lambda: with_options("a" * (MAX_OPTION_TEXT + 1))},
    MAX_OPTION_VALUES: {
        "text": lambda: with_options("1," * 20_000_000),
        "dict": lambda: with_options({"shape": doubled(60)}),
        "cell": lambda: edited_cell(doubled(60)),
        "set": lambda: edited(lambda bench, last: bench.set(last, bias=doubled(60))),
        "range": lambda: with_options({"shape": {"@range": (0, 10**12, 1)}}),
        "same": lambda: with_options({"shape": sames(60, 2)}),
        "save": lambda: wb.save(holding(torch.ones(MAX_OPTION_VALUES + 1).numpy()), "model.csv"),
    },
    MAX_NESTING: {
        "text": lambda: with_attribute(nested(MAX_NESTING, "[{}]".format)),
        "deeper text": lambda: with_options("[" * 5000 + "]" * 5000),
        "signs": lambda: with_options("-" * 100_000 + "1"),
        "dict": lambda: with_options({"shape": nested(5000)}),
        "cyclic": lambda: with_options(cyclic()),
        "spec": lambda: wb.build(("reshape", nested(5000))),
        "insert": lambda: edited(lambda bench, _: bench.insert("reshape", cyclic())),
        "same": lambda: with_options({"shape": {"@list": [{"@same": 1}], "id": 1}}),
        "copy": lambda: wb.build(wb.table(holding(nested(5000)))),
        "save": lambda: wb.save(holding(nested(5000)), "model.safetensors"),
    },
    MAX_DIGITS: {
        "text": lambda: with_options("9" * (MAX_DIGITS + 1)),
        "longer text": lambda: with_options("9" * 1_000_000),
        "hex": lambda: with_options("0x" + "f" * 1_000_000),
        "dict": lambda: with_options({"shape": 10**5000}),
        "save": lambda: wb.save(holding(10**5000), "model.csv"),
    },
    MAX_DEFINITION_BYTES: {
        "csv": lambda: wb.load(written(".csv", HEADER, 2**34)),
        "editor": lambda: Stored.read(written(".csv", HEADER, 2**34)),
        "xlsx": lambda: wb.load(workbook(lambda xml: [xml, *[b" " * 2**20] * 240])),
    },
    MAX_LINES: {
        "csv": lambda: wb.load(written(".csv", HEADER + "\n" * 30_000_000)),
    },
    "not an XLSX workbook": {"entities": lambda: wb.load(workbook(with_entities))},
    MAX_CELLS: {"csv": lambda: wb.load(written(".csv", HEADER + "," * (MAX_CELLS + 1)))},
    MAX_HEADER_BYTES: {
        "state": lambda: wb.load(
            written(".safetensors", (2**33).to_bytes(8, "little") + b"{", 2**34)
        ),
    },
    MAX_ONNX_BYTES: {"file": lambda: wb.load(written(".onnx", size=2**34))},
    MAX_TRIPS: {
        "no count": lambda: looped(None, ["Identity", "go"]),
        "huge count": lambda: looped(2**62, ["Equal", "ten", "ten"]),
    },
    500: {
        "loop that never ends": lambda: lowered(
            "MAX_TRIPS", 500, partial(looped, None, ["Equal", "trip", "trip"])
        ),
        "nested loops": lambda: lowered(
            "MAX_TRIPS",
            500,
            partial(looped, 400, ["Identity", "go"], loop(400, ["Identity", "go2"], n="2")),
        ),
        "implied rows": lambda: lowered(
            "MAX_ROWS", 500, lambda: wb.build(["sequential", *[("encoderlayer", 4, 2)] * 60])
        ),
        "xlsx lines": lambda: lowered(
            "MAX_LINES", 500, lambda: wb.load(with_rows(b'<row r="99999999999"><c/></row>'))
        ),
        "xlsx cells": lambda: lowered(
            "MAX_CELLS", 500, lambda: wb.load(with_rows(b'<row r="99"><c r="XFD99"/></row>'))
        ),
        "saved definition": lambda: lowered(
            "MAX_DEFINITION_BYTES", 500, lambda: wb.save(tower(50), "model.csv")
        ),
        "saved state": lambda: lowered(
            "MAX_HEADER_BYTES", 500, lambda: wb.save(tower(50), "model.safetensors")
        ),
    },
    "holds itself": {
        "model": lambda: wb.table(holding_itself()),
        "tree": lambda: wb.build(cyclic("sequential")),
        "head": lambda: wb.build([(0, cyclic("relu", at=0))]),
        "function": lambda: with_functions(2, 2, last="F0"),
    },
    "takes a list": {"set": lambda: with_attribute({"@set": {"@range": (0, 10**6, 1)}})},
    "holds numbers": {
        "array": lambda: with_attribute({"@array": [1] * 99, "dtype": "U99999999", "shape": (99,)})
    },
    "Cannot read": {
        "open quotes": lambda: with_options("\\'" * 300_000),
        "f-string": lambda: with_options("f'{" + "1," * 1_500_000 + "}'"),
    },
    "given twice": {
        "keys": lambda: with_options("".join(f"k{n % 69_999}=1," for n in range(70_000)))
    },
    "no kind": {"long": lambda: wb.build("ab" * 10_000_000)},
    "must be text": {"deep": lambda: wb.build([(0, nested(5000), "")])},
    "A depth is": {"huge": lambda: wb.build([(10**5000, "relu")])},
    "is damaged": {"deep JSON": lambda: wb.load(state("[" * 1_000_000))},
    "no whole run": {
        "deep JSON": lambda: (
            save_file({}, "run.safetensors", {"workbench.run": "[" * 1_000_000}),
            wb.Run.open("."),
        )
    },
    MAX_SUBGRAPHS: {"subgraphs": lambda: with_subgraphs(MAX_SUBGRAPHS + 1)},
}


def everything_works_at_the_greatest_depth():
    for kind in ("sequential", "graph"):
        rows = [*((depth, kind) for depth in range(MAX_DEPTH)), (MAX_DEPTH, "linear", "", "2, 2")]
        model = wb.build(rows)
        assert torch.equal(wb.build(wb.table(model))(X), model(X))
        assert not set(wb.shapes(model, X)["problem"].dropna())
        assert len(wb.capture(model, X, loss=torch.sum).gradients) == MAX_DEPTH + 1
        for suffix in ("csv", "safetensors"):
            wb.save(model, f"model.{suffix}")
            assert wb.table(wb.build(wb.load(f"model.{suffix}")))["depth"].max() == MAX_DEPTH
        bench = wb.Workbench(model, X)
        bench.insert("tanh", after=bench.table.index[-1])
        assert bench.model(X * 99).abs().max() <= 1
    assert "Linear(2, 2)" in wb.to_python(tower(MAX_DEPTH))


def the_largest_options_are_kept_at_the_greatest_depth():
    labels = {number: f"label {number}, with a synonym" for number in range(21_843)}
    value = {"deep": nested(MAX_NESTING - 2), "long": 10**MAX_DIGITS - 1, "id2label": labels}
    wb.save(nested(MAX_DEPTH, nn.Sequential, holding(value)), "model.csv")
    assert list(wb.build(wb.load("model.csv")).modules())[-1].value == value


def a_models_own_attributes_may_be_of_any_size():
    model = wb.build(wb.table(holding(doubled(60))))
    assert model.value[0] is model.value[1]


def long_text_is_cheap():
    assert len(parse_options(f"'{'a, ' * 5_000_000}'")[0][0]) == 15_000_000


def a_sheets_declared_size_and_merged_cells_cost_nothing():
    for cells in (b"A1:XFD1048576", b"A1:A1"):
        declare = partial(re.sub, rb'(?<=<dimension ref=")[^"]*', cells)
        assert len(wb.load(workbook(lambda xml, declare=declare: [declare(xml)]))) == 15
    far = b'<row r="9999"><c r="XFD9999"/></row>'
    merge = b'<mergeCells><mergeCell ref="F1:XFD1048576"/></mergeCells>'
    assert len(wb.load(with_rows(far, merge))) == 15


def a_loop_with_the_largest_count_ends_by_its_condition():
    assert looped(2**63 - 1, ["Less", "trip", "ten"]).tolist() == [11, 11]
    with patch.object(limits, "MAX_TRIPS", 10):
        for _ in range(2):  # Each call counts afresh.
            assert looped(10, ["Identity", "go"]).tolist() == [11, 11]


def functions_and_subgraphs_nest_up_to_their_limits():
    assert with_subgraphs(MAX_SUBGRAPHS)["depth"].max() == 2 * MAX_SUBGRAPHS + 1
    assert torch.equal(wb.build(with_functions(MAX_DEPTH - 1, 1))(X), X)


WORKING = [
    everything_works_at_the_greatest_depth,
    the_largest_options_are_kept_at_the_greatest_depth,
    a_models_own_attributes_may_be_of_any_size,
    long_text_is_cheap,
    a_sheets_declared_size_and_merged_cells_cost_nothing,
    a_loop_with_the_largest_count_ends_by_its_condition,
    functions_and_subgraphs_nest_up_to_their_limits,
]
# By name, each case and the words that its outcome must have.
CASES = {work.__name__: (work, "It worked") for work in WORKING} | {
    f"{key}: {name}": (work, f"the limit is {key:,}." if isinstance(key, int) else key)
    for key, cases in REFUSED.items()
    for name, work in cases.items()
}


def run_cases():
    import resource

    def give_up(*_):
        raise KeyboardInterrupt("It took too much CPU time.")

    torch.set_num_threads(1)
    wb.table(nn.ReLU())  # Arrow reserves a gigabyte of addresses for its first array.
    # Importing torch takes more with some builds than with others.
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + MORE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10 * SECONDS_EACH,) * 2)
    signal.signal(signal.SIGPROF, give_up)
    for name, (work, _) in CASES.items():
        signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
        try:
            work()
            outcome = "It worked"
        except wb.TableError as error:
            outcome = error.cause[:500]
        except BaseException:
            outcome = traceback.format_exc(limit=-3)
        with Path("outcomes").open("a") as report:
            print(json.dumps([name, outcome]), file=report)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the caps.")
def test_the_limits_hold_under_caps_on_memory_and_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # In a fork, autograd refuses to run if an earlier test has started its threads.
    (child := multiprocessing.get_context("spawn").Process(target=run_cases)).start()
    child.join()
    outcomes = dict(map(json.loads, Path("outcomes").read_text().splitlines()))
    wrong = {
        n: outcomes.get(n) for n, (_, words) in CASES.items() if words not in outcomes.get(n, "")
    }
    assert (wrong, child.exitcode) == ({}, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, version):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(["4:memory:/job/step", "0::/job/step"][version - 1])
    job = tmp_path / "sys/fs/cgroup" / ["memory/job", "job"][version - 1]
    (job / "step").mkdir(parents=True)
    files = [
        {"limit_in_bytes": 900, "usage_in_bytes": 700, "stat": "total_inactive_file 50"},
        {"max": 900, "current": 700, "stat": "anon 650\ninactive_file 50"},
    ]
    for name, content in files[version - 1].items():
        (job / f"memory.{name}").write_text(f"{content}\n")
    (job / "step/memory.max").write_text("max\n")
    assert list(_free_in_cgroups(tmp_path)) == [250]


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "reference" / "limits.md").read_text(encoding="utf-8")
    figures = (f"| {limit:,} " for name, limit in vars(limits).items() if name.startswith("MAX_"))
    assert [figure for figure in figures if figure not in page] == []
