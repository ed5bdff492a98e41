"""How the cost of work grows with the number of rows.

Run `python -m benchmarks.growth`, or give it some of these parts. Time is the process's CPU time.

- `edits`: one edit at 10,000 rows, as a ratio to the same at 100.
- `copies`: `build` and `load` at 10,000 rows, as a ratio to `copy.deepcopy`.
- `bulk`: work on all rows at 10,000 rows, as a ratio to the same at 1,000. Linear growth is 10×.
"""

import argparse
import copy
import gc
import tempfile
import tracemalloc
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import process_time

import torch
from torch import nn

import workbench as wb
from tests.support.view import View

X = torch.ones(2, 8)
TRUST = ["__main__", "benchmarks"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(x)


def flat(rows):
    return nn.Sequential(*(nn.ReLU() if at % 2 else nn.Linear(8, 8) for at in range(rows - 1)))


def blocks(rows):
    return nn.Sequential(*(Block() for _ in range(rows // 5)))


class Loop(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def loop(rows):
    return Loop(flat(rows - 1))


def graph(rows):
    layers = [(1, "relu") if at % 2 else (1, "linear", "", "8, 8") for at in range(rows - 1)]
    return wb.build([(0, "graph"), *layers])


def with_optimizer(model):
    return wb.Workbench(model, X, optimizer=torch.optim.Adam(model.parameters()))


def with_problem(model):
    """The last linear layer expects another width."""
    path = [path for path, module in model.named_modules() if type(module) is nn.Linear][-1]
    model.set_submodule(path, nn.Linear(9, 8))
    return wb.Workbench(model, X)


def near_the_start(model):
    """A row, a later one and a linear layer. Edits there renumber the most rows."""
    prefix = "layers." * isinstance(model, Loop)
    is_linear = type(model.get_submodule(f"{prefix}2")) is nn.Linear
    return [prefix + path for path in ("3", "15", "2" if is_linear else "2.mlp.0")]


def from_python(bench):
    row, anchor, linear = near_the_start(bench.model)
    edits = {
        "insert": lambda: bench.insert("linear", "8, 8", after=row),
        "remove": lambda: bench.remove(row),
        "move": lambda: bench.move(row, after=anchor),
        "width": lambda: bench.set(linear, out_features=24),
        "undo": bench.undo,
    }
    return {name: lambda edit=edit: (edit(), bench.shapes) for name, edit in edits.items()}


def from_grid(bench):
    """The same as gestures, up to the kernel's reply."""
    view = View(bench)
    row, anchor, layer = view.keys(near_the_start(bench.model))
    place, cells = {"where": "after", "anchor": row}, {"module": "linear 8, 8"}
    gestures = {
        "insert": ("edit", {"key": "new", "cells": cells, "others": [], "place": place}),
        "remove": ("remove", {"keys": [row]}),
        "move": ("move", {"keys": [row], "where": "after", "anchor": anchor}),
        "width": ("set", {"keys": [layer], "options": {"out_features": 24}, "follow": True}),
        "undo": ("undo", {}),
    }

    def perform(name, arguments):
        assert view.perform(name, **arguments) is None

    return {name: lambda each=each: perform(*each) for name, each in gestures.items()}


CASES = {
    "Python": lambda model: from_python(wb.Workbench(model, X)),
    "Python, with an optimiser": lambda model: from_python(with_optimizer(model)),
    "Python, with a problem": lambda model: from_python(with_problem(model)),
    "the grid": lambda model: from_grid(wb.Workbench(model, X)),
}


def edits(make):
    """Medians of seven rounds after one that makes the index, with the two sizes in turns."""
    for case, prepare in CASES.items():
        sizes, times = [prepare(make(rows)) for rows in (100, 10_000)], defaultdict(list)
        for _ in range(8):
            for name in ("insert", "remove", "move", "width"):
                for size, works in enumerate(sizes):
                    times[name, size].append(timed(works[name]))
                    times["undo", size].append(timed(works["undo"]))
        for name in sizes[0]:
            small, large = (median(times[name, size][1:]) for size in (0, 1))
            yield (
                f"{name}, {case}",
                f"{1e3 * small:6.1f} ms {1e3 * large:6.1f} ms {large / small:5.1f}×",
            )


def copies(make):
    """Medians of five rounds, in turns."""
    model = make(10_000)
    table = wb.table(model)
    with tempfile.TemporaryDirectory() as folder:
        wb.save(model, file := Path(folder, "m.safetensors"))
        works = {
            "copy.deepcopy": lambda: copy.deepcopy(model),
            "build": lambda: wb.build(table),
            "load": lambda: wb.load(file, trust=TRUST),
        }
        rounds = [[seconds(work, 1) for work in works.values()] for _ in range(5)]
    medians = list(map(median, zip(*rounds, strict=True)))
    for name, each in zip(works, medians, strict=True):
        yield name, f"{each:6.2f} s {each / medians[0]:5.2f}×"


def bulk(make):
    """The best of three. Memory is the peak of Python's allocations, in a run of its own."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        small, large = bulk_works(make(1_000), Path(one)), bulk_works(make(10_000), Path(other))
        yield from ((what, compare(small[what], large[what])) for what in small)


def bulk_works(model, folder):
    table, bench = wb.table(model), wb.Workbench(model, X)
    state, definition = folder / "m.safetensors", folder / "m.csv"

    def undone(verb, kind, *args, **options):
        verb(table.index[table["module"] == kind], *args, **options)
        bench.undo()

    return {
        "table": lambda: wb.table(model),
        "freeze all linears": lambda: undone(bench.freeze, "linear"),
        "set all linears": lambda: undone(bench.set, "linear", bias=False),
        "replace all relus": lambda: undone(bench.replace, "relu", "tanh"),
        "remove all relus": lambda: undone(bench.remove, "relu"),
        "assign the table": lambda: setattr(bench, "table", swapped(bench.table)),
        "save .safetensors": lambda: wb.save(model, state),
        "save .csv": lambda: wb.save(model, definition),
        "load .csv": lambda: wb.load(definition, trust=TRUST),
    }


def swapped(table):
    return table.replace({"module": {"relu": "gelu", "gelu": "relu"}})


def timed(work):
    start = process_time()
    work()
    return process_time() - start


def seconds(work, repeats):
    """The small size is repeated, so that both are timed over as long a stretch of the machine."""
    gc.collect()
    start = process_time()
    for _ in range(repeats):
        work()
    return (process_time() - start) / repeats


def peak(work):
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def compare(small, large):
    turns = [(seconds(small, 5), seconds(large, 1)) for _ in range(3)]
    short, long = map(min, zip(*turns, strict=True))
    little, much = peak(small), peak(large)
    return f"{long:6.2f} s {long / short:5.1f}×{much / 1e6:7.0f} MB {much / little:5.1f}×"


def main():
    makers = {make.__name__: make for make in (flat, blocks, loop, graph)}
    parts = {part.__name__: part for part in (edits, copies, bulk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=makers, default=makers)
    settings = parser.parse_args()
    torch.set_num_threads(1)
    for part in settings.parts:
        for name in settings.models:
            for what, figures in parts[part](makers[name]):
                print(f"{name:7}{what:36}{figures}", flush=True)


if __name__ == "__main__":
    main()
