"""Several processes on loopback, against one."""

import json
import socket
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
    torchrun,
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    jobs = [train_flags(folder / name, **flags) for name, flags in JOBS.items()]
    stopped = train_flags(folder / "stopped", **JOBS["every setting"])
    (folder / "stopped.json").write_text(json.dumps(stopped))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-m", "tests.distributed.scenarios", folder, str(free_port())]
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


def test_two_nodes_without_a_shared_folder_go_on_from_one_process(tmp_path):
    main(train_flags(tmp_path / "alone", NOISY, epochs=3, **PLAIN))
    main(train_flags(tmp_path / "0", NOISY, epochs=1, **PLAIN))
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            torchrun(1, *meeting, f"--node-rank={node}", "-m", "workbench")
            + train_flags(tmp_path / node, NOISY, epochs=3, **PLAIN),
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in "01"
    ]
    try:
        said = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert "Resuming at step 5" in said[0]
    assert "Epoch" not in said[1]
    assert not (tmp_path / "1" / "run").exists()
    found, wanted = (weights(tmp_path / name / "run") for name in ("0", "alone"))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
