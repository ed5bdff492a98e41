"""All tests that need a GPU, and then what watching, capturing and editing cost on it.

Run `python -m benchmarks.gpu` from the checkout. It needs only torch, pandas and pytest. Tests and
benchmarks that need another package run if that is installed.
"""

import argparse
import copy
import logging
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from itertools import count
from statistics import median
from time import perf_counter

import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from benchmarks import watching
from tests.support import simulator
from tests.support.gpu_plugin import on_a_bare_machine
from tests.support.paths import ROOT


def convolutions(scale):
    width, layers = 16 * scale, [nn.Conv2d(3, 16 * scale, 3, padding=1)]
    for _ in range(scale):
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return model, torch.randn(8 * scale, 3, 8 * scale, 8 * scale), torch.randint(10, (8 * scale,))


def encoder(scale):
    width, tokens = 64 * scale, torch.randint(100, (4 * scale, 32 * scale))
    layer = partial(nn.TransformerEncoderLayer, width, scale, 4 * width, batch_first=True)
    layers = (layer() for _ in range(scale))
    return nn.Sequential(nn.Embedding(100, width), *layers, nn.Linear(width, 100)), tokens, tokens


def seconds(work):
    torch.accelerator.synchronize()
    start = perf_counter()
    work()
    torch.accelerator.synchronize()
    return perf_counter() - start


def ratio(work, peer, rounds):
    """They take turns, and the first round warms both up."""
    return median([seconds(work) / seconds(peer) for _ in range(rounds + 1)][1:])


def time_watching(scale, steps, settings):
    # The first two keep a GPU busy. On the third, it waits for the host's launches.
    works = {"convolutions": convolutions(scale), "encoder": encoder(scale), "mlp": watching.mlp()}
    for name, work in works.items():
        totals = {way: each[0] for way, each in watching.measure(work, steps, settings).items()}
        plain = totals.pop("plain")
        figures = "  ".join(f"{way} {total / plain:.3f}×" for way, total in totals.items())
        step = 1000 * plain / steps
        print(f"Watching {name}, against a step of {step:.1f} ms: {figures}", flush=True)


def time_others(scale, settings):
    model, x, y = (part.to(settings.device) for part in convolutions(scale))
    peer, bench, widths = copy.deepcopy(model), wb.Workbench(model, x), count(16 * scale + 1)
    others = {
        "A capture": lambda: wb.capture(peer, x, target=y),
        "A width edit": lambda: bench.set("0", out_channels=next(widths)),
    }
    for name, work in others.items():
        found = ratio(work, lambda: F.cross_entropy(peer(x), y).backward(), settings.rounds)
        print(f"{name}, against a plain pass: {found:.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    text = "sim only tries this script out, and its figures mean nothing"
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda", help=text)
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(optimizer="sgd", ways=["every step", "auto", "hooks"])
    settings, for_pytest = parser.parse_known_args()
    # Watching is timed in forks, which can use CUDA only if this process has not. Counting is safe.
    if settings.device == "cuda" and not torch.cuda.device_count():
        parser.error("This machine has no CUDA device.")
    run = partial(subprocess.call, cwd=ROOT)
    status = run([sys.executable, "-m", "pytest", f"--device={settings.device}", "-q", *for_pytest])
    if settings.device == "sim":
        simulator.install()
    scale, steps = (1, 1) if settings.device == "sim" else (8, 300)
    logging.getLogger("workbench.findings").disabled = True
    torch.set_num_threads(1)
    with on_a_bare_machine():
        time_watching(scale, steps, settings)
        time_others(scale, settings)
    name = torch.cuda.get_device_name() if settings.device == "cuda" else "The simulated GPU"
    print(f"{name}, torch {torch.__version__}.", flush=True)
    if settings.device == "cuda" and find_spec("torchvision") and find_spec("torchinfo"):
        status |= run([sys.executable, "-m", "benchmarks.surgery", "--device=cuda"])
    return status


if __name__ == "__main__":
    sys.exit(main())
