"""How many of the labelled faults `wb.diagnose` names, and what the checks cost.

python -m benchmarks.diagnosis
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import pandas as pd
import torch
import torchvision

import workbench as wb
from tests.support.setups.broken import BROKEN
from tests.support.setups.healthy import HEALTHY
from tests.support.setups.parts import Setup

# The tests, and so the choice of thresholds, use seed 0.
SEEDS = range(1, 6)


def diagnosed(make: Callable[[], Setup], seed: int) -> pd.DataFrame:
    torch.manual_seed(seed)
    setup = make()
    return wb.diagnose(setup.model, setup.data, seed=seed, **setup.settings)


def accuracy() -> None:
    rows = []
    for seed in SEEDS:
        for rule, cases in BROKEN.items():
            for name, (path, make) in cases.items():
                found = diagnosed(make, seed)
                paths = list(found.loc[found["rule"] == rule, "path"])
                others = found[(found["rule"] != rule) & (found["severity"] != "note")]
                is_placed = bool(paths) and path in (None, *paths)
                rows.append((rule, bool(paths), is_placed, len(paths) == 1 and others.empty))
                if not all(rows[-1]):
                    print(f"{rule}, {name}, seed {seed}: {list(found['rule'])}")
    table = pd.DataFrame(rows, columns=["rule", "named", "at its row", "alone"]).set_index("rule")
    print(f"{len(table) // len(SEEDS)} broken set-ups, {len(table)} trials:\n{table.sum()}")
    alarms = 0
    for seed in SEEDS:
        for name, make in HEALTHY.items():
            if not (found := diagnosed(make, seed).query("severity != 'note'")).empty:
                alarms += 1
                print(f"{name}, seed {seed}: {list(found['message'])}")
    print(f"{len(HEALTHY)} healthy set-ups, {len(HEALTHY) * len(SEEDS)} trials: {alarms} alarms")


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def speed() -> None:
    model, x, y = torchvision.models.resnet18(), torch.randn(160, 3, 64, 64), torch.arange(160)
    double, example = torchvision.models.resnet18().double(), x[:8]
    passes = min(seconds(lambda: double(example.double()).sum().backward()) for _ in range(3))
    for check in (wb.gradcheck, wb.parity):
        took = seconds(partial(check, model, example))
        print(f"{check.__name__}: {took:.1f} s, {took / passes:.1f}× one pass in float64")
    took = seconds(lambda: wb.diagnose(model, (x, y), batch_size=8))
    steps = seconds(lambda: wb.fit(model, (x, y), batch_size=8, progress=False))
    print(f"diagnose: {took:.1f} s, {took / steps:.1f}× training as many steps")


if __name__ == "__main__":
    accuracy()
    speed()
