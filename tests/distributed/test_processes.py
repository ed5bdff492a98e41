"""Several processes on loopback, against one."""

import json
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.distributed.scenarios import PROCESSES, SCENARIOS
from tests.support.jobs import (
    ATTENDING,
    ENVIRONMENT,
    MLP,
    NOISY,
    assert_same_figures,
    train_flags,
    weights,
)
from tests.support.paths import ROOT
from workbench.cli import main

# Adam would make whole steps of a gradient that is only rounding, as that of a key's bias is.
PLAIN = {"optimizer": "sgd", "device": "cpu"}
JOBS = {
    "uneven batches": {"spec": MLP, "device": "cpu"},
    "a last batch with fewer samples than processes": {"spec": NOISY, "count": 66, **PLAIN},
    "attention": {"spec": ATTENDING, "count": 76, **PLAIN},
    "every setting": {
        "spec": NOISY,
        "validation": 0.23,
        "clip": 0.5,
        "scheduler": "cosine",
        **PLAIN,
    },
    "shares that are whole": {"spec": MLP, "count": 24, "batch_size": 12, "epochs": 1, **PLAIN},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    jobs = [train_flags(folder / name, **flags) for name, flags in JOBS.items()]
    stopped = train_flags(folder / "stopped", **JOBS["every setting"])
    (folder / "stopped.json").write_text(json.dumps(stopped))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    main(train_flags(folder / "0", NOISY, epochs=1, **PLAIN))
    nodes = [train_flags(folder / node, NOISY, epochs=3, **PLAIN) for node in "01"]
    (folder / "nodes.json").write_text(json.dumps(nodes))
    command = [sys.executable, "-m", "tests.distributed.scenarios", folder]
    subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, timeout=400)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_in_every_process(folder, name):
    for rank in range(PROCESSES):
        fault = json.loads((folder / f"{rank}.json").read_text()).get(name)
        assert fault is None, fault


@pytest.mark.parametrize("name", JOBS)
def test_several_processes_train_as_one(folder, tmp_path, name):
    assert main(train_flags(tmp_path, **JOBS[name])) == 0
    several, one = folder / name / "run", tmp_path / "run"
    torch.testing.assert_close(weights(several), weights(one), rtol=1e-4, atol=1e-5)
    metrics = (wb.Run.open(run).metrics.fillna(0).to_numpy() for run in (several, one))
    torch.testing.assert_close(*metrics, rtol=1e-4, atol=1e-5)


def test_a_stopped_job_goes_on_exactly(folder):
    found, wanted = (weights(folder / name / "run") for name in ("stopped", "every setting"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_job_records_the_whole_batch(folder, tmp_path):
    name = "shares that are whole"
    main(train_flags(tmp_path, **JOBS[name]))
    assert_same_figures(wb.Run.open(folder / name / "run"), wb.Run.open(tmp_path / "run"))


def test_two_nodes_without_a_shared_folder_go_on_from_one_process(folder, tmp_path):
    main(train_flags(tmp_path / "alone", NOISY, epochs=3, **PLAIN))
    said = [(folder / node / "said.txt").read_text() for node in "01"]
    assert json.loads((folder / "statuses.json").read_text()) == [0, 0]
    assert "Resuming at step 5" in said[0]
    assert "Epoch" not in said[1]
    assert not (folder / "1" / "run").exists()
    found, wanted = weights(folder / "0" / "run"), weights(tmp_path / "alone" / "run")
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
