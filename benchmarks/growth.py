"""Time and memory at 10,000 rows, as a ratio to the same at 1,000. Linear growth is 10×.

Run `python benchmarks/growth.py`. Time is the process's CPU time, the best of three. Memory is the
peak of Python's allocations, in a run of its own; the tensors are tiny.
"""

import argparse
import gc
import tempfile
import tracemalloc
from itertools import count
from pathlib import Path
from time import process_time

import torch
from torch import nn

import workbench as wb

SIZES = (1_000, 10_000)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(x)


def flat(rows):
    return nn.Sequential(*(nn.ReLU() if at % 2 else nn.Linear(8, 8) for at in range(rows - 1))), "2"


def blocks(rows):
    return nn.Sequential(*(Block() for _ in range(rows // 5))), "2.mlp.0"


def graph(rows):
    layers = [(1, "relu") if at % 2 else (1, "linear", "", "8, 8") for at in range(rows - 1)]
    return wb.build([(0, "graph"), *layers]), "2"


def works(model, path, folder):
    table, widths = wb.table(model), count(17)
    bench = wb.Workbench(model, torch.ones(2, 8))
    state, definition, trust = folder / "m.safetensors", folder / "m.csv", ["__main__"]

    def undone(verb, kind, *args, **options):
        verb(table.index[table["module"] == kind], *args, **options)
        bench.undo()

    return {
        "table": lambda: wb.table(model),
        "build": lambda: wb.build(table),
        "edit a width": lambda: bench.set(path, out_features=next(widths)),
        "insert a row": lambda: [bench.insert("tanh", after="7"), bench.undo()],
        "freeze all linears": lambda: undone(bench.freeze, "linear"),
        "set all linears": lambda: undone(bench.set, "linear", bias=False),
        "replace all relus": lambda: undone(bench.replace, "relu", "tanh"),
        "remove all relus": lambda: undone(bench.remove, "relu"),
        "assign the table": lambda: setattr(bench, "table", swapped(bench.table)),
        "save .safetensors": lambda: wb.save(model, state),
        "load .safetensors": lambda: wb.load(state, trust=trust),
        "save .csv": lambda: wb.save(model, definition),
        "load .csv": lambda: wb.load(definition, trust=trust),
    }


def swapped(table):
    return table.replace({"module": {"relu": "gelu", "gelu": "relu"}})


def measure(work):
    times = []
    for _ in range(3):
        gc.collect()
        start = process_time()
        work()
        times.append(process_time() - start)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def main():
    makers = {make.__name__: make for make in (flat, blocks, graph)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=makers, default=makers)
    torch.set_num_threads(1)
    for name in parser.parse_args().models:
        results = []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                each = works(*makers[name](size), Path(folder))
                results.append({what: measure(work) for what, work in each.items()})
        for what, (seconds, peak) in results[1].items():
            few_seconds, small_peak = results[0][what]
            print(
                f"{name:7}{what:18}{seconds:6.2f} s {seconds / few_seconds:5.1f}×"
                f"{peak / 1e6:7.0f} MB {peak / small_peak:5.1f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
