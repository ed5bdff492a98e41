"""Time and memory at 10,000 rows, as a ratio to the same at 1,000. Linear growth is 10×.

Run `python benchmarks/growth.py`. Time is the process's CPU time, the best of three, with the two
sizes in turns. Memory is the peak of Python's allocations, in a run of its own.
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
    makers = {make.__name__: make for make in (flat, blocks, graph)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=makers, default=makers)
    torch.set_num_threads(1)
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            small = works(*makers[name](1_000), Path(one))
            large = works(*makers[name](10_000), Path(other))
            for what in small:
                print(f"{name:7}{what:20}{compare(small[what], large[what])}", flush=True)


if __name__ == "__main__":
    main()
