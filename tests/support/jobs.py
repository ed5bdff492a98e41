"""Models, data and commands for the tests of `workbench train`."""

import os
import sys

import numpy as np
import pandas as pd
import torch

import workbench as wb

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
WORKBENCH = [sys.executable, "-m", "workbench"]


def chain(*rows):
    return [(0, "sequential"), *((1, kind, "", options) for kind, options in rows)]


MLP = chain(("linear", "16, 24"), ("tanh", ""), ("linear", "24, 3"))
NOISY = chain(
    ("conv2d", "1, 4, 3, padding=1, bias=False"),
    ("batchnorm2d", "4"),
    ("tanh", ""),
    ("dropout2d", "0.2"),
    ("flatten", ""),
    ("dropout", "0.3"),
    ("linear", "64, 3"),
)
ATTENDING = chain(
    ("unflatten", "1, (2, 8)"),
    ("encoderlayer", "8, 2, 12, dropout=0.2, batch_first=True"),
    ("flatten", ""),
    ("linear", "16, 3"),
)


def samples(count):
    x = np.random.default_rng(0).normal(size=(count, 16)).astype(np.float32)
    return pd.DataFrame(x).add_prefix("p").assign(label=x[:, :3].argmax(1))


def train_flags(folder, spec=MLP, count=75, **flags):
    """Writes the model and the data into the folder."""
    folder.mkdir(exist_ok=True)
    wb.save(spec, folder / "net.csv")
    samples(count).to_csv(folder / "data.csv", index=False)
    usual = {"data": folder / "data.csv", "target": "label", "out": folder / "run", "lr": 0.05}
    pairs = (usual | {"epochs": 2, "batch_size": 16} | flags).items()
    return ["train", str(folder / "net.csv"), *(f"--{k.replace('_', '-')}={v}" for k, v in pairs)]


def weights(run):
    return wb.build(wb.load(run / "model.safetensors")).state_dict()


def torchrun(processes, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [*launcher, "--local-addr=127.0.0.1", *flags]


def assert_same_figures(run, reference):
    """For tensors so small that their samples are all their values."""
    keys = ["step", "path", "call", "what"]
    found, wanted = (r.frame().set_index(keys).sort_index() for r in (run, reference))
    assert list(found.index) == list(wanted.index)
    for name in ("mean", "std", "min", "max", "norm", "zeros", "nonfinite"):
        torch.testing.assert_close(
            found[name].tolist(), wanted[name].tolist(), rtol=1e-3, atol=1e-5, msg=name
        )
